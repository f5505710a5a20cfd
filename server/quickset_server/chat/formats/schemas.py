"""What is done to a JSON schema before a grammar is made of it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from quickset_engine.api import RequestError

from ..conversation import Json

# llguidance recurses along references and lists of properties, and a full stack ends the process.
MAX_VALUES = 5000
MAX_REFERENCE_DEPTH = 1000

NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
DEFINITIONS = {"$defs", "definitions"}
MAPS = DEFINITIONS | {"properties", "patternProperties"}
BRANCHES = {"allOf", "anyOf", "oneOf"}
NESTED = BRANCHES | {"items", "prefixItems", "additionalProperties", "additionalItems"}
NESTED |= {"propertyNames"}
STRING = {"const", "pattern", "format", "minLength", "maxLength", "allOf"}
TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}
TYPES |= {type(None): "null", list: "array", dict: "object"}


class Fault(NamedTuple):
    place: str  # a JSON pointer to a keyword
    cause: str


def check_size(schema: Mapping[str, Any]) -> None:
    """A chain of references passes each target once, so it is no deeper than all of them summed."""
    depths: dict[tuple[int, str], int] = {}
    values: list[tuple[Any, int, int]] = [(schema, 1, 0)]  # with its depth, and what `#` is there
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


def mapped(schema: Json, change: Callable[[Json, str], Json | bool]) -> Json:
    """With `change` applied to each schema directly inside it, and told where that is."""

    def each(value: Any, place: str) -> Any:
        if isinstance(value, list):
            return [each(item, f"{place}/{i}") for i, item in enumerate(value)]
        return change(value, place) if isinstance(value, dict) else value

    result = dict(schema)
    for key, value in schema.items():
        if key in NESTED:
            result[key] = each(value, key)
        elif key in MAPS and isinstance(value, dict):
            result[key] = {name: each(part, f"{key}/{name}") for name, part in value.items()}
    return result


def parts(schema: Json) -> list[Json]:
    """Return the schema and all schemas inside it."""
    found = [schema]

    def note(part: Json, _: str) -> Json:
        found.append(part)
        return part

    for part in found:  # which grows meanwhile
        mapped(part, note)
    return found


def is_free_string(option: Json) -> bool:
    """Say whether one of `options` is any string at all."""
    return option["type"] == "string" and not option.keys() & STRING


def closed(schema: Json, is_part: bool = False) -> Json:
    """Objects get only the properties that they list, unless another schema lists more."""
    is_shared = "properties" in schema
    result = mapped(
        schema,
        lambda inner, place: closed(
            inner, place.startswith("allOf") or (is_shared and place.split("/")[0] in BRANCHES)
        ),
    )
    if is_shared and not is_part and not schema.keys() & {*BRANCHES, "$ref"}:
        result.setdefault("additionalProperties", False)
    return result


def target(root: Json, reference: Any) -> Any:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        raise RequestError(f"the reference {reference!s:.100} is not a place in the schema")
    value: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError) as error:
        raise RequestError(f"the reference {reference:.100} leads nowhere") from error
    return value


def standalone(part: Json, root: Json, follow: bool = True) -> Json:
    """A part of a schema with all that it refers to, or else with references that allow all."""
    references: list[str] = []

    def relinked(schema: Json, _: str = "") -> Json:
        # Without their notes, most parts are the same few schemas, which are compiled once.
        kept = {key: schema[key] for key in schema if key not in NOTES and key not in DEFINITIONS}
        schema = mapped(kept, relinked)
        if "$ref" in schema:
            target(root, reference := schema["$ref"])
            references.extend({reference}.difference(references))
            schema["$ref"] = f"#/$defs/{references.index(reference)}"
        return schema

    result, definitions = relinked(part), {}
    for index, reference in enumerate(references):  # which grows meanwhile
        found = target(root, reference) if follow else True
        definitions[str(index)] = relinked(found) if isinstance(found, dict) else found
    return result | {"$defs": definitions} if definitions else result


def options(schema: Any, root: Json) -> list[Json]:
    """Schemas of one `type` each, without references or branches, of which a value matches one.

    A string's further patterns stay in `allOf`.
    """
    found: list[Json] = []
    waiting = [schema]
    for steps, schema in enumerate(waiting):
        if steps > MAX_VALUES:
            raise RequestError("its references and branches go on without end")
        if schema is False:
            continue
        schema = schema if isinstance(schema, dict) else {}
        keys = schema.keys() & {"$ref", *BRANCHES} - ({"allOf"} if _has_patterns(schema) else set())
        if key := min(keys, default=None):
            rest = {k: v for k, v in schema.items() if k != key}
            ways = [target(root, schema[key])] if key == "$ref" else schema[key]
            if not isinstance(ways, list):
                raise RequestError(f"{key} is not a list")
            merged = [[rest, *ways]] if key == "allOf" else [[rest, way] for way in ways]
            waiting += map(_merged, merged)
        else:
            found += _typed(schema)
    return found


def _has_patterns(schema: Json) -> bool:
    """Say whether its `allOf` does nothing but list patterns."""
    listed = schema.get("allOf")
    return isinstance(listed, list) and all(
        isinstance(part, dict)
        and "pattern" in part
        and part.keys() <= {"pattern", "type"}
        and part.get("type") in (None, schema.get("type"))
        for part in listed
    )


def _merged(schemas: list[Any]) -> Json | bool:
    result: Json = {}
    for part in schemas:
        for key, value in part.items() if isinstance(part, dict) else ():
            known = result.get(key)
            if key == "required" and isinstance(known, list) and isinstance(value, list):
                result[key] = known + value
            elif result.setdefault(key, value) != value and key not in NOTES | DEFINITIONS:
                raise RequestError(f"{key} is given twice for one value")
    return result if all(part is not False for part in schemas) else False


def _typed(schema: Json) -> Iterator[Json]:
    kinds = schema.get("type", list(TYPES.values()))
    kinds = kinds if isinstance(kinds, list) else [kinds]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        yield from (schema | {"type": kind} for kind in kinds)
        return
    for value in values:
        kind = TYPES[type(value)]
        if kind in kinds or (kind == "integer" and "number" in kinds):
            yield {"type": kind, "const": value}


def relaxed(root: Json, check: Callable[[Json], object]) -> tuple[Json, list[Fault]]:
    """Without just those keywords for which `check` raises, and where they were."""
    faults: list[Fault] = []

    def cause(schema: Json) -> str:
        try:
            check(standalone(schema, root, follow=False))
        except RequestError as error:
            return str(error)
        return ""

    def relax(schema: Json, place: str) -> Json:
        if not (schema.keys() & DEFINITIONS or cause(schema)):
            return schema
        schema = mapped(schema, lambda inner, where: relax(inner, f"{place}/{where}"))
        if not cause(schema):
            return schema
        kept: Json = {}
        for key in sorted(schema, key=lambda key: (key != "type", key not in MAPS)):
            if not (why := cause(kept | {key: schema[key]})):
                kept[key] = schema[key]
                continue
            faults.append(Fault(f"{place}/{key}", why))
            if key == "oneOf" and not cause(kept | {"anyOf": schema[key]}):
                kept["anyOf"] = schema[key]
        return kept

    return relax(root, "#"), faults
