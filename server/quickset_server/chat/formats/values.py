"""The grammar of a call's arguments in each notation, and of an answer in JSON.

JSON is llguidance's job. The rules here are for other notations, and for what it gets wrong or
cannot do: whole numbers that a float does not hold, `propertyNames`, and sets of an enum's values.
"""

from collections.abc import Callable
from typing import Any

from quickset_engine.api import RequestError

from ..conversation import Json
from . import patterns
from .format import JSON, Pairs, dumps
from .rules import GAP, MAX_TRACKED, Member, Rules, either
from .schemas import BRANCHES, TYPES, is_free_string, options, parts, standalone

KEY = r"/[A-Za-z0-9_.\-]+/"
UNESCAPED = r'/[^"\\\x00-\x1f]*/'
SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\bfnrt]|\\x[0-9a-f]{2}|\\u[0-9a-c][0-9a-f]{3})*'/"""
# The rules here lack these, which restrict objects and arrays, or any value.
JSON_ONLY = {"patternProperties", "minProperties", "maxProperties", "contains", "not", "if"}
JSON_ONLY |= {"dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"}
EXACT = 2**53  # up to here, a float holds every whole number

Pair = Callable[[str, Any], str]


def json_rule(rules: Rules, schema: Json) -> str:
    if not _needs_own_rules(schema):
        return rules.json(schema)
    return Values(rules, JSON, schema).literal(schema)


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
            return json_rule(rules, root)
        members = _one_of(
            [
                rules.any_order(*self._members(option, self._pair), rules.piece(pairs.separator))
                for option in options(root, root)
            ]
        )
        return f"{rules.piece(pairs.start)} {members} {rules.piece(pairs.end)}"

    def value(self, schema: Any) -> str:
        """With the text that follows it in a pair."""
        rules, pairs = self._rules, self._pairs
        if pairs.notation != "bare":
            return f"{rules.piece(pairs.before)} {self._inner(schema)}"
        found = options(schema, self._root)
        strings = [option for option in found if option["type"] == "string"]
        others = [option for option in found if option["type"] != "string"]
        ways = [self._bare(strings, [] if pairs.names_types else others)] if strings else []
        if others and (pairs.names_types or not strings):
            json = self._json({"anyOf": others} if strings else schema)
            value = either([json, *(word for option in others for word in _words(option))])
            before, after = rules.piece(pairs.before.rstrip()), rules.piece(pairs.after.strip())
            ways.append(f"{before} {GAP} {value} {GAP} {after}")
        return f"{_one_of(ways)} {GAP}"

    def literal(self, schema: Any) -> str:
        return self._rules.recursive(
            (self._pairs, id(self._root), dumps(schema)),
            lambda: _one_of([self._option(option) for option in options(schema, self._root)]),
        )

    def _inner(self, schema: Any) -> str:
        return self._json(schema) if self._pairs.notation == "json" else self.literal(schema)

    def _json(self, schema: Any) -> str:
        alone = standalone(schema if isinstance(schema, dict) else {}, self._root)
        if _needs_own_rules(alone):
            return Values(self._rules, JSON, self._root).literal(schema)
        return self._rules.json(alone)

    def _pair(self, key: str, schema: Any) -> str:
        return f"{self._rules.piece(self._pairs.key)} {key} {self.value(schema)}"

    def _members(self, schema: Json, pair: Pair) -> tuple[list[Member], str]:
        """Return each listed member with whether it is required, and the rule for any other."""
        _refuse(schema.keys() & JSON_ONLY)
        rest, required = schema.get("additionalProperties", True), schema.get("required", [])
        listed, key = _listed(schema), UNESCAPED if self._pairs.notation == "json" else KEY
        if "propertyNames" in schema:
            names = options(schema["propertyNames"], self._root)
            names = [option for option in names if option["type"] == "string"]
            if all("const" in option for option in names):
                allowed = (option["const"] for option in names)
                listed = {name: listed.get(name, rest) for name in allowed}
                rest = False
            key = f"{key} & {either(map(patterns.string, names))}"
        members = [
            (pair(self._key(name), part), name in required)
            for name, part in listed.items()
            if part is not False
        ]
        if rest is False:
            return members, ""
        unlisted = f"{key} & ~{either(map(dumps, listed))}" if listed else key
        return members, pair(self._rules.lexeme(unlisted), rest)

    def _key(self, name: str) -> str:
        return dumps(dumps(name)[1:-1] if self._pairs.notation == "json" else name)

    def _bare(self, strings: list[Json], others: list[Json]) -> str:
        """Strings, and the other values that only their text tells from a string."""
        rules, pairs = self._rules, self._pairs
        start, end = rules.piece(pairs.before_string.rstrip()), pairs.after.strip()
        if any(map(is_free_string, strings)):  # which takes in the others
            return f"{start} {rules.through(end)}"
        # The lexer never goes back, so `null` has to be in the lexeme of a string that begins so.
        words = [word for option in others for word in _words(option)]
        ways = [rules.up_to(either([*map(patterns.string, strings), *words]), end, pairs.padding)]
        if rest := [option for option in others if not _words(option)]:
            ways.append(f"{self._json({'anyOf': rest})} {rules.literal(pairs.padding + end)}")
        return f"{start} {rules.literal(pairs.padding)} {either(ways)}"

    def _option(self, schema: Json) -> str:
        kind, is_json = schema["type"], self._pairs.notation == "json"
        is_own = _needs_own_rules(standalone(schema, self._root))
        if is_json and not is_own:
            return self._json(schema)
        _refuse(schema.keys() & JSON_ONLY)
        if kind == "string" and not is_json:
            return self._quoted(schema)
        if "const" in schema and is_own:
            return dumps(dumps(schema["const"]))
        if kind == "integer" and is_own:
            _refuse(schema.keys() & {"multipleOf"})
            return self._rules.lexeme(patterns.integer(schema))
        if kind not in ("object", "array") or "const" in schema:
            scalar = {
                key: schema[key] for key in schema if key not in ("propertyNames", "uniqueItems")
            }
            json = self._rules.json(standalone(scalar, self._root))
            return json if is_json else either([json, *_words(schema)])
        return self._object(schema) if kind == "object" else self._array(schema)

    def _object(self, schema: Json) -> str:
        rules, pairs = self._rules, self._pairs
        marks = {"json": ['"'], "python": ["'", '"']}.get(pairs.notation, ["", pairs.quote])

        def pair(key: str, part: Any) -> str:
            keys = (f"{rules.literal(mark)} {key} {rules.literal(mark)}" for mark in marks)
            return f'{either(keys)} ":" {GAP} {self._inner(part)}'

        arrange = rules.in_order if pairs.notation == "json" else rules.any_order
        return f'"{{" {GAP} {arrange(*self._members(schema, pair), rules.piece(","))} {GAP} "}}"'

    def _array(self, schema: Json) -> str:
        first, rest = schema.get("prefixItems", []), schema.get("items")
        if isinstance(rest, list):  # as draft 7 writes a tuple
            first, rest = rest, schema.get("additionalItems")
        if not isinstance(first, list):
            raise RequestError("prefixItems is not a list")
        least, most = patterns.counts(schema, "Items")
        if schema.get("uniqueItems"):
            return f'"[" {GAP} {self._set(rest, is_plain=not (first or least or most))} {GAP} "]"'
        if rest is False:
            most = len(first) if most is None else min(most, len(first))
        if len(first) > MAX_TRACKED:
            raise RequestError(f"it has more than {MAX_TRACKED} prefixItems")
        if most is not None and most < max(least, 0):
            raise RequestError("no value matches it")
        items, comma = [self._inner(item) for item in (first or [rest])[:most]], f' "," {GAP} '
        shorter = [comma.join(items[:count]) or '""' for count in range(max(least, 0), len(items))]
        longest = comma.join(items) or '""'
        if most != len(items):
            times = f"{max(least - len(items), 0)},{'' if most is None else most - len(items)}"
            longest += f" ({comma}{self._inner(rest)}){{{times}}}"
        return f'"[" {GAP} {either([*shorter, longest])} {GAP} "]"'

    def _set(self, item: Any, is_plain: bool) -> str:
        """A grammar can keep items apart only if it has a list of all that there may be."""
        values = options(item, self._root)
        if not (is_plain and len(values) <= MAX_TRACKED and all("const" in v for v in values)):
            _refuse({"uniqueItems"})
        members = dict.fromkeys(map(self._inner, values), False)
        return self._rules.any_order([*members.items()], "", self._rules.piece(","))

    def _quoted(self, schema: Json) -> str:
        rules, quote = self._rules, self._pairs.quote
        if self._pairs.notation == "quoted":
            return f"{rules.literal(quote)} {rules.up_to(patterns.string(schema), quote)}"
        if "const" in schema:
            return either(dumps(write(schema["const"])) for write in (dumps, repr))
        plain = rf""" "'" ({patterns.string(schema)} & /[^'\\]*/) "'" """
        single = SINGLE_QUOTED if is_free_string(schema) else rules.lexeme(plain)
        return either([self._json(schema), single])


