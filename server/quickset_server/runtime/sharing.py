"""How models share one memory limit. Sizes are in bytes."""

from collections.abc import Collection, Sequence
from typing import Any

from .resident import Resident, Work

Model = Resident[Any]


def for_caches(limit: int, models: Collection[Model], next_up: Model | None = None) -> int:
    """What the weights of these leave, and the largest step of those that have work."""
    working = max((m.working for m in models if m.is_busy or m is next_up), default=0)
    return limit - working - sum(m.weights for m in models)


def spare(limit: int, models: Collection[Model], next_up: Model | None = None) -> int:
    """What their running requests leave of that."""
    return for_caches(limit, models, next_up) - sum(m.wanted for m in models)


def can_join(limit: int, busy: Collection[Model], model: Model, request: Sequence[Work]) -> bool:
    """Whether a request can start now, and all that run still reach their ends.

    Language models run together only if each has room for the longest reply that it may give. An
    encoder needs room for the present alone: it ends without more, so a reply can wait for it.
    """
    others = [other for other in busy if other is not model]
    if not others:
        return True
    if rivals := [other for other in others if other.grows and model.grows]:
        reserved = model.reserved(request) + sum(rival.reserved() for rival in rivals)
        if reserved > for_caches(limit, [*rivals, model], model):
            return False
    return spare(limit, [*others, model], model) >= 0


def allot(limit: int, loaded: Sequence[Model], model: Model) -> None:
    """Give a model its room for caches. Others keep parked ones only in what it does not need.

    `loaded` has the most recently used last, and that one's caches are the last to go.
    """
    reserved = {other: other.reserved() for other in reversed(loaded) if other is not model}
    room = for_caches(limit, loaded, model) - sum(reserved.values())
    needed = model.wanted + model.parked
    for other, its_own in reserved.items():
        room -= max(0, other.allow(its_own + max(0, room - needed)) - its_own)
    model.allow(room)
