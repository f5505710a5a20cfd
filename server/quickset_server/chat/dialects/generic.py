"""For a template that knows no tools: they, their calls and their results are plain text."""

from dataclasses import replace

from ..conversation import Chat
from ..formats.format import Format
from ..history import Nudge
from ..probes import ChatProfile
from .prompt import Style
from .tagged import STOP, Tagged

ANSWER = "Now answer in plain words, using this result."
GO_ON = "If another step is left, do it. Otherwise answer in plain words, using this result."


class Generic(Tagged):
    def _style_for(self, model: ChatProfile, chat: Chat, form: Format) -> Style:
        quirks = replace(model.quirks, calls=False, results=False)
        nudge = Nudge(GO_ON if len(chat.tools) > 1 else ANSWER, STOP)
        return replace(super()._style_for(model, chat, form), quirks=quirks, nudge=nudge)
