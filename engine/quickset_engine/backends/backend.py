"""A back end is all that the rest of the engine knows of the hardware: ops, and traits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Protocol

import mlx.core as mx

from ..tree import MAX_ROWS
from .autotune import Autotuner
from .ops import bert, blocks, packed, reference, sampling
from .ops.attention import AttentionOp, attention
from .tapes import Tapes


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How a back end is best used. The defaults are those of plain MLX on a CPU."""

    timed_rows: Sequence[int] = (2, 4, 6, 8, 12, 16, 24, 32)  # passes that show the curve of cost
    prefill_rows: int = MAX_ROWS  # of a chunk that keeps the device busy
    buffer_cache: int = 128 << 20  # bytes of freed buffers that are worth keeping
    fused_attention: bool = False  # it never holds a score for each head, row and key
    fused_dims: Sequence[int] = ()  # head sizes at which that holds for a chunk of over MAX_ROWS
    moves_in_place: bool = False  # `move_slots` copies no buffer
    packs_weights: bool = False  # `matrix` beats MLX's own layers
    keeps_blocks: bool = False  # `block_matrix` holds GGUF's blocks as they are
    half_experts: bool = False  # MLX's own experts take 16-bit weights
    # Prefill runs the tree recurrence, so that chunks cannot change a result. Otherwise it runs
    # mlx-lm's own, which is faster on long chains and keeps nothing for each row.
    prefill_records: bool = True
    eval_after: Sequence[int] = ()  # layers after which the device starts on a half-built pass
    fast_select: bool = False  # `mx.where` is no slower than adding
    queues_ahead: bool = False  # in plain decoding, the next pass is queued before this one ends
    stock_is_fast: bool = False  # mlx-lm alone is a rival worth racing
    joins_projections: bool = False  # a launch is dear, so matrices of one input become one
    can_pin_bits: bool = False  # rounding goes by the rows of a pass, unless the model is pinned
    most_pairs: int = 1 << 62  # of rows and keys in a chunk, beyond which a watchdog may end it


GPU = Traits(
    # Both sides of each step: matmul changes kernel at 3 to 6 rows, and then goes by whole tiles.
    timed_rows=(2, 3, 4, 5, 6, 8, 9, 12, 13, 16, 17, 32, 33),
    prefill_rows=2048,
    buffer_cache=1 << 30,
    half_experts=True,
    prefill_records=False,
    # Each stretch is hardly longer than the last, so that Python has it ready before the GPU is.
    eval_after=(0, 1, 3, 6, 10, 15, 21, 28, 36, 45, 55, 66, 78),
    fast_select=True,
    queues_ahead=True,
    stock_is_fast=True,
    joins_projections=True,
    most_pairs=1 << 25,
)


class Packed(Protocol):
    """A matrix in a back end's own order, which a file can keep."""

    form: list[int]
    memory: memoryview


@dataclass(frozen=True)
class Backend:
    """One implementation of each op. The modules of the defaults document their arguments."""

    name: str = "reference"
    traits: Traits = field(default_factory=Traits)
    fallbacks: dict[str, str] = field(default_factory=dict)  # op -> why its kernel is not in use
    autotuner: Autotuner = field(default_factory=Autotuner)
    tapes: Tapes | None = None
    blank_matrix: Callable[[Sequence[int]], Packed] | None = None  # if `matrix` gives `Packed` ones

    matrix: Callable[..., reference.Matrix] = reference.Matrix
    block_matrix: Callable[..., reference.Matrix] = blocks.block_matrix
    attention: AttentionOp = attention
    pack_slots: Callable[..., mx.array] = packed.pack_slots
    rope: Callable[..., mx.array] = reference.rope
    rms_norm: Callable[..., mx.array] = reference.rms_norm
    swiglu: Callable[..., mx.array] = reference.swiglu
    move_slots: Callable[..., mx.array] = reference.move_slots
    convolve: Callable[..., tuple[mx.array, mx.array]] = reference.convolve
    recur: Callable[..., tuple[mx.array, mx.array, mx.array]] = reference.recur
    fold: Callable[..., mx.array] = reference.fold
    perturb: Callable[..., mx.array] = sampling.perturb
    top: Callable[..., tuple[mx.array, mx.array]] = sampling.top
    add_norm: Callable[..., mx.array] = bert.add_norm
    gelu: Callable[..., mx.array] = bert.gelu
    attend_texts: Callable[..., mx.array] = bert.attend_texts


OPS = [op.name for op in fields(Backend) if callable(op.default)]
