"""Reads calls in any `Format`, and passes their arguments on as JSON while they are written."""

import ast
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import regex
from pydantic_core import from_json

from quickset_engine.api import RequestError

from ..conversation import Json, Tool
from .format import CDATA, ID, INDEX, OPTIONAL_ID, Format, atoms, dumps
from .patterns import BOUNDS
from .reader import Parse, Reader
from .schemas import TYPES, is_free_string, options
from .spellings import respelled

SLOTS = {" ": r"\s*", ID: r"(?P<id>[\w-]+)", INDEX: r"\d+"}
NAME = r"(?P<name>[\w.:-]+)"
WORDS = {"True": "true", "False": "false", "None": "null"}
ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|(?s:[^ux]))"
ANY_VALUE = options(True, {})
HOLDS = dict(zip(BOUNDS, [operator.ge, operator.gt, operator.le, operator.lt], strict=True))


def pattern(piece: str) -> str:
    parts = (
        "".join(SLOTS.get(atom) or re.escape(atom) for atom in atoms(part))
        for part in OPTIONAL_ID.split(piece)
    )
    joined = "".join(f"(?:{part})?" if i % 2 else part for i, part in enumerate(parts))
    return joined.replace(r"\s*\s*", r"\s*")


class Calls:
    def __init__(self, form: Format, tools: Sequence[Tool]) -> None:
        self._form = form
        self._pairs = form.pairs
        self._tools = {tool.name: tool for tool in tools}

    def parse(self, reader: Reader) -> Parse[bool]:
        """From after the opener to the end of the closing. False, and no step, if no call comes."""
        form, count = self._form, reader.calls
        lead = form.head
        while (yield from self._call(reader, lead)) and not reader.in_call and form.joint:
            lead = form.joint
        if reader.calls == count:
            return False
        closing = rf"\s*{pattern(form.closing.strip())}"
        if not (yield from reader.match(closing)):  # it may be cut off, or be missing in part
            start = regex.match(closing, reader.rest, partial=True) if reader.ended else None
            reader.at += start.end() if start else 0
            yield from reader.match(rf"\s*{pattern(''.join(form.closing.split()[:1]))}")
        return True

    def _call(self, reader: Reader, lead: str) -> Parse[bool]:
        start = reader.at
        found = yield from reader.match(rf"\s*{pattern(lead)}{NAME}{pattern(self._form.neck)}")
        is_json = self._pairs.notation == "json"
        if (
            not found
            or found["name"] not in self._tools
            or (is_json and not (yield from reader.peek("{")))
        ):
            reader.at = start
            return False
        is_own = ID in self._form.head + self._form.neck and ID not in self._form.closing
        reader.start_call(found["name"], (is_own and found["id"]) or "")
        if is_json:
            reader.in_call = not (yield from reader.json_value(reader.add_arguments))
        else:
            reader.in_call = not (yield from self._arguments(reader, self._tools[found["name"]]))
        return True

    def _arguments(self, reader: Reader, tool: Tool) -> Parse[bool]:
        """False if the reply ends before they do."""
        pairs, separator, schema = self._pairs, "", respelled(tool.parameters)
        string, other = (pattern(text.rstrip()) for text in (pairs.before_string, pairs.before))
        before = f"(?:(?P<string>{string})|{other})" if pairs.notation == "bare" else other
        key = r"[^<>\n]{1,256}?" if pairs.key else r"[^\s<>(){}\[\],:=]+"
        pair = rf"\s*(?:{pattern(pairs.separator)})?{pattern(pairs.key)}(?P<key>{key}){before}"
        reader.add_arguments("{")
        while found := (yield from reader.match(pair)):
            reader.add_arguments(f"{separator}{dumps(found['key'])}: ")
            separator = ", "
            if pairs.notation != "bare":
                is_whole = yield from _literal(reader, pairs.quote)
            elif pairs.names_types:
                allowed = [{"type": "string"}] if found["string"] else ANY_VALUE
                is_whole = yield from self._bare(reader, allowed, tool.strict)
            else:
                allowed = _allowed(schema, found["key"])
                is_whole = yield from self._bare(reader, allowed, tool.strict)
            if not is_whole:
                return False
        if regex.match(pair, reader.rest, partial=True):  # it ended where another might have come
            return False
        reader.add_arguments("}")
        return True

    def _bare(self, reader: Reader, allowed: list[Json], is_strict: bool) -> Parse[bool]:
        """A string is streamed, and any other value read whole."""
        pairs, end = self._pairs, self._pairs.after.strip()
        ends = [pairs.padding + end, end]
        kinds, is_free = {option["type"] for option in allowed}, any(map(is_free_string, allowed))
        # Models that write <parameter=name> differ in whether a value has lines of its own. Where
        # a grammar or a client counts on each character, only the template's own way is taken.
        may_pad = pairs.key.endswith("=") and is_free and not is_strict
        if (pairs.padding or may_pad) and (yield from reader.match("\n")):
            ends = [f"\n{end}", end]
        if kinds == {"string", "null"} and not any("const" in option for option in allowed):
            if (yield from reader.match(f"(null|None)({'|'.join(map(re.escape, ends))})")):
                reader.add_arguments("null")
                return True
            kinds = {"string"}
        if pairs.has_cdata and (yield from reader.match(re.escape(CDATA[0]))):
            kinds, ends = {"string"}, [CDATA[1] + end, end]
        if kinds == {"string"}:
            is_whole = yield from _string(reader, ends)
        else:
            pieces: list[str] = []
            is_whole = yield from reader.until(ends, pieces.append)
            reader.add_arguments(_as_json("".join(pieces), allowed))
            yield from reader.accept(end)
        return is_whole


