"""Chooses a model for a coding agent, whose own instructions need a long context."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from quickset_engine.api import LoadError, LoadPlan, Options, catalog, kind_of, library, machine

from ..chat.conversation import Json
from ..serving import StartError

SUGGESTED = "qwen3.5-4b"  # the smallest of the short names that calls tools well
LEAST_BESIDE = 3e9  # bytes beside its weights, for such a context


def among(cards: Iterable[Json], least: int) -> Json:
    """Take the first of a running server's models that has the context."""
    for card in cards:
        if (card["max_input_tokens"] or 0) >= least:
            return card
    raise _refusal(
        f"the server has no model with the {least} tokens of context that the agent needs"
    )


def to_start(least: int) -> str:
    """Take the largest model on this machine that fits with the context and knows tools."""
    for _, source, plan in sorted(_fitting(least), key=lambda found: -found[0]):
        with suppress(LoadError):
            if "tools" in str(plan.checkpoint.tokenizer.chat_template):
                return source
    raise _refusal(
        f"no model here knows tools and has the {least} tokens of context that the agent needs"
    )


def _fitting(least: int) -> Iterator[tuple[int, str, LoadPlan]]:
    sources = [found.name for entry in library.entries() for found in entry.models()]
    sources += [
        str(path) for root in library.stores() for path in library.models_under(root).values()
    ]
    for source in sources:
        with suppress(LoadError):
            if (found := catalog.find(source)).context >= least and kind_of(found) == "language":
                plan = LoadPlan.alone(found, Options())
                if plan.memory.capacity >= least:
                    yield plan.memory.weights, source, plan


def _refusal(problem: str) -> StartError:
    fits = (
        catalog.SIZES[catalog.repository(SUGGESTED)].nbytes + LEAST_BESIDE < machine.safe_memory()
    )
    cure = f"Run `quickset pull {SUGGESTED}`" if fits else "This machine has too little memory"
    return StartError(f"{problem}. {cure}, or name a model with --model")
