"""How a model writes tool calls, as the pieces of text that stand around names and values.

    opener head NAME neck ARGUMENTS (joint NAME neck ARGUMENTS)* closing

A piece may have slots for a call's id and its index.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..conversation import Json

ID, INDEX = "\0", "\1"
TAG = r"<[^<>\s]+>|\[/?[A-Z_]{4,}\]"
OPTIONAL_ID = re.compile(rf'(, "\w+": "{ID}"|\[[A-Z_]+\]{ID})')  # which models often leave out
CDATA = "<![CDATA[", "]]>"


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """start (key KEY before VALUE after), between separators, end

    | notation | A string               | Other values                   |
    | json     | JSON                   | JSON                           |
    | python   | between ' or "         | Python's or JSON's literals    |
    | quoted   | as it is, in `quote`s  | like JSON, but with bare keys  |
    | bare     | as it is               | JSON                           |
    """

    notation: Literal["json", "python", "quoted", "bare"]
    start: str = ""
    key: str = ""
    before: str
    after: str = ""
    separator: str = ""
    end: str = ""
    quote: str = ""
    before_string: str = ""  # bare: differs from `before` if the format names the type
    has_cdata: bool = False  # bare: a string may be wrapped as in XML

    @property
    def names_types(self) -> bool:
        return self.before_string != self.before

    @property
    def padding(self) -> str:
        """The white space between a bare string and its tags."""
        return self.before_string[len(self.before_string.rstrip()) :]

    def write(self, arguments: Json) -> str:
        if self.notation == "json":
            return dumps(arguments)
        return self.separator.join(
            f"{self.key}{key}{self._value(value)}{self.after}" for key, value in arguments.items()
        )

    def _value(self, value: Any) -> str:
        if not isinstance(value, str) or self.notation == "python":
            python = self.notation == "python" and (value is None or isinstance(value, bool))
            return self.before + (repr(value) if python else dumps(value))
        if self.notation == "bare":
            return self.before_string + value
        return f"{self.before}{self.quote}{value}{self.quote}"


JSON = Pairs(notation="json", start="{", key='"', before='": ', separator=", ", end="}")


@dataclass(frozen=True, kw_only=True)
class Format:
    opener: str
    head: str
    neck: str
    pairs: Pairs = JSON
    joint: str = ""  # empty if a reply has one call at most
    closing: str = ""
    space: str = "\n"  # between text and the opener
    needs_opener: bool = True
    stop: str = ""  # a token that hands over to the tools

    @property
    def openers(self) -> list[str]:
        """Granite 3.1 is told to write the token `<|tool_call|>`, and spells `<tool_call>`."""
        spelled = re.sub(r"^<\|(\w+)\|>$", r"<\1>", self.opener)
        return [*dict.fromkeys([self.opener, spelled])]

    @property
    def inner_tag(self) -> str:
        """The start of a tag that holds the name, which a model may write without the opener."""
        return self.head.strip() if re.fullmatch(r'\s*<[\w ]+="?', self.head) else ""

    @property
    def text(self) -> str:
        """All that it consists of, to look for tokens in."""
        pieces = [*vars(self).values(), *vars(self.pairs).values()]
        return " ".join(piece for piece in pieces if isinstance(piece, str))

    def write(self, calls: Sequence[Json]) -> str:
        pieces = []
        for index, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            lead = self.opener * self.needs_opener + self.head
            lead = (self.joint or f"{self.closing}\n{lead}") if index else lead
            lead, neck = (_fill(piece, call["id"], index) for piece in (lead, self.neck))
            pieces += [lead, name, neck, self.pairs.write(arguments)]
        return "".join(pieces) + _fill(self.closing, calls[-1]["id"], len(calls) - 1)


def atoms(piece: str) -> list[str]:
    """Its slots and runs of text, with a space wherever a model may put one or leave one out."""
    spaced = re.sub(rf'{TAG}|([{{}}\[\],]|(?<="):)', _space_mark, piece)
    spaced = re.sub(r"\s+", " ", spaced.replace("><", "> <"))
    return [atom for atom in re.split(rf"([{ID}{INDEX}]|(?<!\w) | (?!\w))", spaced) if atom]


def _space_mark(found: re.Match[str]) -> str:
    return f" {found[1]} " if found[1] else found[0]


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fill(piece: str, call_id: str, index: int) -> str:
    return piece.replace(ID, call_id).replace(INDEX, str(index))
