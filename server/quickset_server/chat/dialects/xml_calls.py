"""Qwen3-Coder and Qwen 3.5, whose calls have a tag for each parameter.

<tool_call>
<function=save>
<parameter=text>
a string, as it is; any other value in JSON
</parameter>
</function>
</tool_call>
"""

from typing import Any

from pydantic_core import from_json

from quickset_engine import RequestError

from ..conversation import Json, Tool
from .dialect import Dialect
from .json_calls import dumps
from .reader import Parse, Reader
from .rules import Rules, check_size, either

END = "</parameter>"
PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the template prints history
NOTES = {"type", "title", "description", "default", "examples", "$schema"}
DEFINITIONS = {"$defs", "definitions"}
OBJECT = NOTES | DEFINITIONS | {"properties", "required", "additionalProperties"}


class Xml(Dialect):
    def _call_rule(self, rules: Rules, tool: Tool) -> str:
        check_size(schema := tool.parameters)
        properties, required = _properties(schema), schema.get("required", [])
        fits = isinstance(required, list) and all(name in list(properties) for name in required)
        if not fits or schema.keys() - OBJECT or '"$ref": "#"' in dumps(schema):
            raise RequestError("this model's calls can only follow a plain list of properties")
        shared = {key: schema[key] for key in DEFINITIONS & schema.keys()}
        parts = [
            f"({self._parameter_rule(rules, name, part, shared)}){'' if name in required else '?'}"
            for name, part in properties.items()
        ]
        if "properties" not in schema and schema.get("additionalProperties", True) is True:
            parts = [rf'(/<parameter=[^<>\s]+>\n/ {rules.through(END)} "\n")*']
        head, tail = f"\n<function={tool.name}>\n", f"</function>\n{self.closer}"
        return " ".join([rules.literal(head), *parts, rules.literal(tail)])

    def _parameter_rule(self, rules: Rules, name: str, schema: Json, shared: Json) -> str:
        head, tail = rules.literal(f"<parameter={name}>\n"), f"\n{END}\n"
        if not _is_bare(schema):
            return f"{head} {rules.json(schema | shared)} {rules.literal(tail)}"
        if "enum" in schema:
            return f"{head} {either(rules.literal(f'{word}{tail}') for word in schema['enum'])}"
        return rf'{head} {rules.through(END)} "\n"'

    def _parse_call(self, reader: Reader) -> Parse[bool]:
        if not (name := (yield from _parse_tag(reader, "<function="))):
            return False
        reader.start_call(name)
        tools = {tool.name: tool.parameters for tool in self.chat.tools}
        properties, separator = _properties(tools.get(name, {})), ""
        reader.add_arguments("{")
        while key := (yield from _parse_tag(reader, "<parameter=")):
            reader.add_arguments(f"{separator}{dumps(key)}: ")
            separator = ", "
            if not (yield from self._parse_value(reader, properties.get(key, {}))):
                return True
        reader.add_arguments("}")
        reader.in_call = False
        yield from reader.close("</function>")
        return True

    def _parse_value(self, reader: Reader, schema: Json) -> Parse[bool]:
        """A string is streamed, and any other value read whole. False if the reply ends first."""
        while not (reader.rest or reader.ended):
            yield
        reader.at += reader.rest.startswith("\n")
        ends = [f"\n{END}", END]
        if _is_bare(schema) or (schema.get("type") == "string" and not self.chat.is_enforced):
            reader.add_arguments('"')
            ended = yield from reader.until(ends, lambda s: reader.add_arguments(dumps(s)[1:-1]))
            reader.add_arguments('"' if ended else "")
        else:
            pieces: list[str] = []
            ended = yield from reader.until(ends, pieces.append)
            reader.add_arguments(_as_json("".join(pieces), schema))
        yield from reader.accept(END)
        return ended


def _parse_tag(reader: Reader, opening: str) -> Parse[str | None]:
    """The name in the next tag, if it opens like this."""
    start = reader.at
    if (yield from reader.accept(opening)):
        name = yield from reader.read_until(">", "\n")
        if name and name.strip():
            yield from reader.accept(">")
            return name.strip()
    reader.at = start
    return None


def _properties(schema: Json) -> dict[str, Json]:
    properties = schema.get("properties")
    items = properties.items() if isinstance(properties, dict) else ()
    return {
        name: part if isinstance(part, dict) else {} for name, part in items if part is not False
    }


def _is_bare(schema: Json) -> bool:
    """Whether a grammar can enforce this as an unquoted string."""
    words = schema.get("enum", [""])
    listed = isinstance(words, list) and words and all(isinstance(word, str) for word in words)
    return bool(listed) and schema.get("type") == "string" and not schema.keys() - NOTES - {"enum"}


def _as_json(raw: str, schema: Json) -> str:
    """What does not parse, or can only be meant as a string, is kept as one."""
    text = PYTHON.get(raw.strip(), raw.strip())
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return dumps(raw)
    is_textual = all(kind in ("string", "null") for kind in _types(schema))
    return dumps(raw) if is_textual and not isinstance(value, str | None) else text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return [None]
    if isinstance(options := schema.get("anyOf"), list):
        return [kind for option in options for kind in _types(option)]
    return kinds if isinstance(kinds := schema.get("type"), list) else [kinds]
