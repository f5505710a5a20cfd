"""The ops for an Apple GPU."""

from .table import Ops


def metal_ops() -> Ops:
    return Ops()
