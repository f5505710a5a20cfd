"""mlx-lm's own caches for one sequence, for families that cannot verify a tree."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, make_prompt_cache

from .interface import Subscriber, Tensors, nested, unnested

STRUCTURE = "structure"  # the tensor of a snapshot that holds, as JSON, all that is no array


class StockCache:
    """A plain `KVCache` has slots. Any other kind is kept whole, attribute by attribute."""

    def __init__(self, module: Any) -> None:
        self.layers: list[Any] = make_prompt_cache(module)
        self._plain = [layer for layer in self.layers if type(layer) is KVCache]
        self._others = [layer for layer in self.layers if type(layer) is not KVCache]
        self.is_trimmable = not self._others
        self.length = 0
        self.subscribers: Sequence[Subscriber] = ()
        self.adapters: Mapping[str, float] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    def commit(self, path: Sequence[int]) -> None:
        self.length += len(path)

    def flush(self) -> None:
        mx.eval(self._arrays())

    def reserve(self, tokens: int) -> None:
        pass

    def slots(self, start: int, end: int) -> Tensors:
        return nested(
            (index, {"keys": kv.keys[:, :, start:end], "values": kv.values[:, :, start:end]})
            for index, kv in enumerate(self._plain)
            if kv.offset
        )

    def snapshot(self) -> Tensors:
        if not self._others:
            return {}
        arrays: Tensors = {}
        structure = json.dumps(_structure(self._others, arrays)).encode()
        return nested([("others", arrays | {STRUCTURE: mx.array(list(structure), mx.uint8)})])

    def restore(self, length: int, tensors: Tensors) -> None:
        self.length, parts = length, unnested(tensors)
        if arrays := parts.pop("others", None):
            _fill(self._others, json.loads(bytes(arrays[STRUCTURE])), arrays)
        for index, own in parts.items():
            self._plain[int(index)].state = own["keys"], own["values"], length

    def _arrays(self) -> list[mx.array]:
        _structure(self.layers, arrays := dict[str, mx.array]())
        return list(arrays.values())


def _structure(value: Any, arrays: Tensors) -> list[Any]:
    """A value as [kind, content], with its arrays put aside under names."""
    if isinstance(value, mx.array):
        arrays[name := str(len(arrays))] = value
        return ["array", name]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_structure(item, arrays) for item in value]]
    if value is None or isinstance(value, int | float | str):
        return ["value", value]
    if type(value).__module__.startswith("mlx_lm.") and not isinstance(value, dict):
        return ["object", {name: _structure(item, arrays) for name, item in vars(value).items()}]
    return ["fixed", None]


def _fill(blank: Any, structure: list[Any], arrays: Tensors) -> Any:
    """The value of a structure. Objects are those of `blank`, so a file can name no class."""
    kind, content = structure
    match kind:
        case "array":
            return copy.copy(arrays[content])  # a write replaces what an array object holds
        case "list" | "tuple":
            blanks = [*(blank or ()), *[None] * len(content)]
            items = [_fill(b, item, arrays) for b, item in zip(blanks, content, strict=False)]
            return items if kind == "list" else tuple(items)
        case "object":
            for name, item in content.items():
                vars(blank)[name] = _fill(vars(blank).get(name), item, arrays)
    return content if kind == "value" else blank
