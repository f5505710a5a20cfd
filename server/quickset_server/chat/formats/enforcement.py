"""Compiles a reply's grammar, and finds the keywords that stand in the way."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from quickset_engine.api import Grammar, RequestError, Vocabulary

from ..completion import Completion
from ..conversation import Chat, Json, Tool
from .rules import Rules
from .schemas import BRANCHES, Fault, check_size, closed, relaxed
from .spellings import respelled
from .values import json_rule

SchemaRule = Callable[[Rules, Json], str]
ANY: Json = {"type": "object"}


class Enforcer:
    def __init__(self, vocabulary: Vocabulary, markers: Mapping[str, int]) -> None:
        self._vocabulary = vocabulary
        self._markers = markers

    def answer(self, asked: Chat | Completion) -> Json | None:
        """The schema as it is to be enforced. Alone, since a thought before it can hide a fault."""
        if asked.grammar:
            try:
                self._vocabulary.check(asked.grammar)
            except RequestError as error:
                raise _refusal("the grammar", "response_format", Fault("", str(error))) from error
        if asked.schema is None:
            return None
        schema = respelled(asked.schema)
        if fault := self._fault(schema, json_rule):
            places = self._relaxed(schema, json_rule)[1]
            raise _refusal("the schema", "response_format", *places, fault)
        return closed(schema) if asked.schema_is_strict else schema

    def reply(
        self,
        rule: Callable[[Rules, Sequence[Tool]], str],
        tools: Sequence[Tool],
        arguments: SchemaRule,
    ) -> Grammar:
        """Only a strict tool is refused for its schema. Another loses what cannot be enforced."""

        def compiled(tools: Sequence[Tool]) -> Grammar:
            return self._vocabulary.grammar(self._lark(lambda rules: rule(rules, tools)))

        tools = [_closed(tool) for tool in tools]
        with suppress(RequestError):
            for tool in tools:
                check_size(tool.parameters)
            return compiled(tools)
        # Only now is it worth compiling each tool, to find the one at fault.
        tools = [self._enforceable(tool, arguments) for tool in tools]
        with suppress(RequestError):
            return compiled(tools)
        try:  # together they are too large
            return compiled([t if t.strict else replace(t, parameters=ANY) for t in tools])
        except RequestError as error:
            raise _refusal("the tools", "tools", Fault("", str(error))) from error

    def _enforceable(self, tool: Tool, arguments: SchemaRule) -> Tool:
        if not (fault := self._fault(tool.parameters, arguments)):
            return tool

        def as_property(rules: Rules, part: Json) -> str:
            whole = {"properties": {"value": part}, "$defs": part.get("$defs", {})}
            return arguments(rules, closed(ANY | whole | {"required": ["value"]}))

        schema, places = self._relaxed(tool.parameters, as_property)
        if tool.strict:
            raise _refusal(f"the schema of {tool.name}", "tools", *places, fault)
        plain = {key: schema[key] for key in schema.keys() & {"properties", "$defs", "required"}}
        usable = (s for s in (schema | ANY, plain | ANY) if not self._fault(s, arguments))
        return replace(tool, parameters=next(usable, ANY))

    def _relaxed(self, schema: Json, rule: SchemaRule) -> tuple[Json, list[Fault]]:
        with suppress(RequestError):
            check_size(schema)
            return relaxed(schema, lambda part: self._check(part, rule))
        return schema, []

    def _fault(self, schema: Json, rule: SchemaRule) -> Fault | None:
        try:
            check_size(schema)
            self._check(schema, rule)
        except RequestError as error:
            return Fault("", str(error))
        return None

    def _check(self, schema: Json, rule: SchemaRule) -> None:
        self._vocabulary.check(self._lark(lambda rules: rule(rules, schema)))

    def _lark(self, rule: Callable[[Rules], str]) -> str:
        rules = Rules(self._markers)
        try:
            return rules.grammar(rule(rules))
        except RecursionError as error:
            raise RequestError("it refers to too many definitions") from error


def _closed(tool: Tool) -> Tool:
    """Arguments are an object, and have only the listed properties unless the schema says more."""
    schema = respelled(tool.parameters | {"nullable": False}) | ANY
    if "properties" in schema and not schema.keys() & {*BRANCHES, "$ref"}:
        schema.setdefault("additionalProperties", False)
    return replace(tool, parameters=closed(schema) if tool.strict else schema)


def _refusal(what: str, param: str, fault: Fault, *_: Fault) -> RequestError:
    place = f" at {fault.place:.200}" if fault.place else ""
    return RequestError(f"{what} cannot be enforced{place}: {fault.cause}", param, "invalid_schema")
