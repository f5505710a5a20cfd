"""Records a layer's graph once from mlx-lm's own code, and replays it on the back end's kernels.

On the CPU, a node of MLX's graph costs more than a small op's arithmetic, and MLX's own ops are
scalar loops on one thread. A replayed layer is a few nodes: the stretches before and after each
step that reads a cache. Those steps are holes in the recording, and run anew in every pass.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from ..backends.backend import Tapes
from ..tree import MAX_ROWS
from .passes import LayerView, StatefulOp, TreeMask
from .seam import MISFITS, Positions


class Recorder(LayerView):
    """Stands in for a layer's cache while the layer is recorded, and stores nothing."""

    def __init__(self, view: LayerView, positions: Positions, tapes: Tapes) -> None:
        vars(self).update(vars(view))
        self.offset, self._tapes = positions, tapes
        self.holes: list[StatefulOp] = []

    def stateful(self, op: StatefulOp, like: mx.array, *arrays: mx.array) -> mx.array:
        self.holes.append(op)
        return self._tapes.hole(len(self.holes) - 1, arrays, like)

    def segments(self, *arrays: mx.array, axis: int = 0) -> Any:
        raise NotImplementedError("it reads its cache outside a stateful step")


class Recording(NamedTuple):
    tape: object
    holes: Sequence[StatefulOp]


class ReplayedLayer:
    """Wraps one layer's call. A layer that cannot be recorded runs as it is, in every pass."""

    def __init__(self, tapes: Tapes) -> None:
        self.on_mlx: set[str] = set()  # the kinds of node that its recordings leave to MLX
        self.is_recordable = True
        self._tapes = tapes
        self._recordings: dict[Hashable, Recording] = {}  # by the shapes of the arguments
        self._last_chunk: Hashable = None

    def __call__(self, layer: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        given = *args, *kw.values()
        view = next((value for value in given if isinstance(value, LayerView)), None)
        if not (view and self.is_recordable):
            return layer(*args, **kw)
        positions = view.offset
        inputs = [value for value in given if isinstance(value, mx.array)]
        inputs += positions.array, *(axis for axis, _ in positions.axes)
        key = tuple((array.shape, array.dtype) for array in inputs)
        if not (recording := self._recordings.get(key)):
            try:
                recording = self._record(layer, args, kw, view)
            except MISFITS:
                self.is_recordable = False
                return layer(*args, **kw)
            self._keep(key, recording, rows=len(positions.array))
        holes = recording.holes
        return self._tapes.replay(recording.tape, inputs, lambda i, arrays: holes[i](view, *arrays))

    def _record(
        self, layer: Callable[..., Any], args: Sequence[Any], kw: dict[str, Any], view: LayerView
    ) -> Recording:
        inputs: list[mx.array] = []

        def new_input(like: mx.array) -> mx.array:
            inputs.append(self._tapes.hole(-1, [], like))
            return inputs[-1]

        given = [new_input(v) if isinstance(v, mx.array) else _fixed(v) for v in (*args, *kw.values())]
        array = new_input(view.offset.array)
        axes = [(new_input(axis), count) for axis, count in view.offset.axes]
        recorder = Recorder(view, replace(view.offset, array=array, axes=axes), self._tapes)
        given = [recorder if value is view else value for value in given]
        output = layer(*given[: len(args)], **dict(zip(kw, given[len(args) :], strict=True)))
        if not isinstance(output, mx.array):
            raise NotImplementedError("it passes on more than its hidden state")
        tape, on_mlx = self._tapes.record(inputs, output)
        self.on_mlx.update(on_mlx)
        return Recording(tape, recorder.holes)

    def _keep(self, key: Hashable, recording: Recording, rows: int) -> None:
        """Keep a recording for each size of tree, but only the latest for a prompt's chunk."""
        if rows > MAX_ROWS:
            self._recordings.pop(self._last_chunk, None)
            self._last_chunk = key
        self._recordings[key] = recording


def _fixed(value: Any) -> Any:
    """Return an argument that a recording may take as it is, since no pass changes it."""
    is_plain_mask = isinstance(value, TreeMask) and not value.reaches
    if is_plain_mask or value is None or isinstance(value, LayerView):
        return value
    raise NotImplementedError(f"it takes an argument of type {type(value).__name__}")
