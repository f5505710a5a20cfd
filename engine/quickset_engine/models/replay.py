"""Records a layer's graph once from mlx-lm's own code, and replays it on the back end's kernels.

On the CPU, a node of MLX's graph costs more than a small op's arithmetic, and MLX's own ops are
scalar loops on one thread. A replayed layer is a single node, attention included. Any other step that
reads a cache is a hole in the recording: it runs anew in every pass, between two such nodes.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from ..backends.backend import Tapes
from ..tree import MAX_ROWS
from .passes import LayerView, Pass, StatefulOp, TreeMask
from .seam import MISFITS, Positions


Layer = Callable[..., Any]


class Recorder(LayerView):
    """Stands in for a layer's cache while the layer is recorded, and stores nothing."""

    def __init__(self, view: LayerView, positions: Positions, tapes: Tapes, is_last: bool) -> None:
        vars(self).update(vars(view))
        self.offset, self._tapes = positions, tapes
        self.holes: list[StatefulOp] = []
        self.slot: mx.array | None = None  # shows what the caches hold, if the tape itself attends
        # Most chunks of a prompt need only the last layer's keys, so its attention stays apart.
        self._may_attend = not (is_last or view.current.images)

    def fused_attention(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: TreeMask, sinks: Any
    ) -> mx.array | None:
        is_usual = k is not v and k.shape == v.shape and q.dtype == k.dtype == v.dtype
        if not (self._may_attend and is_usual):
            return None
        self._may_attend, self.slot = False, mx.zeros((1, k.shape[1], 1, k.shape[3]), k.dtype)
        return self._tapes.attend(q, k, v, scale, mask.window or 0, sinks, mask.softcap)

    def stateful(self, op: StatefulOp, like: mx.array, *arrays: mx.array) -> mx.array:
        self.holes.append(op)
        return self._tapes.hole(len(self.holes) - 1, arrays, like)

    def segments(self, *arrays: mx.array, axis: int = 0) -> Any:
        raise NotImplementedError("it reads its cache outside a stateful step")

    def keys_and_values(self) -> None:
        raise NotImplementedError("it reads another layer's keys")


class Recording(NamedTuple):
    tape: object
    holes: Sequence[StatefulOp] = ()
    slot: mx.array | None = None


class ReplayedLayer:
    """Stands between a model and one layer. One that cannot be recorded runs as it is, always."""

    def __init__(self, tapes: Tapes, is_last: bool) -> None:
        self.is_recordable = True
        self.on_mlx: set[str] = set()  # the kinds of node that its recordings leave to MLX
        self._tapes, self._is_last = tapes, is_last
        self._recordings: dict[Hashable, Recording] = {}  # by the shapes of the inputs
        self._last_chunk: Hashable = None

    def run(self, current: Pass, layer: Layer, args: Sequence[Any], kw: dict[str, Any]) -> Any:
        given, positions = (*args, *kw.values()), current.positions
        view = next((value for value in given if isinstance(value, LayerView)), None)
        inputs = [value for value in given if isinstance(value, mx.array)]
        inputs += positions.array, *(axis for axis, _ in positions.axes)
        key = bool(current.images), *[(array.shape, array.dtype) for array in inputs]
        if self.is_recordable and key not in self._recordings:
            try:
                self._keep(key, self._record(layer, given, list(kw), current), len(positions.array))
            except MISFITS:
                self.is_recordable = False
        if not self.is_recordable:
            return layer(*args, **kw)

        tape, holes, slot = self._recordings[key]
        members, caches = view.members() if view and slot is not None else [], []
        for kv, layout in members:
            kv.make_room(layout.start, layout.nodes, slot, slot)
            caches.append((layout.parents, layout.rows, *kv.buffers, kv.past))
        output, *written = self._tapes.replay(tape, inputs, lambda i, x: holes[i](view, *x), caches)
        for index, (kv, _) in enumerate(members):
            kv.buffers = written[2 * index : 2 * index + 2]
        return output

    def _record(
        self, layer: Layer, given: Sequence[Any], names: Sequence[str], current: Pass
    ) -> Recording:
        """Run the layer on stand-ins. The last of the arguments that are `given` have `names`."""
        inputs: list[mx.array] = []

        def new_input(like: mx.array) -> mx.array:
            inputs.append(self._tapes.hole(-1, [], like))
            return inputs[-1]

        args = [new_input(value) if isinstance(value, mx.array) else value for value in given]
        array = new_input(current.positions.array)
        axes = [(new_input(axis), count) for axis, count in current.positions.axes]
        recorder = None
        for index, value in enumerate(args):
            if isinstance(value, LayerView) and not recorder:
                positions = replace(current.positions, array=array, axes=axes)
                args[index] = recorder = Recorder(value, positions, self._tapes, self._is_last)
            elif not _is_recordable(value):
                raise NotImplementedError(f"it takes an argument of type {type(value).__name__}")
        count = len(args) - len(names)
        output = layer(*args[:count], **dict(zip(names, args[count:], strict=True)))
        if not isinstance(output, mx.array):
            raise NotImplementedError("it passes on more than its hidden state")
        tape, on_mlx = self._tapes.record(inputs, output)
        self.on_mlx.update(on_mlx)
        return Recording(tape, recorder.holes, recorder.slot) if recorder else Recording(tape)

    def _keep(self, key: Hashable, recording: Recording, rows: int) -> None:
        """Keep a recording for each size of tree, but only the latest for a prompt's chunk."""
        if rows > MAX_ROWS:
            self._recordings.pop(self._last_chunk, None)
            self._last_chunk = key
        self._recordings[key] = recording


def _is_recordable(argument: Any) -> bool:
    """Say whether an argument is an input of the recording, or the same in every pass."""
    is_plain_mask = isinstance(argument, TreeMask) and not argument.reaches
    return is_plain_mask or argument is None or isinstance(argument, mx.array)
