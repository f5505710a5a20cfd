"""Reads calls in any `Format`, and passes their arguments on as JSON while they are written."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

import regex
from pydantic_core import from_json

from quickset_engine.api import RequestError

from ..conversation import Json, Tool
from .format import CDATA, ID, INDEX, OPTIONAL_ID, Format, atoms, dumps
from .reader import Parse, Reader
from .schemas import TYPES, options

SLOTS = {" ": r"\s*", ID: r"(?P<id>[\w-]+)", INDEX: r"\d+"}
NAME = r"(?P<name>[\w.:-]+)"
WORDS = {"True": "true", "False": "false", "None": "null"}
ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|(?s:[^ux]))"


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
        self._schemas = {tool.name: tool.parameters for tool in tools}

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
            or found["name"] not in self._schemas
            or (is_json and not (yield from reader.peek("{")))
        ):
            reader.at = start
            return False
        is_own = ID in self._form.head + self._form.neck and ID not in self._form.closing
        reader.start_call(found["name"], (is_own and found["id"]) or "")
        if is_json:
            reader.in_call = not (yield from reader.json_value(reader.add_arguments))
        else:
            reader.in_call = not (yield from self._arguments(reader, self._schemas[found["name"]]))
        return True

    def _arguments(self, reader: Reader, schema: Json) -> Parse[bool]:
        """False if the reply ends inside a value."""
        pairs, separator = self._pairs, ""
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
                kinds = {"string"} if found["string"] else set(TYPES.values())
                is_whole = yield from self._bare(reader, kinds)
            else:
                is_whole = yield from self._bare(reader, _kinds(schema, found["key"]))
            if not is_whole:
                return False
        reader.add_arguments("}")
        return True

    def _bare(self, reader: Reader, kinds: set[str]) -> Parse[bool]:
        """A string is streamed, and any other value read whole."""
        pairs, end = self._pairs, self._pairs.after.strip()
        ends = [pairs.padding + end, end]
        # Models that write <parameter=name> differ in whether a value has lines of its own.
        if (pairs.padding or pairs.key.endswith("=")) and (yield from reader.match("\n")):
            ends = [f"\n{end}", end]
        if kinds == {"string", "null"} and (
            yield from reader.match(rf"(null|None)\n?{re.escape(end)}")
        ):
            reader.add_arguments("null")
            return True
        if pairs.has_cdata and (yield from reader.match(re.escape(CDATA[0]))):
            kinds, ends = {"string"}, [CDATA[1] + end, end]
        if kinds - {"null"} == {"string"}:
            is_whole = yield from _string(reader, ends)
        else:
            pieces: list[str] = []
            is_whole = yield from reader.until(ends, pieces.append)
            reader.add_arguments(_as_json("".join(pieces), kinds))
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


def _kinds(schema: Json, key: str) -> set[str]:
    """The types that a parameter may have."""
    with suppress(RequestError, AttributeError):  # a schema that is none says nothing
        return {
            str(option["type"])
            for whole in options(schema, schema)
            for option in options(
                whole.get("properties", {}).get(key, whole.get("additionalProperties")), schema
            )
        }
    return set(TYPES.values())


def _as_json(raw: str, kinds: set[str]) -> str:
    """What does not parse, or can only be meant as a string, is kept as one."""
    text = WORDS.get(raw.strip(), raw.strip())
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return dumps(raw) if "string" in kinds else _from_python(raw)
    kind = TYPES[type(value)]
    fits = kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds))
    return text if fits or "string" not in kinds else dumps(raw)


def _from_python(raw: str) -> str:
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return dumps(ast.literal_eval(raw.strip()))
    return dumps(raw)
