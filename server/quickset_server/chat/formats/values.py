"""The grammar of a call's arguments, in each notation."""

import re
from typing import Any

from quickset_engine.api import RequestError

from ..conversation import Json
from .format import Pairs, dumps
from .rules import GAP, MAX_TRACKED, Rules, either
from .schemas import BRANCHES, TYPES, options, standalone

KEY = r"/[A-Za-z0-9_.\-]+/"
SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\bfnrt]|\\x[0-9a-f]{2}|\\u[0-9a-c][0-9a-f]{3})*'/"""
STRING = {"const", "pattern", "format", "minLength", "maxLength"}
# These need `%json`. They restrict objects and arrays, or any value.
JSON_ONLY = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "prefixItems"}
JSON_ONLY |= {"uniqueItems", "contains", "dependentRequired", "dependentSchemas", "not", "if"}

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-][01][0-9]:[0-5][0-9])"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD])*([0-9]+[YMWD]|T([0-9]+[HMS])+)",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": r"([0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{0,4}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!-~]+",
}


class Values:
    """Writes rules for the parts of one schema, `root`."""

    def __init__(self, rules: Rules, pairs: Pairs, root: Json) -> None:
        self._rules = rules
        self._pairs = pairs
        self._root = root

    def arguments(self) -> str:
        rules, pairs, root = self._rules, self._pairs, self._root
        is_plain = root.get("additionalProperties") is False
        is_plain &= not root.keys() & {*JSON_ONLY, *BRANCHES, "$ref", "$id", "enum", "const"}
        if pairs.notation == "json" and not (is_plain and len(_listed(root)) <= MAX_TRACKED):
            return rules.json(root)
        members = _one_of(
            [self._members(option, self._pair, pairs.separator) for option in options(root, root)]
        )
        return f"{rules.piece(pairs.start)} {members} {rules.piece(pairs.end)}"

    def value(self, schema: Any) -> str:
        """With the text that follows it in a pair."""
        rules, pairs = self._rules, self._pairs
        if pairs.notation == "json":
            return f"{rules.piece(pairs.before)} {self._json(schema)}"
        if pairs.notation != "bare":
            return f"{rules.piece(pairs.before)} {self._literal(schema)}"
        found = options(schema, self._root)
        strings = [option for option in found if option["type"] == "string"]
        others = [option for option in found if option["type"] != "string"]
        ways = [self._bare(strings)] if strings else []
        # Where a string may be anything, it takes in the other values as well.
        if others and (pairs.names_types or all(s.keys() & STRING for s in strings)):
            json = self._json({"anyOf": others} if strings else schema)
            value = either([json, *(word for option in others for word in _python_words(option))])
            before, after = rules.piece(pairs.before.rstrip()), rules.piece(pairs.after.strip())
            ways.append(f"{before} {GAP} {value} {GAP} {after}")
        return f"{_one_of(ways)} {GAP}"

    def _pair(self, key: str, schema: Any) -> str:
        return f"{self._rules.piece(self._pairs.key)} {key} {self.value(schema)}"

    def _members(self, schema: Json, pair: Any, separator: str) -> str:
        _refuse_json_only(schema)
        properties, required = _listed(schema), schema.get("required", [])
        members = {name: pair(self._key(name), part) for name, part in properties.items()}
        others, rest = "", schema.get("additionalProperties", True)
        if rest is not False:
            unlisted = f"{KEY} & ~{either(map(dumps, members))}" if members else KEY
            others = pair(self._rules.lexeme(unlisted), rest)
        return self._rules.any_order(
            [member for name, member in members.items() if name in required],
            [member for name, member in members.items() if name not in required],
            others,
            self._rules.piece(separator),
        )

    def _key(self, name: str) -> str:
        return dumps(dumps(name)[1:-1] if self._pairs.notation == "json" else name)

    def _json(self, schema: Any) -> str:
        return self._rules.json(standalone(schema if isinstance(schema, dict) else {}, self._root))

    def _bare(self, strings: list[Json]) -> str:
        rules, pairs = self._rules, self._pairs
        start, end = rules.piece(pairs.before_string.rstrip()), pairs.after.strip()
        if not all(string.keys() & STRING for string in strings):
            return f"{start} {rules.through(end)}"
        body = f"{dumps(pairs.padding)} {either(map(_pattern, strings))}"
        return f"{start} {rules.up_to(body, end, pairs.padding)}"

    def _literal(self, schema: Any) -> str:
        return self._rules.recursive(
            (self._pairs, id(self._root), dumps(schema)),
            lambda: _one_of([self._option(option) for option in options(schema, self._root)]),
        )

    def _option(self, schema: Json) -> str:
        rules, is_python = self._rules, self._pairs.notation == "python"
        _refuse_json_only(schema)
        if schema["type"] == "string":
            return self._quoted(schema)
        if schema["type"] not in ("object", "array") or "const" in schema:
            return either([self._json(schema), *_python_words(schema)])
        if schema["type"] == "object":
            marks = ["'", '"'] if is_python else ["", self._pairs.quote]

            def pair(key: str, part: Any) -> str:
                keys = (f"{rules.literal(mark)} {key} {rules.literal(mark)}" for mark in marks)
                return f'{either(keys)} ":" {GAP} {self._literal(part)}'

            return f'"{{" {GAP} {self._members(schema, pair, ",")} {GAP} "}}"'
        item = self._literal(schema.get("items"))
        least, most = _bounds(schema, "Items")
        more = f'("," {GAP} {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        items = "" if most == 0 else f"({item} {more * (most != 1)}){'?' * (not least)}"
        return f'"[" {GAP} {items} {GAP} "]"'

    def _quoted(self, schema: Json) -> str:
        rules, quote = self._rules, self._pairs.quote
        if self._pairs.notation == "quoted":
            return f"{rules.literal(quote)} {rules.up_to(_pattern(schema), quote)}"
        if "const" in schema:
            return either(dumps(write(schema["const"])) for write in (dumps, repr))
        plain = rf""" "'" ({_pattern(schema)} & /[^'\\]*/) "'" """
        single = rules.lexeme(plain) if schema.keys() & STRING else SINGLE_QUOTED
        return either([self._json(schema), single])


