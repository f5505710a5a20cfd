"""Each way to write a call is learnt from a template, read exactly, and enforced."""

import jsonschema
import numpy as np
import pytest

from quickset_engine import RequestError
from quickset_server.chat.conversation import Tool, call, message
from quickset_server.chat.dialects import Reader
from quickset_server.chat.events import Arguments
from templated import TOOLS, USER, Model, template

NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"
OBJECT = f'{{"name": "{NAME}", "arguments": {JSON}}}'
QUOTED = """{% macro q(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, w in v.items() %}{{ k }}:{{ q(w) }}{{ "," * (not loop.last) }}{% endfor %}}
{%- elif v is sequence %}[{% for w in v %}{{ q(w) }}{{ "," * (not loop.last) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def each(item, over, separator):
    return f"{{% for {over} %}}{item}{{{{ {separator!r} * (not loop.last) }}}}{{% endfor %}}"


def pairs(pair, separator=""):
    return each(pair, "k, v in c.function.arguments.items()", separator)


def calls(one, separator="", opening="", closing=""):
    inner = opening + each(one, "c in m.tool_calls", separator) + closing
    return template(
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{inner}{{% endif %}}", QUOTED + TOOLS
    )


def tagged(pair):
    return calls(f'<invoke name="{NAME}">{pairs(pair)}</invoke>', "", "<own:calls>", "</own:calls>")


XML = pairs(f"<parameter={{{{ k }}}}>\n{BARE}\n</parameter>\n")
KEYS = pairs(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{BARE}</arg_value>")
IS_STRING = "{{ (v is string) | tojson }}"
FORMATS = {
    "object": calls(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n"),
    "list": calls(OBJECT, ", ", "<CALLS>[", "]</CALLS>"),
    "name first": calls(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id[-9:] }}}}[ARGS]{JSON}"),
    "numbered": calls(
        f"<|begin|>functions.{NAME}:{{{{ loop.index0 }}}}<|arguments|>{JSON}<|done|>",
        opening="<|calls|>",
        closing="<|over|>",
    ),
    "xml": calls(f"<tool_call>\n<function={NAME}>\n{XML}</function>\n</tool_call>", "\n"),
    "keys": calls(f"<tool_call>{NAME}{KEYS}</tool_call>"),
    "attributes": tagged(f'<parameter name="{{{{ k }}}}">{BARE}</parameter>'),
    "typed": tagged(f'<~ML~value name="{{{{ k }}}}" string="{IS_STRING}">{BARE}</~ML~value>'),
    "quoted": calls(f"<|tool_call>call:{NAME}{{{{ q(c.function.arguments) }}}}<tool_call|>"),
    "python": calls(
        NAME + "(" + pairs("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")",
        *(", ", "<|start|>[", "]<|stop|>"),
    ),
}
every_format = pytest.mark.parametrize("name", FORMATS)

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "version": {"$ref": "#/$defs/Version"},
        "city": {"type": ["string", "null"]},
        "note": {"anyOf": [{"type": "string", "minLength": 1}, {"type": "null"}]},
        "count": {"type": "integer", "minimum": 1, "maximum": 50},
        "tree": {"$ref": "#/$defs/Tree"},
    },
    "required": ["version"],
    "$defs": {
        "Version": {"type": "string", "enum": ["3.9", "3.10"]},
        "Tree": {
            "type": "object",
            "properties": {
                "id": {"type": "string", "pattern": r"^[a-c]/\d{2}$"},
                "ok": {"type": "boolean"},
                "kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 2},
            },
        },
    },
}
SAVE = [Tool("save", "", SCHEMA, strict=True), Tool("save_all", "", {"properties": {}})]
CALLS = [
    ("save", {"code": "    x = '🦊' <b> \"\\ }\n", "version": "3.10", "city": "Paris"}),
    ("save_all", {}),
    ("save", {"count": 12, "city": None, "note": "12", "version": "3.9"}),
    ("save", {"version": "3.9", "tree": {"ok": True, "kids": [{}, {"ok": False, "kids": []}]}}),
]


def written(model, made):
    """As the template shows them."""
    turn = message("assistant", "", tool_calls=[call("a1b2c3d4e", *each) for each in made])
    prompt = model.profile.template.probe([USER, turn], opens_reply=False)
    return prompt.partition("assistant\n")[2].removesuffix("<|im_end|>")


@every_format
def test_calls_are_read_exactly_and_allowed(name):
    model = Model(FORMATS[name])
    reply = written(model, CALLS)
    assert model.read(f"On it.\n{reply}", tools=SAVE) == ("", "On it.", CALLS)
    assert model.forbids(f"On it.\n{reply}", tools=SAVE) == ""
    assert model.forbids(reply, tools=SAVE, must_call=True) == ""


@every_format
@pytest.mark.parametrize(
    "wrong",
    [
        ("load", {}),
        ("save", {}),
        ("save", {"version": "4"}),
        ("save", {"version": "3.9", "count": 99}),
        ("save", {"version": "3.9", "more": 1}),
        ("save", {"version": "3.9", "tree": {"more": 1}}),
    ],
)
def test_a_wrong_call_is_forbidden(name, wrong):
    model = Model(FORMATS[name])
    assert model.forbids("Well. " + written(model, [wrong]), tools=SAVE)


@every_format
@pytest.mark.parametrize("fields", [{}, {"must_call": True}, {"schema": {"type": "object"}}])
def test_white_space_after_a_call_does_not_force_another(name, fields):
    model = Model(FORMATS[name])
    for space in " ", "\n", "\n\n":
        reply = written(model, CALLS[1:2]) + space
        assert model.forbids(reply, tools=SAVE, **fields) == ""
        assert model.read(reply, tools=SAVE, **fields) == ("", "", CALLS[1:2])


@every_format
def test_a_thought_can_be_closed_after_a_call_in_it(name):
    model = Model(FORMATS[name], "<think></think>")
    reply = f"<think>Hm.\n{written(model, CALLS[1:2])}\n</think>\n"
    assert model.forbids(reply, tools=SAVE) == ""
    assert model.read(reply, tools=SAVE) == ("Hm.", "", CALLS[1:2])


@every_format
def test_whatever_the_grammar_allows_is_a_valid_call(name):
    model, rng = Model(FORMATS[name]), np.random.default_rng(0)
    tokenizer = model.tokenizer
    # A string that is written as it is ends only at its tag, so pieces of calls are offered.
    usual = tokenizer.encode(written(model, CALLS))
    for _ in range(15):
        sampler = model.sampler(tools=SAVE[:1], must_call=True, parallel_calls=False)
        tokens, at = [], 0
        while tokenizer.eos_token_id not in tokens:
            allowed = sampler.guide.allowed(())
            places = [i for i, token in enumerate(usual) if allowed[token]]
            is_smooth = at + 1 in places and rng.random() < 0.95
            at = at + 1 if is_smooth else rng.choice(places or [-1])
            is_odd = not places or rng.random() < 0.02
            tokens.append(int(rng.choice(np.flatnonzero(allowed))) if is_odd else usual[at])
            sampler.advance(tokens[-1:])
        reply = tokenizer.decode(tokens[:-1])
        _, text, [(called, arguments)] = model.read(reply, tools=SAVE)
        assert (text, called) == ("", "save"), reply
        jsonschema.validate(arguments, SCHEMA | {"additionalProperties": False})


@every_format
def test_a_string_is_streamed(name):
    model = Model(FORMATS[name])
    reply = written(model, [("save", {"city": "x" * 20})]).partition("x" * 15)
    reader = Reader(model.start(tools=SAVE)[0].parse)
    pieces = [e.text for e in reader.feed(reply[0] + reply[1]) if isinstance(e, Arguments)]
    assert "".join(pieces) == '{"city": "' + "x" * 15


@every_format
def test_only_a_hard_keyword_is_dropped(name):
    model = Model(FORMATS[name])
    mail = {"type": "string", "pattern": r"^(?!\.)\S+@\S+$", "maxLength": 5}
    tags = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    schema = {"properties": {"mail": mail, "tags": tags}, "required": ["mail"]}
    tools = [Tool("send", "", schema)]
    for arguments, is_valid in [
        ({"mail": "plain", "tags": [1, 1]}, True),
        ({"mail": "too long"}, False),
        ({"mail": "a@b", "tags": ["a"]}, False),
        ({"tags": []}, False),
    ]:
        assert bool(model.forbids(written(model, [("send", arguments)]), tools=tools)) != is_valid
    for fields in {"tools": [Tool("send", "", schema, strict=True)]}, {"schema": schema}:
        with pytest.raises(RequestError, match=r"#/properties/mail/pattern: look-around"):
            model.sampler(**fields)


def test_a_strict_schema_is_closed():
    model, reply = Model(template()), '{"pet": {"name": "Bo", "age": 3}}'
    schema = {"properties": {"pet": {"type": "object", "properties": {"name": {}}}}}
    assert not model.forbids(reply, schema=schema)
    assert model.forbids(reply, schema=schema, schema_is_strict=True).startswith(', "age"')


@pytest.mark.parametrize(
    ("reply", "thought", "text", "is_call"),
    [
        ("<think>Look.\nCALL", "Look.", "", True),
        ("<think>CALL", "", "", True),
        ("<think>Use <tool_call> tags?</think>No.", "Use <tool_call> tags?", "No.", False),
        ("CALL\nDone.", "", "Done.", True),
        ("So:\n<function=save_all>\n</function>", "", "So:", True),
        ("<function=save_all>\n</function>\n</tool_call>", "", "", True),
        ("<function=other>", "", None, False),
        ('{"name": "save_all", "arguments": {}}', "", "", True),
        ('<think>Hm</think>```json\n{"name":"save_all","parameters":{}}\n```', "Hm", "", True),
        ('[{"name": "save_all", "arguments": {}}]', "", "", True),
        ('<tools>\n{"name": "save_all", "arguments": {}}\n</tools>', "", "", True),
        ('[{"name": "save_all", "arguments": {}}, {"name": "Bo"}]', "", None, False),
        ('{"name": "save_all", "arguments": {}} would do.', "", None, False),
        ('{"name": "Bo", "arguments": {}}', "", None, False),
    ],
)
def test_what_is_a_call(reply, thought, text, is_call):
    model = Model(FORMATS["xml"], "<think></think>")
    reply = reply.replace("CALL", written(model, CALLS[1:2]))
    expected = thought, reply if text is None else text, CALLS[1:2] * is_call
    assert (model.read(reply, tools=SAVE), model.forbids(reply, tools=SAVE)) == (expected, "")


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Look.\n<tool_call>\n<function=load>",
        "<function=save>\n</function>",
        '{"name": "save", "arguments": {}}',
    ],
)
def test_a_call_is_held_however_it_opens(reply):
    assert Model(FORMATS["xml"], "<think></think>").forbids(reply, tools=SAVE)


@pytest.mark.parametrize("opener", ["<|tool_call|>", "<tool_call>"])
@pytest.mark.parametrize("fields", [{}, {"must_call": True}])
def test_an_opener_that_is_spelled_without_its_bars(opener, fields):
    """As Granite 3.1 writes it."""
    model = Model(template(before=TOOLS + "{% if tools %}Use <|tool_call|>.{% endif %}"))
    one = '{"name": "save_all", "arguments": {}}'
    reply = f"{opener}[{one}, {one}]"
    assert model.read(reply, tools=SAVE, **fields) == ("", "", CALLS[1:2] * 2)
    assert model.forbids(reply, tools=SAVE, **fields) == ""
    bare = reply.removeprefix(opener)
    assert model.read(bare, tools=SAVE[1:])[2] == CALLS[1:2] * 2
    assert model.read(bare, tools=SAVE[1:], parallel_calls=False)[2] == []
    assert model.forbids(reply.replace("_all", "_some"), tools=SAVE, **fields).startswith("some")


def test_harmony_calls_only_what_is_offered():
    model = Model(
        "{# <|channel|> #}" + template(), "<|start|><|message|><|constrain|><|end|><|call|>"
    )
    stray = "<|channel|>commentary to=assistant<|channel|>final<|message|>to=functions.x"
    assert model.read(stray, tools=SAVE) == ("", "to=functions.x", [])
    early = " to=functions.save_all<|channel|>commentary json<|message|>{}"
    assert model.read(early, tools=SAVE)[2] == CALLS[1:2]
    assert model.forbids(stray, tools=SAVE) == model.forbids(early, tools=SAVE) == ""
    assert model.forbids(early.replace("_all", ""), tools=SAVE).startswith("}")


@pytest.mark.parametrize("tags", [("[THINK]", "[/THINK]"), ("<own:ponder>", "</own:ponder>")])
def test_the_tags_of_a_thought_are_learnt(tags):
    thought = "{}{{{{ m.reasoning_content }}}}{}".format(*tags)
    model = Model(
        template(f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content }}}}")
    )
    assert model.read("{}Hm.{}Yes.".format(*tags)) == ("Hm.", "Yes.", [])


def test_a_grammar_binds_from_the_end_of_the_thought():
    model, lark = (
        Model(template(reply="<think>\n{# </think> #}")),
        'start: TEXT\nTEXT: "yes" | "no"',
    )
    assert model.forbids("Maybe.</think>\nyes", grammar=lark) == ""
    assert model.forbids("Maybe.</think>\nnot", grammar=lark).startswith("t")