def _needs_own_rules(schema: Json) -> bool:
    for part in parts(schema):
        kinds = part.get("type")
        has_integers = "integer" in (kinds if isinstance(kinds, list) else [kinds])
        bounds = [part.get(key) for key in patterns.BOUNDS if has_integers]
        values = [part.get("const"), part.get("enum"), *bounds]
        if part.keys() & {"propertyNames", "uniqueItems"} or _is_inexact(values):
            return True
    return False


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > EXACT


def _listed(schema: Json) -> Json:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        raise RequestError("properties must be an object, and required a list")
    rest = schema.get("additionalProperties") or True
    return properties | {name: rest for name in map(str, required) if name not in properties}


def _one_of(ways: list[str]) -> str:
    if not ways:
        raise RequestError("no value matches it")
    return either(dict.fromkeys(ways))


def _refuse(keywords: set[str]) -> None:
    if keywords:
        raise RequestError(f"there is no grammar for {min(keywords)} here")


def _words(schema: Json) -> list[str]:
    """Return the schema's `true`, `false` or `null`, also as many templates print it: in Python."""
    values = [v for v in (True, False, None) if TYPES[type(v)] == schema["type"]]
    return [
        dumps(write(v)) for v in values if v is schema.get("const", v) for write in (dumps, repr)
    ]
