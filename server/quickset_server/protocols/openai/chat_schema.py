"""The body of a chat completion request."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from quickset_engine import RequestError, Sampling
from quickset_engine.logprobs import MAX_TOP

from ...chat.conversation import Chat, Json, Settings, Tool, call, decoded, message
from ...http.bodies import Schema
from ..parameters import MAX_MESSAGES, MAX_TOOLS, Common, JsonSchema, ToolName
from ..turns import text_of

TEXTS = "text", "refusal"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class FunctionCall(Schema):
    name: str
    arguments: str | Json = ""


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(lambda parts: text_of(parts, TEXTS))] = ""
    name: str = ""
    refusal: str = ""
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_TOOLS)] = Field([])
    tool_call_id: str = ""
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        return self

    def for_template(self) -> Json:
        return message(
            "system" if self.role == "developer" else self.role,
            self.content or self.refusal,
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=[
                call(c.id, c.function.name, decoded(c.function.arguments)) for c in self.tool_calls
            ],
            tool_call_id=self.tool_call_id,
        )


class Function(Schema):
    name: ToolName
    description: str = ""
    parameters: Json = Field({"type": "object", "properties": {}})
    strict: bool = False


class FunctionTool(Schema):
    type: Literal["function"]
    function: Function


Tools = Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)]


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Tools


class ToolChoice(Schema):
    """The strings are read as objects of that type."""

    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def limits(self) -> Json:
        if self.type == "function" and self.function:
            return {
                "allowed_tools": [self.function.name],
                "must_call": True,
                "parallel_calls": False,
            }
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            names = [tool.function.name for tool in allowed.tools]
            return {"allowed_tools": names, "must_call": allowed.mode == "required"}
        if self.type in ("function", "allowed_tools"):
            raise RequestError(f"tool_choice needs the field {self.type}", "tool_choice")
        return {"tools": []} if self.type == "none" else {"must_call": self.type == "required"}


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @property
    def enforced(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise RequestError("response_format needs the field json_schema", "response_format")
        return self.json_schema.schema_


class Prediction(Schema):
    type: Literal["content"]
    content: Annotated[str, BeforeValidator(lambda parts: text_of(parts, TEXTS, separator=""))]


def typed(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class ChatRequest(Common):
    unsupported = Common.unsupported | {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "store": (False,),
        "echo": (False,),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP)] = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Tools = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field({})
    prediction: Prediction | None = None
    trace: bool = False

    def chat(self) -> Chat:
        functions = (tool.function for tool in self.tools)
        tools = [Tool(f.name, f.description, f.parameters, f.strict) for f in functions]
        calling: Json = {"tools": tools, "parallel_calls": self.parallel_tool_calls}
        return Chat(
            messages=[turn.for_template() for turn in self.messages],
            schema=self.response_format.enforced,
            effort=self.reasoning_effort,
            template_options=self.chat_template_kwargs,
            prediction=self.prediction.content if self.prediction else "",
            **calling | self.tool_choice.limits(),
        )

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.trace and not self.stream:
            raise RequestError("trace needs stream to be true", "trace")
        limit = min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)
        logprobs = self.top_logprobs if self.logprobs else None
        return self._settings(
            "chatcmpl",
            defaults,
            arrival=arrival,
            max_tokens=limit,
            logprobs=logprobs,
            trace=self.trace,
        )
