"""Tiny models with the tags and the kind of chat template that each real family has."""

import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

import tiny

EOS = "<|im_end|>"
THINK = ["<think>", "</think>"]
CALL = ["<tool_call>", "</tool_call>"]

# Like real ones, it fails on null content and on arguments that are not a mapping.
TEMPLATE = """{# HINT #}{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role + "\n" + m.content }}
{%- for call in m.tool_calls %}[{{ call.function.name }}
{%- for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}]
{%- endfor %}<|im_end|>{% endfor %}{{ reasoning_effort }}<|im_start|>assistant
"""
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


class Family(NamedTuple):
    template: str
    tags: list[str]
    specials: list[str]


def _template(hint):
    return TEMPLATE.replace("HINT", hint)


FAMILIES = {
    "hermes": Family(_template("<tool_call> tool_call.name") + SWITCH, THINK + CALL, []),
    "xml": Family(_template("<tool_call>\n<function=") + SWITCH, THINK + CALL, []),
    "llama": Family(_template("ipython"), [], ["<|python_tag|>"]),
    "harmony": Family(
        _template("<|channel|>"),
        [],
        [f"<|{name}|>" for name in ("start", "channel", "message", "constrain", "end", "call")],
    ),
    "glm": Family(_template("<arg_key>"), CALL, ["<arg_key>", "</arg_key>"]),
    "generic": Family(tiny.TEMPLATE, [], []),
    "opened": Family(tiny.TEMPLATE + "<think>\n", THINK, []),
    "no system": Family(
        tiny.TEMPLATE.replace("messages", "messages if m.role != 'system'"), [], []
    ),
    "base": Family(None, [], []),
}


def write_family(folder, name):
    folder, family = Path(tiny.write_model(folder)), FAMILIES[name]
    tiny.write_tokenizer(folder, template=family.template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(family.tags)
    tokenizer.add_special_tokens(family.specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def write_call(name, tool, arguments):
    """A call as the family writes it."""
    as_json = json.dumps(arguments, ensure_ascii=False)
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    match name:
        case "xml":
            inner = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())
            return f"<tool_call>\n<function={tool}>\n{inner}</function>\n</tool_call>"
        case "glm":
            pairs = (f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in texts.items())
            return f"<tool_call>{tool}{''.join(pairs)}</tool_call>"
        case "llama":
            return f'{{"name": "{tool}", "parameters": {as_json}}}'
        case "harmony":
            header = f"<|channel|>commentary to=functions.{tool} <|constrain|>json"
            return f"{header}<|message|>{as_json}<|call|>"
    return f'<tool_call>\n{{"name": "{tool}", "arguments": {as_json}}}\n</tool_call>'
