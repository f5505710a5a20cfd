"""The back end for an Apple GPU, which uses a Metal kernel where it has proved right and faster."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

import quickset_metal

from ...errors import one_line
from ..autotune import LEAST_TOLERANCE, Tuning, Variant, tune
from ..backend import GPU, Backend
from ..checks import FAILURES, TOLERANCES, Op, block_cases, compare
from ..ops import packed
from ..ops.attention import AttentionMetadata, unpacking
from ..tuning_files import TuningFiles
from .prefill import FUSED_DIMS, Prefill, fused_attention
from .sampling_variants import Perturb, Top
from .variants import Attention, Convolution, Dispatch, Fold, Recurrence

log = logging.getLogger(__name__)

MATCHERS: dict[str, Callable[..., Dispatch]] = {
    "attention": Attention.match,
    "convolve": Convolution.match,
    "recur": Recurrence.match,
    "fold": Fold.match,
    "perturb": Perturb.match,
    "top": Top.match,
}


def metal_backend(home: Path | None = None) -> Backend:
    """Build the back end. With a `home`, each kernel is timed once and the outcome kept there."""
    plain = Backend(
        "metal", replace(GPU, fused_dims=FUSED_DIMS, can_pin_bits=True, keeps_blocks=True)
    )
    files = TuningFiles(home / "races") if home else None
    ops: dict[str, Any] = {
        name: _Chooser(
            name, match, getattr(quickset_metal, name), getattr(plain, name), plain, files
        )
        for name, match in MATCHERS.items()
    }
    prefill = _Chooser("prefill", Prefill.match, fused_attention, plain.attention, plain, None)

    def otherwise(q: mx.array, keys: mx.array, values: mx.array, meta: AttentionMetadata) -> Any:
        op = partial(unpacking, prefill) if packed.is_packed(keys) else prefill
        return op(q, keys, values, meta)

    ops["attention"].otherwise = otherwise
    for dtype in TOLERANCES:
        plain.autotuner.last_calls.append(partial(ops["perturb"].tuning, Perturb(dtype)))
        plain.autotuner.last_calls.append(partial(ops["top"].tuning, Top(dtype)))
    return replace(plain, block_matrix=partial(_block_matrix, plain, {}), **ops)


def _block_matrix(
    plain: Backend,
    passed: dict[Any, bool],
    blocks: mx.array,
    kind: int,
    inputs: int,
    dtype: mx.Dtype,
) -> Any:
    """Check the kernel for each type when that is first met. Its reference holds 16-bit floats."""
    kernel, reference = quickset_metal.BlockMatrix, plain.block_matrix
    if (kind, dtype) not in passed:
        try:
            for case in block_cases(kind, dtype):
                compare(case(kernel), case(reference), max(TOLERANCES[dtype], LEAST_TOLERANCE))
            passed[kind, dtype] = True
        except FAILURES as error:
            passed[kind, dtype], plain.fallbacks["block_matrix"] = False, one_line(error)
            log.warning("The GGUF kernel failed its check, so weights take more memory: %s", error)
    return (kernel if passed[kind, dtype] else reference)(blocks, kind, inputs, dtype)


class _Chooser:
    """An op that runs the kernel or the reference, whichever won at the call's variant and size."""

    def __init__(
        self,
        name: str,
        match: Callable[..., Dispatch],
        kernel: Op,
        reference: Op,
        plain: Backend,
        files: TuningFiles | None,
    ) -> None:
        self._name, self._match, self._kernel, self._reference = name, match, kernel, reference
        self._autotuner, self._fallbacks, self._files = plain.autotuner, plain.fallbacks, files
        self.otherwise = reference

    def __call__(self, *args: Any) -> Any:
        variant, size = self._match(*args)
        tuning = variant and self.tuning(variant)
        if tuning and self._autotuner.is_pinned and self._name != "prefill":
            return (self.otherwise if tuning.failure else self._kernel)(*args)
        return (self._kernel if tuning and size and tuning.favours(size) else self.otherwise)(*args)

    def tuning(self, variant: Variant) -> Tuning | None:
        if (tuning := self._autotuner.done.get(variant)) or not self._autotuner.is_open:
            return tuning
        timed = self._files.load(variant) if self._files else {}
        tuning = tune(self._name, variant, self._kernel, self._reference, timed)
        self._autotuner.done[variant] = tuning
        mx.clear_cache()
        if tuning.failure:
            self._fallbacks[self._name] = cause = f"{variant}: {tuning.failure}"
            log.warning(
                "The %s kernel failed its check, so its reference runs: %s", self._name, cause
            )
        elif self._files and timed != (ms := {str(size): t for size, t in tuning.timings.items()}):
            self._files.save(variant, ms)
        return tuning