def _string(reader: Reader, ends: Sequence[str], has_escapes: bool = False) -> Parse[bool]:
    def add(text: str) -> None:
        reader.add_arguments(dumps(text)[1:-1])

    reader.add_arguments('"')
    while (yield from reader.until([*ends, "\\"] if has_escapes else ends, add)):
        if end := next(filter(reader.rest.startswith, ends), None):
            reader.at += len(end)
            reader.add_arguments('"')
            return True
        found = yield from reader.match(ESCAPE)
        escape = found[0] if found else "\\"
        reader.at += not found
        if found and escape[1] in '"\\/bfnrtux':
            reader.add_arguments(escape.replace("\\x", "\\u00"))
        else:
            add(escape.replace("\\'", "'"))
    return False


def _literal(reader: Reader, quote: str) -> Parse[bool]:
    """One value, with strings between `quote`s as they are, or else as in Python."""
    quotes = [quote] if quote else ["'", '"']
    token = rf"\s*(?:({'|'.join(map(re.escape, quotes))})|([{{}}\[\],:])|([\w.+-]+))"
    brackets: list[str] = []
    is_key = False
    while found := (yield from reader.match(token)):
        opened, mark, word = found.groups()
        if opened and not (yield from _string(reader, [opened], has_escapes=not quote)):
            return False
        if word:
            reader.add_arguments(dumps(word) if is_key else WORDS.get(word, word))
        elif mark:
            reader.add_arguments(f"{mark} " if mark in ",:" else mark)
            brackets = brackets[:-1] if mark in "}]" else brackets + [mark] * (mark in "{[")
        is_key = mark in ("{", ",") and brackets[-1:] == ["{"]
        if not brackets:
            return True
    return False


def _allowed(schema: Json, key: str) -> list[Json]:
    """Return what a parameter may be, as schemas of one type each."""
    with suppress(RequestError, AttributeError):  # a schema that is none says nothing
        return [
            option | {"type": str(option["type"])}
            for whole in options(schema, schema)
            for option in options(
                whole.get("properties", {}).get(key, whole.get("additionalProperties")), schema
            )
        ]
    return ANY_VALUE


def _as_json(raw: str, allowed: list[Json]) -> str:
    """What does not parse, or can only be meant as a string, is kept as one."""
    strings = [option for option in allowed if option["type"] == "string"]
    if any(option.get("const") == raw for option in strings):
        return dumps(raw)
    text = WORDS.get(raw.strip(), raw.strip())
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return dumps(raw) if strings else _from_python(raw)
    fits = not isinstance(value, str) and any(_fits(value, option) for option in allowed)
    return text if fits or not strings else dumps(raw)


def _fits(value: Any, option: Json) -> bool:
    """Say whether a value has an option's type and constant, and lies between its bounds."""
    kind = TYPES[type(value)]
    if option["type"] not in (kind, kind.replace("integer", "number")):
        return False
    bounds = [key for key in HOLDS if isinstance(option.get(key), int | float)]
    is_within = kind not in ("integer", "number") or all(HOLDS[k](value, option[k]) for k in bounds)
    return is_within and option.get("const", value) == value


def _from_python(raw: str) -> str:
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return dumps(ast.literal_eval(raw.strip()))
    return dumps(raw)
