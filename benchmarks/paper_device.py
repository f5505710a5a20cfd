"""A GPU on paper: it takes the graphs that a Mac would run, and computes nothing.

MLX is lazy, so a model of any size can be described. While a function is being exported, calls to
Metal kernels are traced on Linux too. Whatever the host would read back gets made-up values.
"""

import copy
import io
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from quickset_engine.speculation.drafters.trained.lattice import Lattice

VIEWS = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "Transpose", "Broadcast"}
VIEWS |= {"Slice", "Split"}
RESULT = 1024  # elements. The host reads back nothing larger.


def launch(name: str, inputs: list[mx.array], *like: mx.array) -> list[mx.array]:
    """One node, for what is one kernel on a GPU and several ops on a CPU."""
    key = name, len(inputs), len(like)
    if key not in _kernels:
        names = [f"a{n}" for n in range(len(inputs) + len(like))]
        _kernels[key] = mx.fast.metal_kernel(name, names[: len(inputs)], names[len(inputs) :], "")
    return _kernels[key](
        inputs=inputs,
        output_shapes=[array.shape for array in like],
        output_dtypes=[array.dtype for array in like],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )


_kernels: dict[tuple[str, int, int], Any] = {}


def fused(name: str) -> Callable[..., mx.array]:
    def op(x: mx.array, *args: Any, **named: Any) -> mx.array:
        others = [arg for arg in (*args, *named.values()) if isinstance(arg, mx.array)]
        return launch(name, [x, *others], x)[0]

    return op


def _gated_delta(*args: Any) -> list[mx.array]:
    _, _, v, _, _, state = arrays = list(args[:6])
    return launch("gated_delta", arrays, v, state)


class PaperDevice:
    def __init__(self) -> None:
        self.queued: list[mx.array] = []  # all that has been handed over
        self.idle_ms = 0.0  # of the host, from a wait that empties the queue to the next work
        self.waits = 0  # that emptied the queue
        self._idle_since: float | None = None
        self._newest: set[int] = set()
        self._started: dict[int, mx.array] = {}
        self._token = 10_000
        self._rng = np.random.default_rng(0)

    def run(self, work: Callable[[], Any]) -> Any:
        results = []
        with self._installed():
            mx.export_function(lambda _: None, lambda x: results.append(work()) or x, mx.array(0))
        return results[0]

    def async_eval(self, *trees: Any) -> None:
        if self._idle_since:
            self.idle_ms += (time.perf_counter() - self._idle_since) * 1e3
        self._idle_since = None
        if fresh := [array for array in _arrays(trees) if id(array) not in self._started]:
            self.queued += map(copy.copy, fresh)
            self._newest = set(map(id, fresh))
            self._started |= {id(array): array for array in fresh if array.size <= RESULT}

    def eval(self, *trees: Any) -> None:
        self.async_eval(*trees)
        for array in (arrays := _arrays(trees)):
            if self._started.pop(id(array), None) is not None and array.size:
                array[...] = self._made_up(array)
        if self._newest & set(map(id, arrays)):
            self.waits += 1
            self._idle_since = time.perf_counter()

    def _made_up(self, array: mx.array) -> mx.array:
        """Guesses whose probabilities fall by rank, and choices that often agree with the best."""
        ranks = np.broadcast_to(np.arange(array.shape[-1]) if array.ndim else 0, array.shape)
        if array.dtype == mx.int32:
            if ranks.max() > 0:
                return mx.array(self._token + ranks, mx.int32)
            choices = self._token + self._rng.geometric(0.7, array.shape) - 1
            self._token += 16  # so that the text does not repeat
            return mx.array(choices, mx.int32)
        return mx.array((0.7 * 0.3**ranks).tolist(), array.dtype)

    @contextmanager
    def _installed(self) -> Iterator[None]:
        load = mx.load

        def unread(path: str) -> dict[str, mx.array]:
            return {name: launch("weight", [mx.array(0)], a)[0] for name, a in load(path).items()}

        swaps = {
            "mlx.core.eval": self.eval,
            "mlx.core.async_eval": self.async_eval,
            "mlx.core.load": unread,
            "mlx.core.contiguous": fused("copy"),  # MLX cannot export its own
            "mlx.core.fast.rms_norm": fused("rms_norm"),
            "mlx.core.fast.rope": fused("rope"),
            "mlx.core.fast.scaled_dot_product_attention": fused("attention"),
            "mlx_lm.models.qwen3_next.precise_swiglu": fused("gated_norm"),
            "mlx_lm.models.gated_delta.gated_delta_ops": _gated_delta,
        }
        with ExitStack() as stack:
            for name, swap in swaps.items():
                stack.enter_context(mock.patch(name, swap))
            yield


def _arrays(tree: Any) -> list[mx.array]:
    if isinstance(tree, Lattice):
        return [tree.tokens, tree.probs]  # DFlash's third table is all zeros, and can be computed
    if isinstance(tree, list | tuple | dict):
        branches = tree.values() if isinstance(tree, dict) else tree
        return [array for branch in branches for array in _arrays(branch)]
    return [tree] if isinstance(tree, mx.array) else []


def count_launches(outputs: list[mx.array]) -> Counter[str]:
    """The graph's nodes that are not views, by kind."""
    mx.export_to_dot(dot := io.StringIO(), *outputs)
    kinds = re.findall(r'label ="(\w+)", shape=rectangle', dot.getvalue())
    return Counter(kind for kind in kinds if kind not in VIEWS)


def count_bytes(outputs: list[mx.array]) -> Counter[str]:
    """Count what the graph reads and writes, by the kind of node.

    A node counts each input and output once. The graph must not be compiled.
    """
    moved: Counter[str] = Counter()
    stored: dict[str, int] = {}  # a broadcast is larger than what it shows

    def size(name: str, shape: tuple[int, ...], dtype: mx.Dtype) -> int:
        return stored.get(name, math.prod(shape) * dtype.size)

    def note(node: dict[str, Any]) -> None:
        if node["type"] != "primitive":
            return
        kind, names = node["name"], [name for name, *_ in node["outputs"]]
        reads, writes = ([size(*array) for array in node[side]] for side in ("inputs", "outputs"))
        if kind in VIEWS:
            stored.update({name: min(n, reads[0]) for name, n in zip(names, writes, strict=True)})
            return
        total = {"Gather": 2 * writes[0], "SliceUpdate": 2 * sum(reads[1:])}.get(kind)
        if kind == "CustomKernel":
            kind = re.sub(r"custom_kernel_|quickset_|_(b?float|int).*", "", node["arguments"][0])
        moved[kind] += total or sum(reads) + sum(writes)

    mx.export_function(note, lambda _: outputs, mx.array(0))
    return moved
