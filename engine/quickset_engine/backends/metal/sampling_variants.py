"""The variants of the sampling kernels. Only the type is compiled in, so one serves every model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import mlx.core as mx

import quickset_metal

from ..autotune import Args, Size
from .variants import Dispatch, normal, type_name

VOCAB = 131072  # at which they are timed
FILTERS = {"": (0, 1.0, 0.0), "top-k": (20, 0.95, 0.0), "top-p": (0, 0.95, 0.0)}


def _size(scores: mx.array, case: str) -> Size:
    return Size(1 if len(scores) == 1 else 8, case=case)


def _logits(dtype: mx.Dtype, rows: int, vocab: int) -> mx.array:
    """Make logits in which a few tokens stand out, as in a model's."""
    return (normal(mx.float32, rows, vocab) ** 3 / 3).astype(dtype)


def _ragged(dtype: mx.Dtype) -> mx.array:
    """Make logits with many ties, and with tokens that a grammar has masked."""
    ties = normal(mx.float32, 3, 203).round()
    return mx.where(ties < 0, -mx.inf, ties - 1).astype(dtype)


def _keys(rows: int) -> mx.array:
    return normal(mx.float32, rows, 2).view(mx.uint32)


@dataclass(frozen=True)
class Top:
    dtype: mx.Dtype

    @classmethod
    def match(cls, scores: mx.array, count: int) -> Dispatch:
        if not quickset_metal.top_fits(scores, count):
            return None, None
        return cls(scores.dtype), _size(scores, "top-k" * (count > 1))

    def sizes(self) -> list[Size]:
        return [Size(rows, case=case) for case, rows in product(("", "top-k"), (1, 8))]

    def sample(self, size: Size) -> Args:
        return _logits(self.dtype, size.rows, VOCAB), 16 if size.case else 1

    def corners(self) -> Iterator[Args]:
        yield _ragged(self.dtype), 70

    def __str__(self) -> str:
        return type_name(self.dtype)


@dataclass(frozen=True)
class Perturb:
    dtype: mx.Dtype

    @classmethod
    def match(
        cls, logits: mx.array, keys: mx.array, heat: float, top_k: int, top_p: float, min_p: float
    ) -> Dispatch:
        if not quickset_metal.top_fits(logits, top_k):
            return None, None
        return cls(logits.dtype), _size(logits, "top-k" if top_k else "top-p" * (top_p < 1))

    def sizes(self) -> list[Size]:
        return [Size(rows, case=case) for case, rows in product(FILTERS, (1, 8))]

    def sample(self, size: Size) -> Args:
        return _logits(self.dtype, size.rows, VOCAB), _keys(size.rows), 0.8, *FILTERS[size.case]

    def corners(self) -> Iterator[Args]:
        for filters in (9, 1.0, 0.0), (40, 0.6, 0.0), (0, 0.9, 0.0), (0, 1.0, 0.2):
            yield _ragged(self.dtype), _keys(3), 1.3, *filters

    def __str__(self) -> str:
        return type_name(self.dtype)
