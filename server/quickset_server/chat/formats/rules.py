"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from quickset_engine.api import RequestError

from .format import ID, INDEX, OPTIONAL_ID, atoms, dumps
from .schemas import check_size

# A space, or a new line and its indentation. Unbounded, a model can write nothing else for ever.
JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
TEXT, SPACE, GAP = "TEXT?", "SPACE?", "GAP?"
TERMINALS = ["TEXT: /(?s:.+)/", r"SPACE: /[ \n]{1,4}/", r"GAP: / |\n\n?[ \t]{0,40}/"]
ANYTHING = "/(?s:.*)/"
SLOTS = {" ": GAP, ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}
MAX_TRACKED = 64  # the bits of a rule's parameter

Member = tuple[str, bool]  # the rule for a property and its value, and whether it is required


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Rules:
    """Each method returns an expression. `markers` are the tags that are tokens of their own."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._tags = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        self._names: dict[object, str] = {}
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, *TERMINALS])

    def named(self, expression: str, attributes: str = "") -> str:
        return self.recursive((expression, attributes), lambda: expression, attributes)

    def recursive(self, key: object, expression: Callable[[], str], attributes: str = "") -> str:
        """A rule that is written once for each key, and may refer to itself."""
        if key not in self._names:
            self._names[key] = name = f"rule{len(self._names)}"
            self._rules.append(f"{name}{attributes}: {expression()}")
        return self._names[key]

    def lexeme(self, expression: str, attributes: str = "") -> str:
        """Regular expressions, which may be joined with `&` and negated with `~`."""
        if expression not in self._names:
            self._names[expression] = name = f"LEXEME{len(self._names)}"
            self._rules.append(f"{name}: {expression}")
        return self.named(self._names[expression], attributes)

    def lark(self, grammar: str) -> str:
        """A whole grammar, whose names stay its own."""
        return self.named(f"%lark {{\n{grammar}\n}}")

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._markers[part]}]>" if part in self._markers else dumps(part)
            for part in self._split(text)
            if part
        )

    def piece(self, text: str) -> str:
        """A piece of a format, with its slots and its leeway for white space."""
        parts = (
            " ".join(SLOTS.get(atom) or self.literal(atom) for atom in atoms(part))
            for part in OPTIONAL_ID.split(text)
        )
        return " ".join(f"({part})?" if i % 2 else part for i, part in enumerate(parts))

    def through(self, marker: str) -> str:
        """Any text and then the marker, as its token or spelled out: both read the same."""
        spelled = self.lexeme(f"{ANYTHING} {dumps(marker)}", "[lazy]")
        if len(self._split(marker)) == 1:
            return spelled
        return either([spelled, self.up_to(ANYTHING, marker)])

    def up_to(self, body: str, marker: str, padding: str = "") -> str:
        """Text that matches `body` and does not hold the marker, and then the marker."""
        text, *tokens = self._split(marker)
        body = f"(({body}) & ~({ANYTHING} {dumps(marker)} {ANYTHING})) {dumps(padding + text)}"
        if not tokens:
            return self.lexeme(body, "[lazy]")
        return f"{self.lexeme(body)} {self.literal(''.join(tokens))}"

    def in_order(self, listed: Sequence[Member], others: str, separator: str) -> str:
        """The listed members in their order, and then any number of others.

        One rule counts the members that are past. A chain of rules would fill llguidance's stack.
        """
        members = [(self.named(member), is_required) for member, is_required in listed]
        separator, others = self.named(separator), others and self.named(others)
        rest, count = f"rest{len(self._rules)}", len(members)
        needed = max((i + 1 for i, (_, is_required) in enumerate(listed) if is_required), default=0)
        firsts, nexts, all_optional = [], [f'"" %if ge(_, {needed})'], True
        for index, (member, is_required) in enumerate(members):
            firsts += [f"{member} {rest}::{index + 1:#x}"] if all_optional else []
            step = f"({separator} {member}){'' if is_required else '?'}"
            nexts.append(f"{step} {rest}::incr(_) %if eq(_, {index})")
            all_optional &= not is_required
        if others:
            firsts += [f"{others} {rest}::{count:#x}"] if all_optional else []
            nexts.append(f"{separator} {others} {rest}::_ %if eq(_, {count})")
        if firsts:
            self._rules.append(f"{rest}::_: {' | '.join(nexts)}")
        return self.named(" | ".join(['""', *firsts] if all_optional else firsts))

    def any_order(self, listed: Sequence[Member], others: str, separator: str) -> str:
        """Each member once, since a model that must keep an order loses those that it skipped."""
        required = [member for member, is_required in listed if is_required]
        optional = [member for member, is_required in listed if not is_required]
        if len(required) > MAX_TRACKED:
            raise RequestError(f"it has more than {MAX_TRACKED} required properties")
        members = [self.named(member) for member in [*required, *optional, others] if member]
        tracked = min(len(required) + len(optional), MAX_TRACKED)
        separator = separator and self.named(separator)
        rest = f"rest{len(self._rules)}"
        firsts = [] if required else ['""']
        nexts = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, member in enumerate(members):
            firsts.append(f"{member} {rest}::{1 << bit if bit < tracked else 0:#x}")
            mark = f"set_bit({bit}) %if bit_clear({bit})" if bit < tracked else "_"
            nexts.append(f"{separator} {member} {rest}::{mark}")
        if members:
            self._rules.append(f"{rest}::_: {' | '.join(nexts)}")
        return self.named(" | ".join(firsts))

    def json(self, schema: Mapping[str, Any]) -> str:
        check_size(schema)
        # The options replace any in the schema, which could make llguidance skip its keywords.
        return self.named(f"%json {json.dumps({**schema, 'x-guidance': JSON_OPTIONS})}")

    def _split(self, text: str) -> list[str]:
        return re.split(f"({self._tags})", text) if self._tags else [text]
