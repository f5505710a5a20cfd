"""Finds where a prompt's system text and tools end."""

from collections.abc import Sequence

from .dialects import Dialect
from .templates import Prompter


def opening_of(prompt: Sequence[int], dialect: Dialect, prompter: Prompter) -> int:
    return 0
