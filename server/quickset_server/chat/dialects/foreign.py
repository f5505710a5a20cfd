"""The other formats that mlx-lm has a parser for. Such a call is reported once it is complete."""

from ..conversation import Chat, Tool
from .dialect import Dialect, Traits
from .json_calls import report_calls
from .reader import Parse, Reader
from .rules import Rules


class Foreign(Dialect):
    def __init__(self, model: Traits, chat: Chat) -> None:
        self.opener, self.closer = model.tokenizer.tool_call_start, model.tokenizer.tool_call_end
        super().__init__(model, chat)
        if chat.tools:
            self.markers = model.added  # the parser may need any of them

    def _call_rule(self, rules: Rules, tool: Tool) -> str:
        raise NotImplementedError("a chat whose calls are enforced uses the generic dialect")

    def _parse_call(self, reader: Reader) -> Parse[bool]:
        pieces: list[str] = []
        closers = [self.closer] if self.closer else []
        if not (yield from reader.until(closers, pieces.append)) and closers:
            return False  # cut off, and a lenient parser would drop the last argument
        tools = [tool.for_template() for tool in self.chat.tools]
        try:
            return report_calls(reader, self.model.tokenizer.tool_parser("".join(pieces), tools))
        except Exception:  # the parsers raise what they like
            return False
