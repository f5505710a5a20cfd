"""Schemas as zod, pydantic and OpenAPI write them hold a reply exactly, in every notation."""

import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from test_formats import BARE, FORMATS, NAME, calls, pairs, written

from quickset_engine import RequestError
from quickset_server.chat.conversation import Tool
from templated import Model, template

INLINE = pairs(f"<parameter={{{{ k }}}}>{BARE}</parameter>")
SOURCES = FORMATS | {
    "inline": calls(f"<tool_call><function={NAME}>{INLINE}</function></tool_call>")
}
UUID = "123e4567-e89b-42d3-a456-426614174000"
BIG = 2**53 + 1
TEXT, NULL, NUMBER = {"type": "string"}, {"type": "null"}, {"type": "number"}


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Fox(pydantic.BaseModel):
    kind: Literal["fox"] = "fox"


def holding(part):
    """An object with the one property `v`, of this schema or this type."""
    if not isinstance(part, dict):
        return pydantic.create_model("Whole", v=(part, ...)).model_json_schema()
    return {"type": "object", "properties": {"v": part}, "required": ["v"]}


def record(names):
    return {"type": "object", "propertyNames": TEXT | names, "additionalProperties": NUMBER}


def between(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


def matching(pattern, **others):
    return TEXT | {"pattern": pattern} | others


# Each with values that it allows, and values that it does not.
CASES = {
    "path": (Path, ["/a b"], []),
    "uuid4": (pydantic.UUID4, [UUID], [UUID.replace("-42", "-12")]),
    "address": (pydantic.IPvAnyAddress, ["10.0.0.1", "fe80::1"], ["10.0.0", "1:2"]),
    "tuple": (tuple[int, str], [[1, "a"]], [[1], ["a", 1], [1, "a", 2]]),
    "set": (set[Colour], [[], ["blue", "red"]], [["red", "red"]]),
    "enum keys": (dict[Colour, int], [{"blue": 1}], [{"green": 1}, {"red": "a"}]),
    "union": (Annotated[Cat | Fox, pydantic.Field(discriminator="kind")], [{"kind": "fox"}], [{}]),
    "record": (record({}), [{"a": 1, "b": 2}], [{"a": "b"}]),
    "some keys": (record({"pattern": "^[a-z]+$", "maxLength": 2}), [{"ab": 1}], [{"abc": 1}]),
    "nullable": ({"type": "integer", "enum": [1], "nullable": True}, [1, None], [2]),
    "nullable union": ({"anyOf": [NUMBER], "nullable": True}, [1.5, None], [True]),
    "optional": ({"anyOf": [{"not": {}}, NUMBER]}, [1], [None]),
    "int64": (between(-(2**63), 2**63 - 1), [-(2**63), 0, 2**63 - 1], [-(2**63) - 1, 2**63]),
    "uint64": (between(0, 2**64 - 1), [0, 2**64 - 1], [-1, 2**64]),
    "narrow": (between(BIG, BIG + 2), [BIG, BIG + 2], [BIG - 1, BIG + 3, 9]),
    "negative": (between(-BIG - 2, -BIG), [-BIG, -BIG - 2], [1 - BIG, -BIG - 3, 0]),
    "float64": (NUMBER | {"minimum": -1.79e308, "maximum": 1.79e308}, [-2.5], [True]),
    "ids": (Literal[BIG, 2**64 - 1, 7], [BIG, 2**64 - 1, 7], [BIG - 1, 2**64]),
    "deep ids": (dict[str, list[Literal[BIG]]], [{"a": [BIG, BIG]}], [{"a": [BIG - 1]}]),
    "own format": (matching(r"^\$.*", format="starts_with"), ["$5"], ["5$"]),
    "dollar": (matching(r"\d\$"), ["5$", "a 5$ b"], ["5"]),
    "backslash": (matching(r"^a\\$"), ["a\\"], ["a\\b"]),
    "anchors": (matching("^a|b$|(^c$)"), ["ax", "xb", "c"], ["xa", "cc"]),
    "both ends": (TEXT | {"allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, ["a-b"], ["a", "b"]),
    "password": (matching(r"^(?=.*\d)(?=.*[A-Z]).{3,}$"), ["1aA"], ["aaA", "1aa", "1A"]),
    "email": (matching(r"^(?!\.)(?!.*\.\.)\S+$", format="email"), ["a@b.c"], [".a@b.c"]),
    "edges": (TEXT, ["\na\n", " a ", "\n", "", "null"], []),
    "counted edges": (TEXT | {"minLength": 3}, ["\na\n", "  a"], ["\na"]),
    "none": (Literal["None", "Low"] | None, ["None", "Low", None], ["High"]),
    "no": (Literal["no", "nullable"] | None, ["no", "nullable", None], ["nul"]),
    "long or null": ({"anyOf": [TEXT | {"minLength": 9}, NULL]}, [None, " null    \n"], [""]),
    "digits": ({"anyOf": [matching(r"^\d$"), between(10, 99)]}, ["5", 50], [100]),
}


@pytest.mark.parametrize("case", CASES)
def test_an_answer(case):
    part, right, wrong = CASES[case]
    model, schema = Model(template()), holding(part)
    for value in [*right, *wrong]:
        rest = model.forbids(json.dumps({"v": value}), schema=schema)
        assert bool(rest) == any(value is other for other in wrong), (value, rest)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["xml", "inline", "quoted"])
def test_a_strict_call(name, case):
    part, right, wrong = CASES[case]
    model, tools = Model(SOURCES[name]), [Tool("f", "", holding(part), strict=True)]
    for value in right:
        reply = written(model, [("f", {"v": value})])
        assert model.read(reply, tools=tools)[2] == [("f", {"v": value})]
        assert model.forbids(reply, tools=tools) == "", value
    for value in wrong:
        assert model.forbids(written(model, [("f", {"v": value})]), tools=tools), value


@pytest.mark.parametrize("name", ["xml", "inline", "keys"])
@pytest.mark.parametrize("string", [{"enum": ["a"]}, {"maxLength": 1}])
def test_however_a_strict_call_may_write_null_it_is_valid(name, string):
    schema = holding({"anyOf": [TEXT | string, NULL]})
    model, tools = Model(SOURCES[name]), [Tool("f", "", schema, strict=True)]
    for null in "null", "None", " null ", "\nnull\n":
        reply = written(model, [("f", {"v": null})])
        if not model.forbids(reply, tools=tools):
            assert model.read(reply, tools=tools)[2] == [("f", {"v": None})]


def test_an_answer_with_exact_numbers_keeps_its_order():
    listed = {key: {"const": BIG} for key in "abcde"}
    schema = {"type": "object", "properties": listed, "required": ["b", "d"]}
    model = Model(template())

    def allows(keys):
        members = ", ".join(f'"{key}": {BIG}' for key in keys)
        return not model.forbids(f"{{{members}}}", schema=schema)

    assert all(map(allows, ["bd", "abd", "bcd", "bde", "abcde", "bdx", "bdexy"]))
    assert not any(map(allows, ["", "b", "d", "db", "bad", "bbd", "bxd", "bdee"]))


@pytest.mark.parametrize(
    "part",
    [
        set[str],
        {"type": "array", "prefixItems": [True] * 4900 + [{"const": BIG}]},
        {"type": "integer", "minimum": 10**4000},
        between(0, BIG) | {"exclusiveMinimum": "a"},
        {"propertyNames": {"format": "email", "minLength": "a"}},
    ],
    ids=["set", "long tuple", "huge", "bound", "length"],
)
def test_what_cannot_be_held_is_refused(part):
    with pytest.raises(RequestError, match="cannot be enforced at #/properties/v"):
        Model(template()).sampler(schema=holding(part))
