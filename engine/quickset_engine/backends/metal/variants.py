"""The variants of each Metal kernel, and synthetic arguments to try one on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import mlx.core as mx

import quickset_metal

from ...tree import Tree
from ..autotune import Args, Size, Variant
from ..checks import TREE
from ..ops import packed
from ..ops.attention import AttentionMetadata
from ..ops.layout import Graft, Layout
from ..ops.reference import Pending

# Attention is timed at these. A call counts as the next row count up and the next key count down.
# For one row, or fewer keys, MLX's own kernels leave nothing to gain.
ROWS = (4, 8, 16, 64)
KEYS = (1024, 8192)


# None for the variant if no kernel serves the shapes, and for the size if none serves this call.
Dispatch = tuple[Variant | None, Size | None]


def normal(dtype: mx.Dtype, *shape: int, seed: int = 0) -> mx.array:
    """Draw random numbers that are the same at every start."""
    return mx.random.normal(shape, key=mx.random.key(hash((seed, shape)) % 2**32)).astype(dtype)


def type_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def _row_or_tree(layout: Layout) -> Size:
    return Size(1 if layout.nodes == 1 else 8)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    dim: int
    dtype: mx.Dtype
    window: int | None = None
    sinks: mx.Dtype | None = None
    is_packed: bool = False

    @classmethod
    def match(
        cls, q: mx.array, keys: mx.array, values: mx.array, meta: AttentionMetadata
    ) -> Dispatch:
        fits = quickset_metal.attention_fits(q, keys, values, meta.layout)
        if not fits or meta.softcap or meta.reach is not None:
            return None, None
        variant, rows = cls.of(q, keys, meta), q.shape[2]
        seen = min(meta.past, meta.window or meta.past)
        if (rows == 1 and not variant.is_packed) or seen < KEYS[0]:
            return variant, None
        timed = min(n for n in ROWS if n >= rows), max(n for n in KEYS if n <= seen)
        return variant, Size(*timed, meta.layout.is_causal)

    @classmethod
    def of(cls, q: mx.array, keys: mx.array, meta: AttentionMetadata) -> Self:
        sinks = None if meta.sinks is None else meta.sinks.dtype
        shape = q.shape[1], keys.shape[1], q.shape[3]
        return cls(*shape, q.dtype, meta.window, sinks, packed.is_packed(keys))

    def sizes(self) -> list[Size]:
        keys = [n for n in KEYS if n <= (self.window or n)]
        return [Size(rows, n, chain) for n, chain, rows in product(keys, (False, True), ROWS)]

    def sample(self, size: Size) -> Args:
        tree = Tree.chain(range(size.rows)) if size.is_chain else Tree.branching(size.rows)
        return self._args(Layout(tree), size.keys, self.window)

    def corners(self) -> Iterator[Args]:
        yield self._args(Layout(TREE), 0, self.window)
        yield self._args(Layout(TREE), 70, self.window)
        yield self._args(Layout(TREE, 3), 9, 3, dropped=100)
        yield self._args(Layout(Tree.chain(range(5)), two_way=True), 9, 7)
        yield self._args(Graft(TREE, 1, mx.array(4), 4, two_way=True), 9, 7)

    def _args(self, layout: Layout, past: int, window: int | None, dropped: int = 0) -> Args:
        slots = past + layout.nodes + 5
        cache = [normal(self.dtype, 1, self.kv_heads, slots, self.dim, seed=n) for n in (1, 2)]
        cache = list(map(packed.pack_slots, cache)) if self.is_packed else cache
        queries = normal(self.dtype, 1, self.heads, layout.rows, self.dim)
        sinks = None if self.sinks is None else normal(self.sinks, self.heads)
        meta = AttentionMetadata(layout, past, self.dim**-0.5, window, sinks, dropped=dropped)
        return queries, *cache, meta

    def __str__(self) -> str:
        text = f"{self.heads}/{self.kv_heads} heads of {self.dim}, {type_name(self.dtype)}"
        text += f", window {self.window}" if self.window else ""
        text += ", 8-bit slots" if self.is_packed else ""
        return text if self.sinks is None else f"{text}, sinks"


@dataclass(frozen=True)
class Convolution:
    channels: int
    kernel_size: int
    dtype: mx.Dtype
    weight: mx.Dtype
    bias: mx.Dtype | None = None

    @classmethod
    def match(
        cls, x: mx.array, history: mx.array, weight: mx.array, bias: mx.array | None, layout: Layout
    ) -> Dispatch:
        if not quickset_metal.convolve_fits(weight) or history.dtype != x.dtype:
            return None, None
        channels, kernel_size = weight.shape
        bias_type = None if bias is None else bias.dtype
        return cls(channels, kernel_size, x.dtype, weight.dtype, bias_type), _row_or_tree(layout)

    def sizes(self) -> list[Size]:
        return [Size(1), Size(8)]

    def sample(self, size: Size) -> Args:
        return self._args(Tree.branching(size.rows))

    def corners(self) -> Iterator[Args]:
        yield self._args(Tree.chain(range(self.kernel_size + 1)))

    def _args(self, tree: Tree) -> Args:
        x, history = (
            normal(self.dtype, n, self.channels) for n in (len(tree), self.kernel_size - 1)
        )
        bias = None if self.bias is None else normal(self.bias, self.channels)
        return x, history, normal(self.weight, self.channels, self.kernel_size), bias, Layout(tree)

    def __str__(self) -> str:
        text = f"{self.channels} channels, kernel size {self.kernel_size}, {type_name(self.dtype)}"
        return text if self.bias is None else f"{text}, bias"


@dataclass(frozen=True)
class Fold:
    state: tuple[int, ...]  # heads, value_dim, key_dim
    key_heads: int
    dtype: mx.Dtype

    @classmethod
    def match(cls, state: mx.array, pending: Pending) -> Dispatch:
        k = pending[2]
        fits = quickset_metal.fold_fits(state)
        return cls(state.shape, k.shape[1], k.dtype) if fits else None, Size(3)

    def sizes(self) -> list[Size]:
        return [Size(3)]

    def sample(self, size: Size) -> Args:
        return self.args(TREE.path(3))

    def corners(self) -> Iterator[Args]:
        yield self.args([0, *range(2, 11)])  # a long path has a build of its own

    def args(self, path: list[int]) -> Args:
        k, u, g = self.records(path[-1] + 2)
        return normal(mx.float32, *self.state), (g, u, k, mx.array(path, mx.int32))

    def records(self, nodes: int, seed: int = 0) -> tuple[mx.array, mx.array, mx.array]:
        """Make keys of about unit length, values, and gates between 0 and 1."""
        heads, value_dim, key_dim = self.state
        k = normal(self.dtype, nodes, self.key_heads, key_dim, seed=seed) * key_dim**-0.5
        g = mx.sigmoid(normal(mx.float32, nodes, heads, seed=seed) + 2)
        return k, normal(mx.float32, nodes, heads, value_dim, seed=seed), g

    def __str__(self) -> str:
        heads, value_dim, key_dim = self.state
        return f"{heads}/{self.key_heads} heads of {value_dim}x{key_dim}, {type_name(self.dtype)}"


@dataclass(frozen=True)
class Recurrence:
    fold: Fold
    has_beta: bool

    @classmethod
    def match(
        cls,
        state: mx.array,
        pending: Pending | None,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        g: mx.array,
        beta: mx.array | None,
        layout: Layout,
    ) -> Dispatch:
        if not quickset_metal.recur_fits(state, layout) or q.dtype != k.dtype:
            return None, None
        return cls(Fold(state.shape, k.shape[1], k.dtype), beta is not None), _row_or_tree(layout)

    def sizes(self) -> list[Size]:
        return [Size(1), Size(8)]

    def sample(self, size: Size) -> Args:
        state, pending = self.fold.args(TREE.path(3) if size.rows > 1 else [0])
        return self._args(state, pending, Tree.branching(size.rows))

    def corners(self) -> Iterator[Args]:
        for state, pending in self.fold.corners():
            yield self._args(state, pending, TREE)
            yield self._args(state, None, Tree.branching(15))

    def _args(self, state: mx.array, pending: Pending | None, tree: Tree) -> Args:
        (q, _, beta), (k, v, g) = (self.fold.records(len(tree), seed) for seed in (1, 2))
        if self.has_beta:
            return state, pending, q, k, v.astype(q.dtype), g, beta, Layout(tree)
        return state, pending, q, k, v, g, None, Layout(tree)

    def __str__(self) -> str:
        return f"{'Gated DeltaNet' if self.has_beta else 'Mamba-2'}, {self.fold}"