def _listed(schema: Json) -> Json:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        raise RequestError("properties must be an object, and required a list")
    listed = dict.fromkeys(map(str, required), True) | properties
    return {name: part for name, part in listed.items() if part is not False}


def _one_of(ways: list[str]) -> str:
    if not ways:
        raise RequestError("no value matches it")
    return either(dict.fromkeys(ways))


def _refuse_json_only(schema: Json) -> None:
    if hard := schema.keys() & JSON_ONLY:
        raise RequestError(f"this model's format for calls cannot be held to {min(hard)}")


def _python_words(schema: Json) -> list[str]:
    """Many templates print earlier calls so."""
    values = [v for v in (True, False, None) if TYPES[type(v)] == schema["type"]]
    return [dumps(repr(value)) for value in values if value is schema.get("const", value)]


def _bounds(schema: Json, unit: str) -> tuple[int, int | None]:
    least, most = schema.get(f"min{unit}", 0), schema.get(f"max{unit}")
    if type(least) is not int or type(most) not in (int, type(None)):
        raise RequestError(f"min{unit} and max{unit} must be whole numbers")
    return least, most


def _pattern(schema: Json) -> str:
    """What a string matches that is written without escapes."""
    if "const" in schema:
        return dumps(schema["const"])
    least, most = _bounds(schema, "Length")
    patterns = [f"(?s:.{{{least},{'' if most is None else most}}})"]
    if "format" in schema:
        if str(schema["format"]) not in FORMATS:
            raise RequestError(f"unknown format: {schema['format']!s:.50}")
        patterns.append(FORMATS[schema["format"]])
    if pattern := str(schema.get("pattern", "")):
        before, after = (
            "" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$")
        )
        pattern = pattern.removeprefix("^").removesuffix("$").replace("$|^", "|")
        patterns.append(f"{before}(?:{pattern}){after}")
    escapes = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    safe = (re.sub(r"\\.|[/\n]|\\", lambda m: escapes.get(m[0], m[0]), p) for p in patterns)
    return f"({' & '.join(f'/{pattern}/' for pattern in safe)})"
