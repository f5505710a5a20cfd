"""For a template that knows no tools: they, their calls and their results are plain text."""

from dataclasses import replace

from ..conversation import Chat
from ..formats.format import Format
from ..history import Nudge
from ..probes import ChatProfile
from .prompt import Style
from .tagged import ASK, STOP, Tagged

# It says nothing of the answer's form, which is the caller's to decide. Small models are sensitive
# to its wording, so run benchmarks/tool_loop.py after any change.
GO_ON = f"If another step is left, do it. Otherwise {ASK}"


class Generic(Tagged):
    def _style_for(self, model: ChatProfile, chat: Chat, form: Format) -> Style:
        quirks = replace(model.quirks, calls=False, results=False)
        nudge = Nudge(GO_ON, STOP)
        return replace(super()._style_for(model, chat, form), quirks=quirks, nudge=nudge)
