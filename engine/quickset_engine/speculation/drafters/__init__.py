"""The sources of guesses. `loading/` chooses among them."""

from .interface import Ask, Drafter
from .trained.context import MAX_QUEUED
from .watch import Watch
