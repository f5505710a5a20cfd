"""Joins the matrices that take the same input, so that a GPU runs them in one launch."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import mlx.core as mx

from . import seam

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


class Joined:
    """The first member that is called computes all. Their own weights become views of the whole."""

    def __init__(self, members: Sequence[seam.Module]) -> None:
        self.whole = whole = copy.copy(members[0])
        self._ends = list(accumulate(len(member.weight) for member in members))
        self._input: mx.array | None = None
        self._outputs: dict[int, mx.array] = {}
        for name in whole.parameters():
            whole[name] = mx.concatenate([member[name] for member in members])
            for member, part in zip(members, mx.split(whole[name], self._ends[:-1]), strict=True):
                member[name] = part
        mx.eval([member.parameters() for member in members])
        for index, member in enumerate(members):
            seam.override(member, __call__=staticmethod(partial(self._call, index)), is_joined=True)

    def _call(self, index: int, x: mx.array) -> mx.array:
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(mx.split(self.whole(x), self._ends[:-1], axis=-1)))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output


def join_projections(
    model: seam.Module, siblings: Sequence[Sequence[str]] = SIBLINGS
) -> list[seam.Module]:
    """Return the joined matrices. The model still runs its own code."""
    wholes = []
    for module in model.modules():
        for names in siblings:
            members = [module.get(name) for name in names]
            if all(map(_is_plain, members)) and len({*map(_form, members)}) == 1:
                wholes.append(Joined(members).whole)
    return wholes


def _is_plain(module: seam.Module) -> bool:
    """Say whether it is a linear layer that does nothing but MLX's own product."""
    if not isinstance(module, seam.LINEAR):
        return False
    ours, stock = (kind.__call__ for kind in (type(module), seam.stock_class(module)))
    return getattr(ours, "__code__", None) is stock.__code__


def _form(linear: seam.Module) -> tuple[object, ...]:
    arrays = ((name, a.shape[1:], a.dtype) for name, a in sorted(linear.parameters().items()))
    return getattr(linear, "bits", None), getattr(linear, "mode", None), *arrays
