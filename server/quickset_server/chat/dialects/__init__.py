"""How one chat is put to a model, held to its tools and schema, and read back."""

from ..conversation import Chat
from ..formats.reader import Reader
from ..probes import ChatProfile
from .dialect import Dialect
from .generic import Generic
from .harmony import Harmony
from .tagged import Tagged


def dialect_for(model: ChatProfile, chat: Chat) -> Dialect:
    if model.is_harmony:
        return Harmony(model, chat)
    return Tagged(model, chat) if model.format else Generic(model, chat)
