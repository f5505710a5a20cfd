"""gpt-oss, whose reply is a series of messages, each with a header that names its channel.

<|channel|>analysis<|message|>a thought<|end|>
<|start|>assistant<|channel|>commentary to=functions.save <|constrain|>json<|message|>{}<|call|>
<|start|>assistant<|channel|>final<|message|>the answer<|return|>
"""

import re
from collections.abc import Sequence

from ..conversation import Json, Tool
from .dialect import Dialect
from .reader import Parse, Reader
from .rules import Rules, either

MESSAGE, END = "<|message|>", "<|end|>"
HEADERS = "<|start|>", "<|channel|>", "to="
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Harmony(Dialect):
    opener, closer = "<|channel|>", "<|call|>"
    other_tags = "<|start|>", "<|constrain|>", MESSAGE, END
    stops = (closer,)  # not every conversion lists it as an end of sequence

    def messages(self) -> Sequence[Json]:
        """Its template shows one call per message, with a thought or text but not both."""
        messages = []
        for turn in self.chat.messages:
            if thought := not turn["content"] and turn.get("reasoning_content"):
                turn = turn | {"thinking": thought}
            first, *others = turn.get("tool_calls", [None])
            messages.append(turn | {"tool_calls": [first]} if first else turn)
            messages += [{"role": "assistant", "content": "", "tool_calls": [c]} for c in others]
        return messages

    def _effort_options(self, effort: str) -> Json:
        return {"reasoning_effort": EFFORTS.get(effort, effort)}

    def _reply_rule(self, rules: Rules) -> str:
        channel, turn = rules.literal(self.opener), rules.literal("<|start|>assistant")
        thought = f"{rules.literal(f'analysis{MESSAGE}')} {rules.through(END)} {turn} {channel}"
        endings = [self._any_call_rule(rules)] if self.chat.tools else []
        if not self.chat.must_call:
            endings.append(f"{rules.literal(f'final{MESSAGE}')} {self._answer_rule(rules)}")
        return f"{channel} ({thought})? {either(endings)}"

    def _call_rule(self, rules: Rules, tool: Tool) -> str:
        header = rules.literal(f"commentary to=functions.{tool.name} <|constrain|>json{MESSAGE}")
        return f"{header} {rules.json(tool.parameters)} ({rules.literal(self.closer)})?"

    def parse(self, reader: Reader) -> Parse[None]:
        while (yield from reader.peek(*HEADERS)):
            if (header := (yield from reader.read_until(MESSAGE))) is None:
                return
            yield from reader.accept(MESSAGE)
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
            if recipient and self.chat.tools:
                reader.start_call(recipient[1])
                yield from self._parse_call(reader)
            elif "final" in header and self.chat.schema is not None:
                break  # a tag in one of its strings is no tag
            else:
                reader.is_thinking = "analysis" in header
                yield from reader.until([END], reader.think if reader.is_thinking else reader.say)
                reader.is_thinking = False
            yield from reader.close(END)
        yield from reader.until([], reader.say)

    def _parse_call(self, reader: Reader) -> Parse[bool]:
        if (yield from reader.peek("{")):
            reader.in_call = not (yield from reader.json_value(reader.add_arguments))
        yield from reader.until([END], reader.add_arguments)
        return True
