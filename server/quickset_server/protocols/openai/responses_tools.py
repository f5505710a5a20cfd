"""The tools of a Responses request, each as the plain function that a model can be offered."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...chat.conversation import Json, Tool
from ...http.bodies import Schema
from ..client_tools import OPENAI
from ..hosted import runnable
from ..parameters import MAX_TOOLS, ToolName
from .chat_tools import Custom, Function


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(Custom):
    type: Literal["custom"]


class BuiltInTool(Schema):
    """A tool that the client runs, and whose calls are items of a type of their own."""

    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]
    description: str = ""
    parameters: Json | None = None

    @property
    def name(self) -> str:
        return self.type

    def offered(self, name: str) -> Tool:
        description, parameters = OPENAI[self.type]
        return Tool(name, self.description or description, self.parameters or parameters)


# For each such tool: the field of its call that holds the arguments, and what that always has.
BUILT_IN_CALLS: dict[str, tuple[str, Json]] = {
    "shell_call": ("action", {"commands": []}),
    "local_shell_call": ("action", {"type": "exec", "command": [], "env": {}}),
    "apply_patch_call": ("operation", {"type": "update_file", "path": "", "diff": ""}),
    "tool_search_call": ("arguments", {}),
}

Member = FunctionTool | CustomTool | BuiltInTool


class Namespace(Schema):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]],
        Field(min_length=1, max_length=MAX_TOOLS),
    ]

    def members(self) -> list[Member]:
        """Templates know no groups, so the first member describes this one."""
        first, *others = self.tools
        text = f"{self.description}\n{first.description}".strip()
        return [first.model_copy(update={"description": text}), *others]


def _refuse_unknown(tool: Any) -> Any:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind not in (None, "function", "custom", "namespace", *OPENAI):
        raise ValueError(f"there is no built-in {kind!s:.50} tool here; turn it off in the client")
    return tool


AnyTool = Annotated[
    Member | Namespace, Field(discriminator="type"), BeforeValidator(_refuse_unknown)
]
AnyTools = Annotated[list[AnyTool], Field(max_length=MAX_TOOLS), BeforeValidator(runnable)]


class Named(Schema):
    type: str = ""
    name: str = ""
    namespace: str = ""

    @property
    def full_name(self) -> str:
        return self.type if self.type in OPENAI else full_name(self.namespace, self.name)


class ToolChoice(Named):
    """The strings are read as objects of that type."""

    type: Literal[
        "none", "auto", "required", "function", "custom", "allowed_tools", "shell", "apply_patch"
    ]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Named], BeforeValidator(runnable)] = Field(default=[])

    def limits(self) -> Json:
        if self.type in ("function", "custom", *OPENAI):
            return {"allowed_tools": [self.full_name], "must_call": True, "parallel_calls": False}
        if self.type == "allowed_tools":
            names = [tool.full_name for tool in self.tools]
            return {"allowed_tools": names, "must_call": self.mode == "required"}
        return {"tools": []} if self.type == "none" else {"must_call": self.type == "required"}

    def echo(self) -> str | Json:
        fields = self.model_dump(exclude_unset=True)
        return fields if len(fields) > 1 or self.type in OPENAI else self.type
