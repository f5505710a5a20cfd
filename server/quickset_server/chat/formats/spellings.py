"""Rewrites what zod, pydantic and OpenAPI put in a schema into keywords that can be enforced."""

from typing import Any

from ..conversation import Json
from .patterns import ATOM, BOUNDS, FORMATS, LARGEST_INTEGER, MORE_FORMATS, top_level
from .schemas import BRANCHES, DEFINITIONS, mapped

LARGEST_NUMBER = 9 * 10**18  # llguidance fails on a bound that does not fit 64 bits
# Look-ahead in zod's patterns that says no more than the format beside it.
IMPLIED = {"email": [r"(?!\.)", r"(?!.*\.\.)"], "duration": [r"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)"]}


def respelled(schema: Json) -> Json:
    """Return a schema that allows no value which this one forbids, apart from unknown formats."""
    given = {key: v for key, v in schema.items() if v is not None or key in ("const", "default")}
    schema = mapped(given, lambda part, _: part.get("not") != {} and respelled(part))
    for step in _types, _formats, _look_ahead, _bounds, _needless, _discriminator, _nullable:
        schema = step(schema)
    return schema


def _without(schema: Json, *keys: str) -> Json:
    return {key: value for key, value in schema.items() if key not in keys}


def _with_patterns(schema: Json, first: str, *more: str) -> Json:
    if "pattern" in schema:
        first, more = schema["pattern"], (first, *more)
    others = schema.get("allOf", [])
    if more and isinstance(others, list):
        schema = schema | {"allOf": [*others, *({"pattern": pattern} for pattern in more)]}
    return schema | {"pattern": first}


def _types(schema: Json) -> Json:
    """Google's clients write types in capitals."""
    kind = schema.get("type")
    return schema | {"type": kind.lower()} if isinstance(kind, str) else schema


def _formats(schema: Json) -> Json:
    """A format that we have no pattern for is a note, as JSON Schema has it. Such is `path`."""
    name, pattern = str(schema.get("format")), schema.get("pattern")
    if name in IMPLIED and isinstance(pattern, str):
        for look_ahead in IMPLIED[name]:
            pattern = pattern.replace(look_ahead, "")
        return schema | {"pattern": pattern}
    if name in FORMATS:
        return schema
    schema = _without(schema, "format")
    return _with_patterns(schema, f"^({MORE_FORMATS[name]})$") if name in MORE_FORMATS else schema


def _look_ahead(schema: Json) -> Json:
    """`^(?=A)B` is two patterns, `^A` and `^B`."""
    pattern = schema.get("pattern")
    if not (isinstance(pattern, str) and pattern.startswith("^(?=")):
        return schema
    atoms, start, conditions = ATOM.findall(pattern), 1, []
    for end in [*top_level(atoms)][1:]:
        if atoms[start : start + 3] != ["(", "?", "="]:
            break
        inside = atoms[start + 3 : end]
        is_choice = "|" in (inside[index] for index in top_level(inside))
        conditions.append(("^({})" if is_choice else "^{}").format("".join(inside)))
        start = end + 1
    return _with_patterns(_without(schema, "pattern"), "^" + "".join(atoms[start:]), *conditions)


def _bounds(schema: Json) -> Json:
    """Draft 4 has a flag beside an exclusive bound. Those of a float's type are drawn in."""
    schema = dict(schema)
    for key, exclusive in zip(BOUNDS[::2], BOUNDS[1::2], strict=True):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and key in schema:
            schema[exclusive] = schema.pop(key)
    kinds = schema.get("type")
    is_integer = kinds in ("integer", ["integer", "null"]) and "multipleOf" not in schema
    largest = LARGEST_INTEGER if is_integer else LARGEST_NUMBER
    for key in BOUNDS:
        if isinstance(bound := schema.get(key), int | float):
            schema[key] = max(bound, -largest) if key in BOUNDS[:2] else min(bound, largest)
    return schema


def _needless(schema: Json) -> Json:
    """Some keywords ask for nothing with these values."""
    harmless: dict[str, list[Any]] = {
        "propertyNames": [True, {}, {"type": "string"}],
        "uniqueItems": [False],
    }
    return _without(schema, *(key for key in harmless if schema.get(key) in harmless[key]))


def _discriminator(schema: Json) -> Json:
    """A union's tag is needed even where it has a default. Without it, the branches overlap."""
    match schema:
        case {"oneOf": _, "discriminator": {"propertyName": str(tag)}}:
            return {"type": "object", "required": [tag]} | schema
    return schema


def _nullable(schema: Json) -> Json:
    """The schema keeps its shape where it can, since references may lead into it."""
    if schema.get("nullable") is not True:
        return schema
    schema = _without(schema, "nullable")
    if isinstance(schema.get("type"), str) and not schema.keys() & {*BRANCHES, "$ref", "const"}:
        if isinstance(values := schema.get("enum"), list) and None not in values:
            schema["enum"] = [*values, None]
        return schema | {"type": [schema["type"], "null"]}
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    return {"anyOf": [_without(schema, *DEFINITIONS), {"type": "null"}]} | definitions
