"""Reads the header of a GGUF file, or of the parts of a split one."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from ...backends.ops.blocks import BLOCKS, FLOATS
from ...errors import LoadError
from . import names

Metadata = dict[str, Any]

ARRAY, STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING
LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies. Its shape is [inputs], [outputs, inputs], or that for each expert."""

    path: Path
    start: int
    kind: str  # the name of its type
    stored_shape: tuple[int, ...]
    rows: NDArray[np.intp] | None = None  # the outputs that are meant, in their order

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.stored_shape
        return stored if self.rows is None else (*stored[:-2], len(self.rows), stored[-1])

    @property
    def nbytes(self) -> int:
        weights, nbytes = gguf.GGML_QUANT_SIZES[Kind[self.kind]]
        return math.prod(self.shape) // weights * nbytes

    def take(self, rows: NDArray[np.intp]) -> "Tensor":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def read(self) -> NDArray[np.uint8]:
        """Return a row of bytes for each output. A mapped file would count twice in memory."""
        data = np.fromfile(self.path, np.uint8, replace(self, rows=None).nbytes, offset=self.start)
        data = data.reshape(*self.stored_shape[:-1], -1)
        return data if self.rows is None else data.take(self.rows, axis=-2)

    def values(self) -> NDArray[np.float32]:
        return gguf.dequantize(self.read(), Kind[self.kind])


@dataclass(frozen=True)
class Strings:
    """An array of strings in the header. A vocabulary is decoded only if it is used."""

    data: memoryview
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        return (str(self.data[start:end], "utf-8", "replace") for start, end in self.spans())

    def spans(self) -> Iterator[tuple[int, int]]:
        end = 0
        for _ in range(self.count):
            start = end + LENGTH.size
            yield start, (end := start + LENGTH.unpack_from(self.data, end)[0])


class _Reader(gguf.GGUFReader):
    """The package's reader makes several arrays for each token, which takes it up to a minute."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[int, Any] = {}  # by the id of a field's last part
        self.entries: list[tuple[str, int, tuple[int, ...], int]] = []
        super().__init__(path)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        start = orig_offs + 12
        if kind == STRING:
            value: Any = Strings(self.data.data[start:], count)
            size = max((end for _, end in value.spans()), default=0)
        else:
            value = np.frombuffer(self.data, self.gguf_scalar_to_np[kind], count, start)
            size = value.nbytes
        self.arrays[id(part := self.data[start : start + size])] = value
        return 12 + size, [part], [0], [ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, dims, kind, offset = field.parts
            shape, start = tuple(dims.tolist()[::-1]), int(start_offs) + int(offset[0])
            self.entries.append((field.name, int(kind[0]), shape, start))

    def metadata(self) -> Metadata:
        return {
            name: self.arrays[id(field.parts[-1])] if field.types == [ARRAY] else field.contents()
            for name, field in self.fields.items()
        }


def part_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in names.parts(path.name)]


def read_header(path: Path, name: str) -> tuple[Metadata, dict[str, Tensor]]:
    """Raise a `LoadError` if a part is missing or cut short, or has a type that we lack."""
    metadata, tensors = Metadata(), {}
    for part in part_paths(path):
        subject = name if part == path else f"{part.name}, a part of {name},"
        reader = _open(part, subject)
        metadata = reader.metadata() | metadata
        for own, number, shape, start in reader.entries:
            kind = next((known.name for known in Kind if known == number), f"number {number}")
            if kind not in (*FLOATS, *BLOCKS):
                raise LoadError(
                    f"{name} has weights of the type {kind}, which Quickset does not read. Take"
                    f" its Q4_K_M, or any of {', '.join([*BLOCKS, *FLOATS])}"
                )
            tensors[own] = tensor = Tensor(part, start, kind, shape)
            if start + tensor.nbytes > len(reader.data):
                raise LoadError(f"{subject} is cut short. Download it again")
    if len(tensors) < metadata.get("split.tensors.count", 0):
        raise LoadError(f"{name} is one part of a split model. Keep all parts' original names")
    return metadata, tensors


def _open(path: Path, subject: str) -> _Reader:
    if not path.is_file():
        raise LoadError(f"{subject} is missing")
    with path.open("rb") as file:
        if file.read(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
            raise LoadError(f"{subject} is no GGUF file of version 2 or 3, in little-endian order")
    try:
        return _Reader(path)
    except (struct.error, LookupError, OverflowError, ValueError) as error:
        raise LoadError(f"{subject} is cut short, or its header is damaged") from error
