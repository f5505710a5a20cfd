"""Runs mlx-lm's own model code with Quickset's ops in it.

Nothing in mlx or mlx-lm is patched. Each module of a loaded model gets a private subclass whose
`__call__` is the very same code, looking up a few names (`mx.fast.rope`, `swiglu`, ...) in ours.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations, base
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ..ops import Ops, on_cpu, reference

Module = Any  # mlx-lm's classes have no types


@dataclass(frozen=True)
class Positions:
    """A position for each row, in the place of a cache's offset. Only RoPE can open it."""

    array: mx.array


def stock_class(module: Module) -> type:
    return next(kind for kind in type(module).__mro__ if kind.__module__ != __name__)


def has_experts(model: Module) -> bool:
    return any(isinstance(m, SwitchLinear | QuantizedSwitchLinear) for m in model.modules())


def override(module: Module, **members: object) -> None:
    """Replace methods of this one module."""
    stock = type(module)
    module.__class__ = type(stock.__name__, (stock,), members)


def wrap(module: Module, method: str, around: Callable[..., Any]) -> None:
    """Route a method of this one module through `around(method, *args)`."""
    inner = getattr(module, method)
    override(module, **{method: lambda _, *args, **kwargs: around(inner, *args, **kwargs)})


def install_ops(model: Module, ops: Ops, attend: Callable[..., mx.array]) -> None:
    """Put `ops` into a lazily loaded model and read its weights, one module at a time.

    `attend` takes the place of mlx-lm's `scaled_dot_product_attention`.
    """

    def rope(
        x: mx.array,
        dims: int,
        *,
        traditional: bool,
        base: float | None,
        scale: float,
        offset: int | mx.array | Positions,
        freqs: mx.array | None = None,
    ) -> mx.array:
        if isinstance(offset, Positions):
            return ops.rope(x, offset.array, dims, traditional, base, scale, freqs)
        return mx.fast.rope(
            x, dims, traditional=traditional, base=base, scale=scale, offset=offset, freqs=freqs
        )

    fast = SimpleNamespace(**vars(mx.fast) | {"rope": rope, "rms_norm": ops.rms_norm})
    swaps = {
        "mx": (mx, SimpleNamespace(**vars(mx) | {"fast": fast})),
        "swiglu": (activations.swiglu, ops.swiglu),
        "scaled_dot_product_attention": (base.scaled_dot_product_attention, attend),
    }
    for module in model.modules():
        if type(module) in (nn.Linear, nn.Embedding) and ops.matrix is not reference.Matrix:
            _use_matrix(module, ops)
        elif type(module) is SwitchLinear and on_cpu():
            _widen_experts(module)
        elif isinstance(call := type(module).__call__, FunctionType):
            scope = call.__globals__
            names = {
                name: ours for name, (stock, ours) in swaps.items() if scope.get(name) is stock
            }
            if names.keys() & call.__code__.co_names:
                override(module, __call__=_with_globals(call, scope | names))
        mx.eval([value for value in module.values() if isinstance(value, mx.array)])


def _with_globals(function: FunctionType, scope: dict[str, Any]) -> FunctionType:
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _use_matrix(module: Module, ops: Ops) -> None:
    outputs, bias = module.weight.shape[0], module.get("bias")
    matrix = ops.matrix(module.pop("weight"))
    # A few families read a layer's weight directly.
    weight = property(lambda _: matrix.rows(mx.arange(outputs)))
    if isinstance(module, nn.Linear):
        override(module, weight=weight, __call__=lambda _, x: matrix.apply(x, bias))
    else:
        lookup, project = staticmethod(matrix.rows), staticmethod(matrix.apply)
        override(module, weight=weight, __call__=lookup, as_linear=project)


def _widen_experts(module: Module) -> None:
    """On the CPU, MLX multiplies unquantised experts in float32 only."""

    def apply(_: Module, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        weight = module.weight.astype(mx.float32).swapaxes(-1, -2)
        y = mx.gather_mm(x.astype(mx.float32), weight, rhs_indices=indices).astype(x.dtype)
        return y + module.bias[indices][..., None, :] if "bias" in module else y

    override(module, __call__=apply)
