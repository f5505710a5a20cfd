"""Keeps a model's packed weights in the disk cache, so that its next start only reads them.

A file has the size of its header in 8 bytes, the header's checksum in 8, the header as JSON, and
then the matrices in the order in which loading asks for them. They are read and not mapped: the
kernels need huge pages, which a mapped file does not get, and a checksum reads every byte anyway.
Only a model that has passed its audit gets a file, so the next start does not audit it again.
"""

import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from ..backends import Backend
from ..backends.backend import Packed
from ..cache import folders
from ..cache.setup import files_stamp, setup_key
from ..checkpoints import Checkpoint, GgufCheckpoint
from ..errors import one_line
from ..models import Model, load_model
from ..models.tree_model import TreeModel
from ..options import Options

log = logging.getLogger(__name__)

FORMAT = 1
LEAST_BYTES = 32 << 20  # smaller weights are packed in no time
MOST_SHARE = 0.5  # of the disk cache, so that conversations keep their room
LARGEST_HEADER = 1 << 26


def load_packed(checkpoint: Checkpoint, backend: Backend, options: Options) -> Model:
    """Load a model, from its packed weights if they are on disk, and else put them there."""
    is_dear = checkpoint.weight_bytes >= LEAST_BYTES and not isinstance(checkpoint, GgufCheckpoint)
    if not (backend.blank_matrix and options.disk_cache and is_dear):
        return load_model(checkpoint, backend)
    key = setup_key([FORMAT, files_stamp(checkpoint.files), checkpoint.bits, backend.name])
    path = folders.folder_for(options.home, key) / folders.WEIGHTS
    matrices = _read(path, backend)
    stored, is_kept = iter(matrices[:]), bool(matrices)

    def matrix(*lazy: Any) -> Any:
        if found := next(stored, None):
            return found
        matrices.append(made := backend.matrix(*lazy))  # type: ignore[arg-type]
        return made

    model = load_model(checkpoint, replace(backend, matrix=matrix), has_passed=is_kept)
    has_passed = isinstance(model, TreeModel) and model.replayer and model.replayer.is_on
    size = sum(one.memory.nbytes for one in matrices)
    if has_passed and not is_kept and size <= MOST_SHARE * options.disk_cache:
        try:
            folders.prepare(path.parent, checkpoint.name)
            _write(path, matrices)
        except OSError as error:
            log.warning("Cannot keep the packed weights in %s: %s", path, one_line(error))
    return model


def _write(path: Path, matrices: Sequence[Packed]) -> None:
    entries = [(one.form, xxh3_64_hexdigest(one.memory)) for one in matrices]
    header = json.dumps({"format": FORMAT, "matrices": entries}).encode()
    with folders.writing(path) as file:
        file.write(len(header).to_bytes(8) + xxh3_64_digest(header) + header)
        for one in matrices:
            file.write(one.memory)


def _read(path: Path, backend: Backend) -> list[Packed]:
    """Return all matrices, or none if the file is missing or damaged."""
    assert backend.blank_matrix
    try:
        with path.open("rb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
            size, checksum = int.from_bytes(file.read(8)), file.read(8)
            if xxh3_64_digest(header := file.read(min(size, LARGEST_HEADER))) != checksum:
                raise OSError("its header is damaged")
            forms, checksums = zip(*json.loads(header)["matrices"], strict=True)
            matrices = [backend.blank_matrix(form) for form in forms]
            starts = accumulate((one.memory.nbytes for one in matrices), initial=16 + size)
            if tuple(pool.map(_fill, [file.fileno()] * len(forms), matrices, starts)) != checksums:
                raise OSError("its weights are damaged")
        path.touch()  # the least recently used files are the first to go
    except FileNotFoundError:
        return []
    except OSError as error:
        log.warning("Packing the weights again, as %s cannot be used: %s", path, one_line(error))
        return []
    return matrices


def _fill(file: int, matrix: Packed, start: int) -> str:
    """Read a matrix, and return its checksum. One call reads at most 2 GB."""
    done = 0
    while count := os.preadv(file, [matrix.memory[done:]], start + done):
        done += count
    return xxh3_64_hexdigest(matrix.memory[:done])
