"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

# A space, or a new line and its indentation. Unbounded, a model can write nothing else for ever.
JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
TEXT, SPACE = "TEXT?", "SPACE?"
TERMINALS = ["TEXT: /(?s:.+)/", r"SPACE: /[ \n]{1,4}/"]


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Rules:
    """Each method returns an expression. `markers` are the tags that are tokens of their own."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, *TERMINALS])

    def named(self, expression: str, attributes: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{attributes}: {expression}")
        return f"rule{len(self._rules) - 1}"

    def literal(self, text: str) -> str:
        tags = "|".join(map(re.escape, self._markers))
        parts = filter(None, re.split(f"({tags})", text) if tags else [text])
        return " ".join(
            f"<[{self._markers[p]}]>" if p in self._markers else _quoted(p) for p in parts
        )

    def through(self, marker: str) -> str:
        """Any text and then the marker, as its token or spelled out: both read the same."""
        spelled = self.named(f"/(?s:.*)/ {_quoted(marker)}", "[lazy]")
        if marker not in self._markers:
            return spelled
        return either([spelled, f"{TEXT} {self.literal(marker)}"])

    def json(self, schema: Mapping[str, Any]) -> str:
        # The options replace any in the schema, which could make llguidance skip its keywords.
        return self.named(f"%json {json.dumps({**schema, 'x-guidance': JSON_OPTIONS})}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
