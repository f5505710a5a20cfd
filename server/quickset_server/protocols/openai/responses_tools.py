"""The tools of a Responses request, each as the plain function that a model can be offered."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...chat.conversation import Json, Tool, decoded
from ...http.bodies import Schema
from ..parameters import MAX_TOOLS, ToolName
from .chat_schema import Function

INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    text = decoded(arguments).get("input")
    return text if isinstance(text, str) else arguments


class FunctionTool(Function):
    type: Literal["function"]

    def offered(self, name: str) -> Tool:
        return Tool(name, self.description, self.parameters, self.strict)


class InputFormat(Schema):
    syntax: str = ""
    definition: str = ""


class CustomTool(Schema):
    """It takes free text, which models can only write as a function's one argument."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()

    def offered(self, name: str) -> Tool:
        text = f"{self.description}\nPass the whole text as the string `input`."
        if self.format.definition:
            text += f" It follows this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(name, text.lstrip(), INPUT)


Member = FunctionTool | CustomTool


class Namespace(Schema):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[Member, Field(discriminator="type")]],
        Field(min_length=1, max_length=MAX_TOOLS),
    ]

    def members(self) -> list[Member]:
        """Templates know no groups, so the first member describes this one."""
        first, *others = self.tools
        text = f"{self.description}\n{first.description}".strip()
        return [first.model_copy(update={"description": text}), *others]


def _refuse_hosted(tool: Any) -> Any:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind not in (None, "function", "custom", "namespace"):
        raise ValueError(f"there is no built-in {kind!s:.50} tool here; turn it off in the client")
    return tool


AnyTool = Annotated[
    Member | Namespace, Field(discriminator="type"), BeforeValidator(_refuse_hosted)
]


class Named(Schema):
    name: str = ""
    namespace: str = ""

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


class ToolChoice(Named):
    """The strings are read as objects of that type."""

    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Named] = Field(default=[])

    def limits(self) -> Json:
        if self.type in ("function", "custom"):
            return {"allowed_tools": [self.full_name], "must_call": True, "parallel_calls": False}
        if self.type == "allowed_tools":
            names = [tool.full_name for tool in self.tools]
            return {"allowed_tools": names, "must_call": self.mode == "required"}
        return {"tools": []} if self.type == "none" else {"must_call": self.type == "required"}

    def echo(self) -> str | Json:
        fields = self.model_dump(exclude_unset=True)
        return fields if len(fields) > 1 else self.type
