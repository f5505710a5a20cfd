"""Runs mlx-lm's own model code with Quickset's ops in it.

Nothing in mlx or mlx-lm is patched. Each module of a loaded model gets a private subclass whose
`__call__` is the very same code, looking up a few names (`mx.fast.rope`, `swiglu`, ...) in ours.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_reduce
from mlx_lm.models import activations, base, switch_layers
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ..backends import Backend
from ..backends.ops.reference import Matrix

Module = Any  # mlx-lm's classes have no types

# What a family's code raises when it meets arguments or ops that it cannot use. A fault of the
# machine, such as a lack of memory, is none of these, and a slower form would only hide it.
MISFITS = NotImplementedError, AssertionError, AttributeError, LookupError, TypeError, ValueError

LINEAR = nn.Linear, nn.QuantizedLinear
EMBEDDINGS = nn.Embedding, nn.QuantizedEmbedding
EXPERTS = SwitchLinear, QuantizedSwitchLinear
PER_HEAD = MultiLinear, QuantizedMultiLinear


@dataclass(frozen=True)
class Positions:
    """A position for each row, in the place of a cache's offset. Only RoPE can open it."""

    array: mx.array
    # An image's rows and columns, each with the number of frequencies that go by it instead.
    axes: Sequence[tuple[mx.array, int]] = ()

    def rotate(self, rope: Callable[[mx.array], mx.array], dims: int) -> mx.array:
        """The frequencies take turns among the three axes. Text has one position on all."""
        turned = rope(self.array)
        for axis, (positions, count) in enumerate(self.axes, 1):
            pairs, own = dims // 2, range(axis, 3 * count, 3)
            is_own = [i < dims and i % pairs in own for i in range(turned.shape[-1])]
            turned = mx.where(mx.array(is_own), rope(positions), turned)
        return turned


def stock_class(module: Module) -> type:
    return next(kind for kind in type(module).__mro__ if kind.__module__ != __name__)


def override(module: Module, **members: object) -> None:
    """Replace methods of this one module."""
    stock = type(module)
    module.__class__ = type(stock.__name__, (stock,), members)


def wrap(module: Module, method: str, around: Callable[..., Any]) -> None:
    """Route a method of this one module through `around(method, *args)`."""
    inner = getattr(module, method)
    override(module, **{method: lambda _, *args, **kwargs: around(inner, *args, **kwargs)})


def rebind(module: Module, **names: object) -> None:
    """Let global names in this one module's `__call__` mean something else. Do it before `wrap`."""
    call: Any = type(module).__call__
    override(module, __call__=_with_globals(call, call.__globals__ | names))


def namespace(stock: object, **members: object) -> SimpleNamespace:
    """A stand-in for a Python module, such as `mx`, with some members replaced."""
    return SimpleNamespace(**vars(stock) | members)


