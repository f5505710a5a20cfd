"""The tools of a chat request, each as the plain function that a model can be offered."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from quickset_engine.api import RequestError

from ...chat.conversation import Json, Tool, decoded
from ...http.bodies import Schema
from ..hosted import runnable
from ..parameters import MAX_TOOLS, ToolName

INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Function(Schema):
    name: ToolName
    description: str = ""
    parameters: Json = Field({"type": "object", "properties": {}})
    strict: bool = False

    def offered(self, name: str) -> Tool:
        return Tool(name, self.description, self.parameters, self.strict)


class InputGrammar(Schema):
    syntax: str = ""
    definition: str = ""


class InputFormat(InputGrammar):
    grammar: InputGrammar | None = None  # a chat nests what a Responses request has flat


class Custom(Schema):
    """It takes free text, which models can only write as a function's one argument."""

    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()

    def offered(self, name: str) -> Tool:
        text = f"{self.description}\nPass the whole text as the string `input`."
        if (grammar := self.format.grammar or self.format).definition:
            text += f" It follows this {grammar.syntax} grammar:\n{grammar.definition}"
        return Tool(name, text.lstrip(), INPUT)


def custom_input(arguments: str) -> str:
    text = decoded(arguments).get("input")
    return text if isinstance(text, str) else arguments


class ChatTool(Schema):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def offered(self, param: str = "tools") -> Tool:
        if not (tool := self.custom if self.type == "custom" else self.function):
            raise RequestError(f"{param} of type {self.type} needs the field {self.type}", param)
        return tool.offered(tool.name)


Tools = Annotated[list[ChatTool], Field(max_length=MAX_TOOLS)]


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Annotated[Tools, BeforeValidator(runnable)]


class ToolChoice(Schema):
    """The strings are read as objects of that type."""

    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None

    def limits(self) -> Json:
        if self.type in ("none", "auto", "required"):
            return {"tools": []} if self.type == "none" else {"must_call": self.type == "required"}
        if not (named := getattr(self, self.type)):
            raise RequestError(f"tool_choice needs the field {self.type}", "tool_choice")
        if isinstance(named, AllowedTools):
            names = [tool.offered("tool_choice").name for tool in named.tools]
            return {"allowed_tools": names, "must_call": named.mode == "required"}
        return {"allowed_tools": [named.name], "must_call": True, "parallel_calls": False}


def typed(choice: Any) -> Any:
    """Mistral's clients write `any` for `required`."""
    return (
        {"type": "required" if choice == "any" else choice} if isinstance(choice, str) else choice
    )
