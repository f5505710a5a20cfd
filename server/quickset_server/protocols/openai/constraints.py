"""The ways in which OpenAI's, llama.cpp's and vLLM's clients say what a reply must match."""

import re
from typing import Annotated, Any, Literal

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import ASTNode, GrammarParser, resolve
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json, to_json

from quickset_engine.api import RequestError, one_line

from ...chat.conversation import Json
from ...http.bodies import Schema
from ..parameters import Common, JsonSchema

MAX_GRAMMAR = 100_000  # characters
MAX_RULES = 1000
# Of all rules, summed. llguidance recurses through them, and a full stack ends the process.
MAX_DEPTH = 3000
MAX_OPTIONS = 10_000


def _from_gbnf(gbnf: str) -> str:
    if not gbnf.strip():
        return ""
    try:
        rules = GrammarParser().parse(re.sub(r"\\u([0-9a-fA-F]{4})|\\.", _unescaped, gbnf))
        if len(rules) > MAX_RULES:
            raise ValueError(f"it has more than {MAX_RULES} rules")
        resolve(rules)
        if sum(_depth(rule.alternatives) for rule in rules.values()) > MAX_DEPTH:
            raise ValueError("its rules are too many for how deeply they nest")
        start = rules.pop("start")
        # Lexemes are greedy, so `word "s"` could never end. As a single lexeme it is exact.
        head = "start: WHOLE_\nWHOLE_" if start.alternatives.is_terminal() else "start"
        return "\n".join([f"{head}: {start.alternatives.top_str()}", *map(str, rules.values())])
    except Exception as error:  # the converter raises no narrower kind
        raise ValueError(f"cannot be read as GBNF: {one_line(error)}") from error


def _depth(node: ASTNode) -> int:
    return 1 + max(map(_depth, node.children()), default=0)


def _unescaped(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of a code point."""
    if not escape[1]:
        return escape[0]
    return f"\\x{code:02x}" if (code := int(escape[1], 16)) < 256 else chr(code)


def _from_regex(regex: str) -> str:
    return regex and f"start: /{regex_to_lark(regex)}/"


def _from_options(options: list[str]) -> str:
    literals = " | ".join(to_json(text).decode() for text in options)
    return literals and f"start: CHOICE\nCHOICE: {literals}"


def _parsed(schema: Any) -> Any:
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


class Format(Schema):
    """The schema may stand in `json_schema`, as OpenAI's chats have it, or beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool = False

    def demand(self, param: str) -> Json:
        """As fields of a `Chat`."""
        if self.type == "text":
            return {}
        given = self.json_schema or self
        if given.schema_ is None and self.type == "json_schema":
            raise RequestError(f"{param} needs the field json_schema or schema", param)
        schema = {"type": "object"} if given.schema_ is None else given.schema_
        return {"schema": schema, "schema_is_strict": given.strict}


AnySchema = Annotated[Json | None, BeforeValidator(_parsed)]
Gbnf = Annotated[str, Field(max_length=MAX_GRAMMAR), AfterValidator(_from_gbnf)]
Regex = Annotated[str, Field(max_length=MAX_GRAMMAR), AfterValidator(_from_regex)]
Options = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=MAX_OPTIONS)]


class StructuredOutputs(Schema):
    """`grammar` and `regex` hold Lark once they are read."""

    json_: AnySchema = Field(default=None, alias="json")
    json_object: bool = False
    grammar: Gbnf = ""
    regex: Regex = ""
    choice: Options = Field(default=[])
    structural_tag: None = None

    def demands(self) -> list[Json]:
        schemas = [self.json_, {"type": "object"} if self.json_object else None]
        return _demands(schemas, [self.grammar, self.regex, _from_options(self.choice)])


def _demands(schemas: list[Json | None], grammars: list[str]) -> list[Json]:
    by_schema: list[Json] = [{"schema": schema} for schema in schemas if schema is not None]
    return by_schema + [{"grammar": lark} for lark in grammars if lark]


class Constrained(Common):
    spellings = Common.spellings | {"n_predict": "max_tokens"}

    response_format: Format = Format(type="text")
    json_schema: AnySchema = None
    grammar: Gbnf = ""
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: AnySchema = None
    guided_grammar: Gbnf = ""
    guided_regex: Regex = ""
    guided_choice: Options = Field([])

    def demand(self) -> Json:
        """As fields of a `Chat` or a `Completion`."""
        grammars = [self.grammar, self.guided_grammar, self.guided_regex]
        demands = [
            *filter(None, [self.response_format.demand("response_format")]),
            *self.structured_outputs.demands(),
            *_demands(
                [self.json_schema, self.guided_json], [*grammars, _from_options(self.guided_choice)]
            ),
        ]
        if len({to_json([d.get("schema"), d.get("grammar")]) for d in demands}) > 1:
            problem = "give only one of response_format, a schema, a grammar, a regex and choices"
            raise RequestError(problem, "response_format")
        return demands[0] if demands else {}
