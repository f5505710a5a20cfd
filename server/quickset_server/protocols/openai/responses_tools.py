"""The tools of a Responses request, each as the plain function that a model can be offered."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...chat.conversation import Json
from ...http.bodies import Schema
from ..parameters import MAX_TOOLS, ToolName
from .chat_tools import Custom, Function


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(Custom):
    type: Literal["custom"]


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
