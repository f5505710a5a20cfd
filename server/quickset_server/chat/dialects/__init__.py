"""The formats in which models write thoughts and tool calls, and which one a model uses."""

from ..conversation import Chat
from .dialect import Dialect, Traits
from .foreign import Foreign
from .harmony import Harmony
from .json_calls import Generic, Hermes, Llama
from .reader import Reader
from .xml_calls import Xml

__all__ = ["Dialect", "Reader", "Traits", "dialect_for"]


def dialect_for(model: Traits, chat: Chat) -> Dialect:
    parser = model.tokenizer.tool_parser  # mlx-lm's guess
    family = parser.__module__.rpartition(".")[2] if parser else None
    if "<|channel|>" in model.template:
        return Harmony(model, chat)
    if family == "qwen3_coder":
        return Xml(model, chat)
    if family not in (None, "json_tools"):
        return (Generic if chat.tools and chat.is_enforced else Foreign)(model, chat)
    if "tools" in model.template and "<tool_call>" in model.template:
        return Hermes(model, chat)
    if "tools" in model.template and "ipython" in model.template:
        return Llama(model, chat)
    return Generic(model, chat)
