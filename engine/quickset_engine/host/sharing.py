"""How models share one memory limit. Sizes are in bytes."""

from collections.abc import Collection, Sequence
from typing import Any

from .language import LanguageModel
from .served import Job, ServedModel

Model = ServedModel[Any]


def with_caches(models: Collection[Model]) -> list[LanguageModel]:
    return [model for model in models if isinstance(model, LanguageModel)]


def for_caches(limit: int, models: Collection[Model], next_up: Model) -> int:
    """Return what is left beside these models' weights, and the largest step of those with work."""
    working = max(m.working for m in models if m.is_busy or m is next_up)
    return limit - working - sum(m.weights for m in models)


def spare(limit: int, models: Collection[Model], next_up: Model) -> int:
    """Return what is left of that, once their batches have what they need for the next steps."""
    return for_caches(limit, models, next_up) - sum(m.wanted for m in with_caches(models))


def can_join(limit: int, busy: Collection[Model], model: Model, jobs: Sequence[Job[Any]]) -> bool:
    """Say whether a request can start now, so that it and all that run still reach their ends.

    Language models run together only if each has room for the longest reply that it may give. An
    encoder needs room for the present alone: it ends without more, so a reply can wait for it.
    """
    others = [other for other in busy if other is not model]
    if not others:
        return True
    if spare(limit, [*others, model], model) < 0:
        return False
    if isinstance(model, LanguageModel) and (rivals := with_caches(others)):
        return model.reserved(jobs) <= _beside(limit, model, rivals)
    return True


def allot(limit: int, loaded: Sequence[Model], model: Model) -> None:
    """Make room for a model's next step. Others keep cached prefixes only in what nobody needs.

    `loaded` has the most recently used first, and that one's prefixes are the last to go.
    """
    others = [other for other in with_caches(loaded) if other is not model]
    unneeded = spare(limit, loaded, model) - sum(own.kept for own in with_caches([model]))
    for other in others:
        other.allow(other.used + max(0, unneeded))
        unneeded -= other.kept
    if isinstance(model, LanguageModel):
        free = for_caches(limit, loaded, model) - sum(other.used + other.kept for other in others)
        model.allow(min(free, _beside(limit, model, [m for m in others if m.is_busy])))


def _beside(limit: int, model: LanguageModel, rivals: Sequence[LanguageModel]) -> int:
    """Return what a model may grow into, without taking what its busy rivals need to end."""
    return for_caches(limit, [*rivals, model], model) - sum(rival.reserved() for rival in rivals)
