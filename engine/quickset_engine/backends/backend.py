"""All that the rest of the engine knows of the hardware: a set of ops, and some traits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields

import mlx.core as mx

from ..tree import MAX_ROWS
from . import reference
from .trials import Trials

ANY_ROWS = range(1, MAX_ROWS + 1)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How a back end is best used. The defaults are those of plain MLX on a CPU."""

    dense_rows: Sequence[int] = ANY_ROWS  # the sizes of pass worth trying without experts
    prefill_rows: int = MAX_ROWS  # of a chunk that keeps the device busy
    buffer_cache: int = 128 << 20  # bytes of freed buffers that are worth keeping
    fused_attention: bool = False  # it never holds a score for each head, row and key
    fused_layers: bool = False  # `project_heads` and `feed_forward` beat their parts
    packs_weights: bool = False  # `matrix` beats MLX's own layers
    half_experts: bool = False  # MLX's own experts take 16-bit weights
    # Prefill runs the tree recurrence, so that chunks cannot change a result. Otherwise it runs
    # mlx-lm's own, which is faster on long chains and keeps nothing for each row.
    prefill_records: bool = True
    eval_after: Sequence[int] = ()  # layers after which the device starts on a half-built pass
    fast_select: bool = False  # `mx.where` is no slower than adding
    rows_as_heads: bool = True  # attention is as fast with many query heads as with many rows

    def row_counts(self, has_experts: bool) -> Sequence[int]:
        """The sizes of pass to choose from. A row that brings its own experts is never free."""
        return ANY_ROWS if has_experts else self.dense_rows


# A GPU multiplies dense weights in whole tiles, so part of a tile costs no less than all of it.
GPU = Traits(
    dense_rows=(1, 8, 16, 32),
    prefill_rows=1024,
    buffer_cache=1 << 30,
    half_experts=True,
    prefill_records=False,
    # Each stretch is hardly longer than the last, so that Python has it ready before the GPU is.
    eval_after=(0, 1, 3, 6, 10, 15, 21, 28, 36, 45, 55, 66, 78),
    fast_select=True,
    rows_as_heads=False,
)


@dataclass(frozen=True)
class Backend:
    """One implementation of each op. `reference` documents their arguments."""

    name: str = "reference"
    traits: Traits = field(default_factory=Traits)
    fallbacks: dict[str, str] = field(default_factory=dict)  # op -> why its kernel is not in use
    trials: Trials = field(default_factory=Trials)

    matrix: Callable[..., reference.Matrix] = reference.Matrix
    attention: Callable[..., mx.array] = reference.attention
    rope: Callable[..., mx.array] = reference.rope
    rms_norm: Callable[..., mx.array] = reference.rms_norm
    swiglu: Callable[..., mx.array] = reference.swiglu
    project_heads: Callable[..., list[mx.array]] = reference.project_heads
    feed_forward: Callable[..., mx.array] = reference.feed_forward
    convolve: Callable[..., tuple[mx.array, mx.array]] = reference.convolve
    recur: Callable[..., tuple[mx.array, mx.array, mx.array]] = reference.recur
    fold: Callable[..., mx.array] = reference.fold
    perturb: Callable[..., mx.array] = reference.perturb
    top: Callable[..., tuple[mx.array, mx.array]] = reference.top


OPS = [op.name for op in fields(Backend) if callable(op.default)]
