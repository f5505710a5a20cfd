"""Finds where a prompt's system text and tools end."""

from collections.abc import Sequence
from dataclasses import replace

from quickset_engine.api import RequestError

from .conversation import message, system_texts
from .dialects import Dialect, dialect_for
from .templates import Prompter

# No ordinary message begins with even its first byte, so none is taken for part of the opening.
STRANGER = "\U0010fffd"


def opening_of(prompt: Sequence[int], dialect: Dialect, prompter: Prompter) -> int:
    """Count the tokens that a prompt shares with another chat of the same system text and tools.

    Templates put those in many places, even inside the user's turn, so only rendering can tell.
    """
    chat = dialect.chat
    system = chat.messages[: len(system_texts(chat.messages))]
    # Documents are part of what the user asks, although a template may put them first.
    options = {name: value for name, value in chat.template_options.items() if name != "documents"}
    messages = [*system, message("user", STRANGER)]
    other = replace(chat, messages=messages, template_options=options, continues=False)
    try:
        tokens = prompter.chat(dialect_for(dialect.model, other))
    except RequestError:  # the opening all but fills the context, or the template refuses it
        return 0
    pairs = enumerate(zip(prompt, tokens, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), 0)
