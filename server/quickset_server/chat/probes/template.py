"""A model's chat template, and the made-up turns that it is probed with."""

from collections.abc import Sequence
from typing import Any

from ..conversation import Json, Tool, message

# No template says any of these by itself.
SYSTEM, QUESTION, TEXT, THOUGHT = "QsSystem", "QsQuestion", "QsText", "QsThought"
RESULT, ABOUT, NAMES = "QsResult", "QsAbout", ("qs_first", "qs_second")
USER = message("user", QUESTION)

_TYPES = {"qs_a": "string", "qs_b": "integer", "qs_c": "string"}
_PROPERTIES = {key: {"type": kind, "description": "A value"} for key, kind in _TYPES.items()}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_TYPES)}
TOOLS = [Tool(name, ABOUT, _SCHEMA) for name in NAMES]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        # mlx-lm's wrapper turns thinking on unasked, so it only renders templates of its own.
        self._tokenizer = tokenizer if tokenizer._chat_template else tokenizer._tokenizer
        self.source = str(tokenizer.chat_template or "")
        # Some templates of models that see show a message only if it is a list of parts.
        self._wants_parts = False
        if QUESTION not in self.probe([USER]):
            self._wants_parts = QUESTION in self.probe([_in_parts(USER)])

    def render(
        self, messages: Sequence[Json], tools: Sequence[Tool], opens_reply: bool, variables: Json
    ) -> str:
        """It raises whatever the template raises."""
        return str(
            self._tokenizer.apply_chat_template(
                [*map(_in_parts, messages)] if self._wants_parts else list(messages),
                tools=[tool.for_template() for tool in tools] or None,
                add_generation_prompt=opens_reply,
                tokenize=False,
                **variables,
            )
        )

    def probe(
        self,
        messages: Sequence[Json],
        tools: Sequence[Tool] = (),
        opens_reply: bool = True,
        **variables: Any,
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, tools, opens_reply, variables)
        except Exception:
            return ""


def _in_parts(turn: Json) -> Json:
    text = turn["content"]
    return turn | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else turn


def shows(prompt: str, *texts: str) -> bool:
    """Whether it has them all, in this order."""
    for text in texts:
        _, found, prompt = prompt.partition(text)
        if not found:
            return False
    return True


def between(prompt: str, start: str, end: str = "") -> str:
    """From the first `start` to the next `end`, or to the prompt's end."""
    rest = prompt.partition(start)[2]
    return rest.partition(end)[0] if end else rest
