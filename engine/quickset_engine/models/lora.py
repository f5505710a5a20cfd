"""Adds LoRA adapters to a model's linear layers. Each row of a pass has its own adapters.

Adapters of the same shapes are stacked like a mixture's experts. So any number of them take two
products for a layer, and a row's result does not depend on which others are there.
"""

import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from ..backends import Backend
from ..backends.ops.reference import Matrix
from ..checkpoints import AdapterCheckpoint
from ..errors import LoadError
from . import seam
from .passes import Pass

Form = tuple[tuple[str, int], ...]  # the layers that an adapter changes, each with its rank
Gather = Callable[[mx.array, mx.array], mx.array]
Sizes = Mapping[str, tuple[int, int]]  # the outputs and inputs of each linear layer, by its key

KEY = re.compile(r"(?<![\w])(?:layers|h)\.\d+\..*")
TOWER = re.compile(r"vis(ion|ual)|audio|mtp")


def key_of(path: str) -> str:
    """Libraries nest a model differently, but agree from the layer's number on."""
    return found[0] if (found := KEY.search(path)) and not TOWER.search(path) else ""


def linear_sizes(model: seam.Module) -> Sizes:
    """Read them off a model that has not handed its weights to a back end."""
    return {
        key: (len(layer.weight), layer.weight.shape[1] * 32 // getattr(layer, "bits", 32))
        for path, layer in model.named_modules()
        if (key := key_of(path)) and isinstance(layer, seam.LINEAR)
    }


def require_fit(adapter: AdapterCheckpoint, sizes: Sizes, base: str) -> None:
    for path, pair in adapter.pairs.items():
        if not (size := sizes.get(key_of(path))):
            raise LoadError(
                f"cannot serve the adapter {adapter.name}: it changes {path}, which is no linear"
                f" layer within the layers of {base}"
            )
        if size != (own := (pair.outputs, pair.inputs)):
            problem = f"its {path} is {own}, and that of {base} is {size}"
            raise LoadError(f"the adapter {adapter.name} is for another model: {problem}")


def held_bytes(adapter: AdapterCheckpoint, itemsize: int) -> int:
    """An adapter is held twice: as it was read, and in its stack."""
    return 2 * itemsize * adapter.parameters


@dataclass(eq=False)
class Stack:
    names: list[str]
    products: dict[str, tuple[Gather, Gather]]  # by the layers' keys


class Adapters:
    """A model's adapters by their names. Their weights are in memory only while they are loaded."""

    def __init__(
        self,
        model: seam.Module,
        backend: Backend,
        dtype: mx.Dtype,
        checkpoints: Mapping[str, AdapterCheckpoint],
    ) -> None:
        self.checkpoints = dict(checkpoints)
        self.used_at: dict[str, float] = {}  # of those that are loaded
        self.on_change: Callable[[], None] = lambda: None
        self._backend, self._dtype = backend, dtype
        self._pairs: dict[str, dict[str, tuple[mx.array, mx.array]]] = {}
        self._stacks: dict[Form, Stack] = {}
        self._current: Pass | None = None
        self._active: list[Stack] = []
        for path, layer in model.named_modules():
            if (key := key_of(path)) and isinstance(layer, seam.LINEAR):
                seam.wrap(layer, "__call__", partial(self._add, key))

    def bytes_of(self, names: Iterable[str]) -> int:
        return sum(held_bytes(self.checkpoints[name], self._dtype.size) for name in set(names))

    def load(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self._pairs:
                stored = self.checkpoints[name].read(self._dtype)
                self._pairs[name] = {key_of(path): pair for path, pair in stored.items()}
                self._restack()
            self.touch([name])

    def touch(self, names: Collection[str]) -> None:
        self.used_at = self.used_at | dict.fromkeys(self._pairs.keys() & names, time.monotonic())

    def keep(self, names: Collection[str]) -> None:
        """Unload all others."""
        if self._pairs.keys() - names:
            self._pairs = {name: pairs for name, pairs in self._pairs.items() if name in names}
            self.used_at = {name: self.used_at[name] for name in self._pairs}
            self._restack()

    def begin(self, current: Pass | None) -> tuple[Stack, ...] | None:
        """Give a pass its rows' places in the stacks. Return what tells its arithmetic apart."""
        self._current, self._active = current, []
        for stack in self._stacks.values() if current else ():
            assert current
            chosen = [
                [
                    (stack.names.index(n), s)
                    for n, s in sorted(c.adapters.items())
                    if n in stack.names
                ]
                for c in current.caches
            ]
            if any(chosen):
                current.routes += _routes(
                    chosen, [own.rows for own in current.layouts], self._dtype
                )
                self._active.append(stack)
        return tuple(self._active) or None

    def _add(self, key: str, linear: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        y = linear(x)
        for index, stack in enumerate(self._active):
            if products := stack.products.get(key):
                assert self._current
                places, scales = self._current.routes[2 * index : 2 * index + 2]
                low = products[0](x.reshape(len(places), 1, 1, x.shape[-1]), places)
                gains = products[1](low * scales, places)
                for gain in mx.split(gains, places.shape[1], 1) if places.shape[1] > 1 else [gains]:
                    y = y + gain.reshape(y.shape)
        return y

    def _restack(self) -> None:
        members: dict[Form, list[str]] = {}
        for name, pairs in sorted(self._pairs.items()):
            members.setdefault(tuple((k, len(a)) for k, (a, _) in pairs.items()), []).append(name)
        kept = {form: s for form, s in self._stacks.items() if members.get(form) == s.names}
        self._stacks = {}
        self.on_change()
        self._stacks = {f: kept.get(f) or self._stack(members[f]) for f in sorted(members)}

    def _stack(self, names: list[str]) -> Stack:
        products = {}
        for key in self._pairs[names[0]]:
            a, b = map(mx.stack, map(list, zip(*(self._pairs[n][key] for n in names), strict=True)))
            mx.eval(a, b)
            products[key] = self._gather(a), self._gather(b)
        return Stack(names, products)

    def _gather(self, weights: mx.array) -> Gather:
        if self._backend.traits.half_experts:
            return lambda x, places: mx.gather_mm(x, weights.swapaxes(1, 2), rhs_indices=places)
        matrix: Matrix = self._backend.matrix(weights)
        return matrix.gather


def _routes(
    chosen: Sequence[list[tuple[int, float]]], rows: Sequence[int], dtype: mx.Dtype
) -> list[mx.array]:
    """Return each row's places and scales. A row with fewer adapters is padded with scales of 0."""
    most = max(chosen, key=len)
    table = [
        own + [(most[0][0], 0.0)] * (len(most) - len(own))
        for own, count in zip(chosen, rows, strict=True)
        for _ in range(count)
    ]
    places = mx.array([[place for place, _ in row] for row in table], mx.uint32)
    return [places, mx.array([[[[scale]] for _, scale in row] for row in table], dtype)]
