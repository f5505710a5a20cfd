"""Runs a model's layers from recordings, on the back end's kernels.

On the CPU, a node of MLX's graph costs more than a small op's arithmetic, and MLX's own ops are
scalar loops on one thread. A replayed layer is a single node, attention included, and a run of such
layers is one too. Any other step that reads a cache is a hole in a recording, between two nodes.
"""

import operator
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx

from ..backends.tapes import Tapes
from ..cache.kv import KeyValues
from ..tree import MAX_ROWS
from . import seam
from .passes import LayerView, Pass
from .recording import Recording, inputs_of, record

Call = Callable[..., Any]


class Site:
    """A layer, or a part of one, with its recordings by the shapes of their inputs."""

    def __init__(self, module: seam.Module, layer: int | None) -> None:
        self.module = module
        self.layer = layer  # its index, if it is a whole one
        self.is_recordable = True
        self.recordings: dict[Hashable, Recording] = {}
        self._last_chunk: Hashable = None

    def keep(self, key: Hashable, recording: Recording, rows: int) -> None:
        """Keep a recording for each size of tree, but only the latest for a prompt's chunk."""
        if rows > MAX_ROWS:
            self.recordings.pop(self._last_chunk, None)
            self._last_chunk = key
        self.recordings[key] = recording


class Replayer:
    """Stands between a model and its layers. Of one that it cannot record, it records the parts."""

    def __init__(self, tapes: Tapes, layers: dict[int, seam.Module], last: int) -> None:
        self.is_on = True
        self.variant: Hashable = None  # names whatever else the layers' arithmetic depends on
        self._stacks: Hashable = None
        self.sites: list[Site] = []
        self._tapes, self._last = tapes, last
        self._current: Pass | None = None
        self._ahead: deque[mx.array] = deque()  # the outputs of the layers that a chain has run
        # The latest layer of this pass, with its recording and what a next layer would take.
        self._before: tuple[int, Recording, list[mx.array]] | None = None
        for index, layer in layers.items():
            self._stand_before(layer, index)

    def begin(self, current: Pass | None, stacks: Hashable = None) -> None:
        """`stacks` are those of the adapters that the pass uses."""
        self._stacks = stacks
        self._current, self._before = current if self.is_on else None, None
        self._ahead.clear()

    def forget(self) -> None:
        """Drop all recordings, and with them their hold on weights that are unloaded."""
        for site in self.sites:
            site.recordings.clear()

    def once(self, x: mx.array, y: mx.array) -> mx.array:
        """Return y, with the few steps that lead to it from x on the kernels."""
        if x is y or not self.is_on:
            return y
        tape, *_ = self._tapes.record([x], y)
        return self._tapes.replay(tape, [x], lambda _, inputs: inputs[0], (), ())[0]

    def _stand_before(self, module: seam.Module, layer: int | None = None) -> None:
        self.sites.append(site := Site(module, layer))
        seam.wrap(module, "__call__", partial(self._call, site))

    def _call(self, site: Site, stock: Call, *args: Any, **kw: Any) -> Any:
        if self._ahead:
            return self._ahead.popleft()
        if not (site.is_recordable and (current := self._current)):
            return stock(*args, **kw)
        arguments = *args, *kw.values()
        inputs = inputs_of(arguments, current)
        # A chunk without logits needs only the last layer's keys, so its attention stays apart.
        may_attend = not current.images and (current.has_outputs or site.layer != self._last)
        key = self.variant, self._stacks, may_attend, *[(a.shape, a.dtype) for a in inputs]
        rows = len(current.positions.array)
        if not (recording := site.recordings.get(key)):
            call = partial(_with_names, stock, list(kw))
            if not (recording := self._record(site, call, arguments, may_attend)):
                return stock(*args, **kw)
            site.keep(key, recording, rows)
        if site.layer is None or current.images or rows > MAX_ROWS or not current.has_outputs:
            return self._replay([recording], inputs, arguments)[0]
        return self._replay_layer(site.layer, recording, inputs, arguments)

    def _record(
        self, site: Site, call: Call, arguments: Sequence[Any], may_attend: bool
    ) -> Recording | None:
        current, self._current = cast(Pass, self._current), None
        try:
            return record(self._tapes, call, arguments, current, may_attend)
        except seam.MISFITS:
            site.is_recordable = False
            for part in site.module.values():
                if isinstance(part, dict) and part.modules()[1:]:  # type: ignore[attr-defined]
                    self._stand_before(part)
            return None
        finally:
            self._current = current

    def _replay_layer(
        self, layer: int, recording: Recording, inputs: list[mx.array], arguments: Sequence[Any]
    ) -> mx.array:
        """Run it with all the layers that an earlier pass has shown to follow from it directly."""
        if self._before and recording.can_chain:
            index, previous, expected = self._before
            is_same = len(inputs) == len(expected) and all(map(operator.is_, inputs, expected))
            if index + 1 == layer and previous.can_chain and is_same:
                previous.following = recording
        run = [recording]
        while following := run[-1].following:
            run.append(following)
        output, *ahead = outputs = self._replay(run, inputs, arguments)
        self._ahead.extend(ahead)
        self._before = layer + len(ahead), run[-1], [outputs[-1], *inputs[1:]]
        return output

    def _replay(
        self, run: Sequence[Recording], inputs: list[mx.array], arguments: Sequence[Any]
    ) -> list[mx.array]:
        current, first = cast(Pass, self._current), run[0]
        members = list(zip(current.caches, current.layouts, strict=True))
        stores: list[KeyValues] = []
        for recording in run:
            if (slot := recording.slot) is not None:
                for cache, layout in members:
                    stores.append(kv := cast(KeyValues, cache.layers[recording.cache]))
                    kv.make_room(layout.start, layout.nodes, slot, slot)
        trees = [(layout.parents, layout.rows) for layout in current.layouts] if stores else []
        histories = [(kv.buffers[0], kv.buffers[1], kv.past) for kv in stores]
        if run[1:]:
            results = self._tapes.chain([own.tape for own in run], inputs, trees, histories)
        else:
            view = next((value for value in arguments if isinstance(value, LayerView)), None)
            results = self._tapes.replay(
                first.tape, inputs, lambda hole, x: first.holes[hole](view, *x), trees, histories
            )
        for index, kv in enumerate(stores):
            kv.buffers = results[len(run) + 2 * index : len(run) + 2 * index + 2]
        return results[: len(run)]


def _with_names(call: Call, names: Sequence[str], *arguments: Any) -> Any:
    """Call it with the last of the arguments under these names."""
    count = len(arguments) - len(names)
    return call(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))
