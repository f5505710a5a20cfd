"""Checks and times every kernel on typical shapes, for when there is no model to go by."""

from collections.abc import Iterator

import mlx.core as mx

from ..backends.autotune import Args, Size, Tuning, Variant, race
from ..backends.backend import OPS, Backend
from ..backends.checks import Op
from ..backends.metal.sampling_variants import Perturb, Top
from ..backends.metal.variants import Attention, Convolution, Fold, Recurrence, normal

BF16 = mx.bfloat16
ROWS, WIDTH, VOCAB = 8, 512, 8192

METAL_VARIANTS: list[tuple[str, Variant]] = [
    ("attention", Attention(32, 8, 128, BF16)),
    ("attention", Attention(24, 4, 256, BF16)),
    ("convolve", Convolution(8192, 4, BF16, BF16)),
    ("recur", Recurrence(Fold((32, 128, 128), 16, BF16), has_beta=True)),
    ("recur", Recurrence(Fold((64, 64, 128), 8, BF16), has_beta=False)),
    ("fold", Fold((32, 128, 128), 16, BF16)),
    ("perturb", Perturb(BF16)),
    ("top", Top(BF16)),
]
# Smaller, since the references are slow on the CPU.
CPU_VARIANTS: dict[str, Variant] = {
    "attention": Attention(4, 2, 64, BF16),
    "convolve": Convolution(2048, 4, BF16, BF16),
    "recur": Recurrence(Fold((8, 64, 64), 4, BF16), has_beta=True),
    "fold": Fold((8, 64, 64), 4, BF16),
}


def try_kernels(backend: Backend) -> Iterator[Tuning]:
    if backend.name == "metal":
        for name, variant in METAL_VARIANTS:
            getattr(backend, name)(*variant.sample(variant.sizes()[0]))  # which runs its tuning
            yield backend.autotuner.done[variant]
        return
    for name in OPS:
        if name in backend.fallbacks:
            yield Tuning(name, "", backend.fallbacks[name])
        elif getattr(backend, name) is not getattr(Backend, name):
            yield _time_cpu_kernel(name, backend)


def _time_cpu_kernel(name: str, backend: Backend) -> Tuning:
    """Time a CPU kernel, which passed its check when it was loaded."""
    if variant := CPU_VARIANTS.get(name):
        size = next(size for size in variant.sizes() if size.rows in (3, ROWS))
        args = variant.sample(size)
        mx.eval([arg for arg in args if isinstance(arg, mx.array | tuple)])
        timing = race(getattr(backend, name), getattr(Backend, name), args)
        return Tuning(name, str(variant), None, {size: timing})
    if not (args := _sample(name, backend)):
        return Tuning(name, "")
    timing = race(_bound(name, backend), _bound(name, Backend()), args[:1])
    return Tuning(name, f"width {args[0].shape[-1]}, bfloat16", None, {Size(ROWS): timing})


def _bound(name: str, backend: Backend) -> Op:
    """Return the op as a function of its first argument, with weights in its own order."""
    _, *rest = args = _sample(name, backend)
    mx.eval([arg for arg in args if isinstance(arg, mx.array)])
    op = getattr(backend, name)
    return rest[0].apply if name == "matrix" else lambda x: op(x, *rest)


def _sample(name: str, backend: Backend) -> Args:
    x, heads = normal(BF16, 1, ROWS, WIDTH), normal(BF16, 1, WIDTH // 64, ROWS, 64)
    norm, logits = normal(BF16, WIDTH), normal(BF16, ROWS, VOCAB)
    samples: dict[str, Args] = {
        "matrix": (x, backend.matrix(normal(BF16, WIDTH, WIDTH) / 32)),
        "rope": (heads, mx.arange(ROWS), 64, False, 1e4, 1.0, None),
        "rms_norm": (x, norm, 1e-5),
        "swiglu": (x, x),
        "add_norm": (x, x, norm, norm, 1e-12),
        "gelu": (x,),
        "attend_texts": (x[0], x[0], x[0], [ROWS], WIDTH // 64),
        "move_slots": (heads, 0, [0, 2, 5]),
        "perturb": (logits, mx.ones((ROWS, 2), mx.uint32), 0.8, 20, 0.9, 0.0),
        "top": (logits, 4),
    }
    return samples.get(name, ())
