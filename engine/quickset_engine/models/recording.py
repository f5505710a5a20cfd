"""Records one call of a module from mlx-lm's own code, by running it on stand-ins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ..backends.tapes import Tape, Tapes
from .passes import LayerView, Pass, StatefulOp, TreeMask
from .seam import Positions


@dataclass
class Recording:
    tape: Tape
    can_chain: bool
    on_mlx: Sequence[str]  # the kinds of node that the back end lacks
    holes: Sequence[StatefulOp] = ()  # the steps that read the cache, and run anew in every pass
    slot: mx.array | None = None  # shows what the caches hold, if the tape itself attends
    cache: int = 0  # the index of the layer's cache
    following: "Recording | None" = None  # the next layer's, if it takes this one's output as it is


class Recorder(LayerView):
    """Stands in for a layer's cache while the layer is recorded, and stores nothing."""

    def __init__(self, view: LayerView, offset: Positions, tapes: Tapes, may_attend: bool) -> None:
        super().__init__(view.current, view.index)
        self.offset, self._tapes, self._may_attend = offset, tapes, may_attend
        self.holes: list[StatefulOp] = []
        self.slot: mx.array | None = None

    def recorded_attention(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: TreeMask, sinks: Any
    ) -> mx.array | None:
        is_usual = k is not v and k.shape == v.shape and q.dtype == k.dtype == v.dtype
        sees_all = (own := self.make_mask().window) is None or (mask.window or own + 1) <= own
        if not (self._may_attend and is_usual and sees_all):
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


def inputs_of(arguments: Sequence[Any], current: Pass) -> list[mx.array]:
    """List the arrays that differ from one replay of a call to the next."""
    positions = [current.positions.array, *(axis for axis, _ in current.positions.axes)]
    arrays = [value for value in arguments if isinstance(value, mx.array)]
    return [*arrays, *positions, *current.routes]


def record(
    tapes: Tapes,
    call: Callable[..., Any],
    arguments: Sequence[Any],
    current: Pass,
    may_attend: bool,
) -> Recording:
    """Raise `NotImplementedError` if the call depends on more than `inputs_of` and its cache."""
    inputs = [tapes.hole(-1, [], array) for array in inputs_of(arguments, current)]
    fresh = iter(inputs)
    args = [next(fresh) if isinstance(value, mx.array) else value for value in arguments]
    array, axes = next(fresh), [(next(fresh), count) for _, count in current.positions.axes]
    recorder = None
    for index, value in enumerate(args):
        if isinstance(value, LayerView) and not recorder:
            positions = replace(current.positions, array=array, axes=axes)
            args[index] = recorder = Recorder(value, positions, tapes, may_attend)
        elif not _is_recordable(value):
            raise NotImplementedError(f"it takes an argument of type {type(value).__name__}")
    routes, current.routes = current.routes, list(fresh)
    try:
        output = call(*args)
    finally:
        current.routes = routes
    if not isinstance(output, mx.array):
        raise NotImplementedError("it passes on more than its hidden state")
    state = (recorder.holes, recorder.slot, recorder.index) if recorder else ()
    return Recording(*tapes.record(inputs, output), *state)


def _is_recordable(argument: Any) -> bool:
    """Say whether an argument is an input of the recording, or the same in every pass."""
    is_plain_mask = isinstance(argument, TreeMask) and not argument.reaches
    return is_plain_mask or argument is None or isinstance(argument, mx.array)