def install_ops(
    model: Module, backend: Backend, attend: Callable[..., mx.array], reads_weights: bool = True
) -> set[str]:
    """Put the back end's ops into a lazily loaded model and read its weights, one module at a time.

    `attend` takes the place of mlx-lm's `scaled_dot_product_attention`. Returns the names of the
    ops that found a place.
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
            settings = dims, traditional, base, scale, freqs
            return offset.rotate(lambda positions: backend.rope(x, positions, *settings), dims)
        return mx.fast.rope(
            x, dims, traditional=traditional, base=base, scale=scale, offset=offset, freqs=freqs
        )

    fast = namespace(mx.fast, rope=rope, rms_norm=backend.rms_norm)
    swaps = {
        "mx": (mx, namespace(mx, fast=fast)),
        "swiglu": (activations.swiglu, backend.swiglu),
        "scaled_dot_product_attention": (base.scaled_dot_product_attention, attend),
    }
    if backend.traits.packs_weights:  # the kernel sorts the rows by expert itself
        swaps["_gather_sort"] = switch_layers._gather_sort, lambda x, experts: (x, experts, None)
        swaps["_scatter_unsort"] = switch_layers._scatter_unsort, lambda x, *_: x
    for module in model.modules():
        # An activation is often a default argument in mlx-lm, and so one object for all models.
        for name, child in module.items():
            if isinstance(child, nn.Module) and not child:
                module[name] = copy.copy(child)
    swapped = set()
    for module in model.modules():
        if reads_weights and hasattr(module, "read_weight"):  # MLX cannot read GGUF lazily
            swapped.add("matrix")
            module.read_weight(backend)
        elif wants_matrix(module, backend):
            swapped.add("matrix")
            use_matrix(module, backend)
        elif isinstance(call := type(module).__call__, FunctionType):
            scope = call.__globals__
            names = {
                name: ours for name, (stock, ours) in swaps.items() if scope.get(name) is stock
            }
            if used := names.keys() & call.__code__.co_names:
                swapped |= used - {"mx", "_gather_sort", "_scatter_unsort"}
                if "mx" in used and "fast" in call.__code__.co_names:
                    swapped |= {"rope", "rms_norm"}.intersection(call.__code__.co_names)
                rebind(module, **names)
        if reads_weights:
            mx.eval([value for value in module.values() if isinstance(value, mx.array)])
    return swapped


def weight_bytes(module: Module) -> int:
    return int(tree_reduce(lambda total, array: total + array.nbytes, module.parameters(), 0))


def bytes_saved(model: Module) -> int:
    """By a back end that holds weights in fewer bytes than their files do."""
    return sum(getattr(module, "bytes_saved", 0) for module in model.modules())


def unpacked_layers(model: Module) -> dict[str, str]:
    """The kinds of layer whose matrices `install_ops` has left to MLX, and where they are."""
    paths: defaultdict[str, set[str]] = defaultdict(set)
    for path, module in model.named_modules():
        weight = module.get("weight")
        is_matrix = isinstance(weight, mx.array) and weight.ndim > 1 and weight.shape[-1] > 4
        if is_matrix and not isinstance(module, (*PER_HEAD, nn.Conv1d)):
            paths[stock_class(module).__name__].add(re.sub(r"\b\d+\b", "*", path))
    return {kind: ", ".join(sorted(found)) for kind, found in paths.items()}


def _with_globals(function: FunctionType, scope: dict[str, Any]) -> FunctionType:
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def use_matrix(module: Module, backend: Backend) -> None:
    """Hand a layer's weights to the back end."""
    bits, outputs = module.bits if "scales" in module else 0, module.weight.shape[0]
    # Stock code also multiplies by the transpose of a weight for each head, so those stay.
    take = module.get if isinstance(module, PER_HEAD) else module.pop
    weight, mode = take("weight"), module.mode if bits else "affine"
    scales = tuple(take(name) for name in ("scales", "biases") if module.get(name) is not None)
    matrix = backend.matrix(weight, scales, bits, mode)
    if not bits and "weight" not in module:
        module.bytes_saved = max(0, weight.nbytes - matrix.nbytes)
    route(module, matrix, outputs)
    if not bits and isinstance(module, LINEAR + EMBEDDINGS):  # some families read it directly
        override(module, weight=property(lambda _: matrix.rows(mx.arange(outputs))))


def route(module: Module, matrix: Matrix, outputs: int) -> None:
    """Have a layer compute with a back end's matrix."""
    bias = module.get("bias")

    def through_experts(_: Module, x: mx.array, indices: mx.array, **_hints: bool) -> mx.array:
        indices = mx.broadcast_to(indices, mx.broadcast_shapes(x.shape[:-2], indices.shape))
        return matrix.gather(x, indices, bias)

    def by_head(stock: Callable[..., mx.array], x: mx.array, transpose: bool = True) -> mx.array:
        if not transpose:
            return stock(x, transpose)
        return through_experts(module, x[..., None, :], mx.arange(outputs)[:, None]).squeeze(-2)

    if isinstance(module, PER_HEAD):
        wrap(module, "__call__", by_head)
    elif isinstance(module, EXPERTS):
        override(module, __call__=through_experts)
    elif isinstance(module, LINEAR):
        override(module, __call__=lambda _, x: matrix.apply(x, bias))
    else:
        override(module, __call__=staticmethod(matrix.rows), as_linear=staticmethod(matrix.apply))


def wants_matrix(module: Module, backend: Backend) -> bool:
    if not (type(module) is stock_class(module) or hasattr(module, "read_weight")):
        return False  # a correction has taken it over
    if not backend.traits.packs_weights:
        is_half_experts = stock_class(module) is SwitchLinear and module.weight.dtype != mx.float32
        return is_half_experts and not backend.traits.half_experts
    if (kind := stock_class(module)) not in (*LINEAR, *EMBEDDINGS, *EXPERTS, *PER_HEAD):
        return False
    # Gemma 3n rewrites its narrowest weights in every pass.
    return kind is not nn.Linear or module.weight.shape[-1] > 4
