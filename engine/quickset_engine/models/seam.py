"""Runs mlx-lm's own model code with Quickset's ops in it.

Nothing in mlx or mlx-lm is patched. Each module of a loaded model gets a private subclass whose
`__call__` is the very same code, looking up a few names (`mx.fast.rope`, `swiglu`, ...) in ours.
"""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations, base

from ..ops import Ops, reference

Module = Any  # mlx-lm's classes have no types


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
        offset: int | mx.array,
        freqs: mx.array | None = None,
    ) -> mx.array:
        if isinstance(offset, mx.array) and offset.ndim == 1:  # a position for each row
            return ops.rope(x, offset, dims, traditional, base, scale, freqs)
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
