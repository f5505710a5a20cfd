"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from quickset_engine import RequestError

# A space, or a new line and its indentation. Unbounded, a model can write nothing else for ever.
JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
TEXT, SPACE = "TEXT?", "SPACE?"
TERMINALS = ["TEXT: /(?s:.+)/", r"SPACE: /[ \n]{1,4}/"]

# llguidance recurses along references and lists of properties, and a full stack ends the process.
MAX_VALUES = 5000
MAX_REFERENCE_DEPTH = 1000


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
        check_size(schema)
        # The options replace any in the schema, which could make llguidance skip its keywords.
        return self.named(f"%json {json.dumps({**schema, 'x-guidance': JSON_OPTIONS})}")


def check_size(schema: Mapping[str, Any]) -> None:
    """A chain of references passes each target once, so it is no deeper than all of them summed."""
    depths: dict[tuple[int, str], int] = {}
    values: list[tuple[Any, int, int]] = [
        (schema, 1, 0)
    ]  # with its depth, and what `#` means there
    for value, depth, base in values:
        if isinstance(value, Mapping):
            if any(isinstance(value.get(key), str) for key in ("$id", "id")):
                base = id(value)
            if isinstance(target := value.get("$ref"), str):
                depths[base, target] = depth  # the walk is breadth first, so the deepest is last
            value = list(value.values())
        if isinstance(value, list):
            if len(values) + len(value) > MAX_VALUES:
                raise RequestError(f"it has more than {MAX_VALUES} values")
            values += [(inner, depth + 1, base) for inner in value]
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise RequestError(f"it refers to too many definitions ({len(depths)})")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
