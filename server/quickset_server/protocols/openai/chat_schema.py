"""The body of a chat completion request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from quickset_engine.api import MAX_TOP, RequestError, Sampling

from ...chat.conversation import Chat, Json, Settings
from ...http.bodies import Schema
from ..parameters import MAX_MESSAGES, Effort, MaxTokens, Thinking, TokenCount
from ..turns import text_of, unbilled
from .chat_messages import TEXTS, Message
from .chat_tools import ToolChoice, Tools, typed
from .constraints import Constrained
from .formats import DescribedFormat


class Reasoning(Schema):
    """As OpenRouter's clients ask."""

    effort: Effort | None = None
    enabled: bool = True
    max_tokens: TokenCount = None


def _reasoning(value: Any) -> Any:
    return {"enabled": value} if isinstance(value, bool) else value


def _thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


class Prediction(Schema):
    type: Literal["content"]
    content: Annotated[str, BeforeValidator(lambda parts: text_of(parts, TEXTS, separator=""))]


class ChatRequest(Constrained):
    unsupported = Constrained.unsupported | {
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "echo": (False,),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: MaxTokens = None
    max_completion_tokens: MaxTokens = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP)] = 0
    tools: Tools = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning: Annotated[Reasoning, BeforeValidator(_reasoning)] = Reasoning()
    thinking: Annotated[Thinking | None, BeforeValidator(_thinking)] = None
    response_format: DescribedFormat = DescribedFormat(type="text")
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    prediction: Prediction | None = None
    trace: bool = False

    def chat(self) -> Chat:
        tools = [tool.offered() for tool in self.tools]
        calling: Json = {"tools": tools, "parallel_calls": self.parallel_tool_calls}
        if not (messages := [*unbilled(turn.for_template() for turn in self.messages)]):
            raise RequestError("messages: none has any content", "messages")
        return Chat(
            messages=messages,
            effort=self._effort(self._own_effort()),
            continues=self._continues(),
            template_options=self.chat_template_kwargs,
            prediction=self.prediction.content if self.prediction else "",
            **calling | self.tool_choice.limits() | self.demand(),
        )

    def _own_effort(self) -> str | None:
        if not self.reasoning.enabled or (self.thinking and self.thinking.type == "disabled"):
            return "none"
        implied = "medium" if self.thinking or self.reasoning.model_fields_set else None
        return self.reasoning_effort or self.reasoning.effort or implied

    def _continues(self) -> bool:
        last = self.messages[-1]
        continues = self.continue_final_message or last.prefix
        if continues and (last.role != "assistant" or last.tool_calls):
            problem = "only an assistant message without tool_calls can be continued"
            raise RequestError(problem, "continue_final_message")
        if self.add_generation_prompt == continues:
            problem = "add_generation_prompt must be the opposite of continue_final_message"
            raise RequestError(problem, "add_generation_prompt")
        return continues

    def settings(self, defaults: Sampling, arrival: float) -> Settings:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.trace and not self.stream:
            raise RequestError("trace needs stream to be true", "trace")
        limit = min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)
        logprobs = self.top_logprobs if self.logprobs else None
        return self._settings(
            "chatcmpl-",
            defaults,
            self.thinking.budget_tokens if self.thinking else self.reasoning.max_tokens,
            arrival=arrival,
            max_tokens=limit,
            logprobs=logprobs,
            trace=self.trace,
        )
