"""Regular expressions for the strings and whole numbers that a schema allows."""

import math
import re
from collections.abc import Iterator

from quickset_engine.api import RequestError

from ..conversation import Json
from .format import dumps

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-][01][0-9]:[0-5][0-9])"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX, _BASE64 = "[0-9a-fA-F]", "[A-Za-z0-9+/]"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"({_GROUP}:){{7}}{_GROUP}", f"({_GROUP}:){{1,7}}:", f"::({_GROUP}(:{_GROUP}){{0,6}})?"]
    + [f"({_GROUP}:){{{count}}}(:{_GROUP}){{1,{7 - count}}}" for count in range(1, 7)]
)
_BLOCK4, _BLOCK6 = f"{_IPV4}/(3[0-2]|[12]?[0-9])", f"({_IPV6})/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"

# The formats that llguidance knows too.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD])*([0-9]+[YMWD]|T([0-9]+[HMS])+)",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!-~]+",
}
# Those that pydantic adds, as far as a pattern can say them.
MORE_FORMATS = {
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    "base64": f"({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)?",
    "fraction": r"-?[0-9]+(\.[0-9]+|/[1-9][0-9]*)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(["ipv4interface", "ipv4network"], _BLOCK4),
    **dict.fromkeys(["ipv6interface", "ipv6network"], _BLOCK6),
    **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], f"{_BLOCK4}|{_BLOCK6}"),
}

ATOM = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?:|.")  # an escape, a class or a character
ESCAPES = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
LARGEST_INTEGER = 2**128  # of a bound, whose pattern grows as the square of its digits


def counts(schema: Json, unit: str) -> tuple[int, int | None]:
    """Return the least and the most "Length" or "Items"."""
    least, most = schema.get(f"min{unit}", 0), schema.get(f"max{unit}")
    if type(least) is not int or type(most) not in (int, type(None)):
        raise RequestError(f"min{unit} and max{unit} must be whole numbers")
    return least, most


def string(schema: Json) -> str:
    """Return a lexeme for the strings of a schema, as they are written without escapes."""
    if "const" in schema:
        return dumps(schema["const"])
    least, most = counts(schema, "Length")
    patterns = [f"(?s:.{{{least},{'' if most is None else most}}})"]
    if "format" in schema:
        if str(schema["format"]) not in FORMATS:
            raise RequestError(f"unknown format: {schema['format']!s:.50}")
        patterns.append(FORMATS[schema["format"]])
    for part in (schema, *schema.get("allOf", ())):
        if pattern := str(part.get("pattern", "")):
            patterns.append(_searched(ATOM.findall(pattern)))
    safe = (re.sub(r"\\.|[/\n]|\\", lambda m: ESCAPES.get(m[0], m[0]), p) for p in patterns)
    return f"({' & '.join(f'/{pattern}/' for pattern in safe)})"


def top_level(atoms: list[str]) -> Iterator[int]:
    """Yield the index of each atom of a pattern after which no group is open."""
    depth = 0
    for index, atom in enumerate(atoms):
        depth += atom.startswith("(") - (atom == ")")
        if not depth:
            yield index


def _searched(atoms: list[str], is_inner: bool = False) -> str:
    """A schema's pattern matches anywhere in a string, but for its anchors. A lexeme is whole."""
    bars = [index for index in top_level(atoms) if atoms[index] == "|"]
    ways = []
    for start, end in zip([-1, *bars], [*bars, len(atoms)], strict=True):
        way = atoms[start + 1 : end]
        is_group = way[:2] in (["(", "^"], ["(?:", "^"]) and [*top_level(way)] == [len(way) - 1]
        if is_group and not is_inner:
            ways.append(_searched(way[1:-1], is_inner=True))
            continue
        way = way[1:] if way[:1] in (["^"], [r"\A"]) else ["(?s:.*)", *way]
        way = way[:-1] if way[-1:] in (["$"], [r"\z"], [r"\Z"]) else [*way, "(?s:.*)"]
        ways.append("".join(way))
    return "|".join(ways)


def integer(schema: Json) -> str:
    """Return a lexeme for the whole numbers between a schema's bounds, however large they are."""
    lexemes = {
        "minimum": lambda bound: f"~{_up_to(math.ceil(bound) - 1)}",
        "exclusiveMinimum": lambda bound: f"~{_up_to(math.floor(bound))}",
        "maximum": lambda bound: _up_to(math.floor(bound)),
        "exclusiveMaximum": lambda bound: _up_to(math.ceil(bound) - 1),
    }
    bounds = (schema.get(key, 0) for key in BOUNDS)
    if not all(isinstance(b, int | float) and abs(b) <= LARGEST_INTEGER for b in bounds):
        raise RequestError("a bound must be a number of at most 128 bits")
    limits = (lexemes[key](schema[key]) for key in BOUNDS if key in schema)
    return " & ".join(["/0|-?[1-9][0-9]*/", *limits])


def _up_to(bound: int) -> str:
    """Among whole numbers without leading zeros, these match those that do not exceed the bound."""
    digits = str(bound if bound >= 0 else -bound - 1)
    smaller = [
        f"{digits[:place]}[0-{int(digit) - 1}][0-9]{{{len(digits) - place - 1}}}"
        for place, digit in enumerate(digits)
        if digit != "0"
    ]
    size = "|".join([f"[0-9]{{0,{len(digits) - 1}}}", *smaller, digits])
    return f"/-[0-9]+|{size}/" if bound >= 0 else f"(/-[0-9]+/ & ~/-({size})/)"
