"""gpt-oss, whose reply is a series of messages, each with a header that names its channel.

<|channel|>analysis<|message|>a thought<|end|>
<|start|>assistant<|channel|>commentary to=functions.save <|constrain|>json<|message|>{}<|call|>
<|start|>assistant<|channel|>final<|message|>the answer<|return|>
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..conversation import Chat, Json, Tool
from ..formats.format import JSON, Format
from ..formats.reader import Parse, Reader
from ..formats.rules import GAP, Rules, either
from ..formats.values import Values
from ..probes import ChatProfile
from ..probes.thoughts import Thinking
from .dialect import Dialect, Thought
from .prompt import Style
from .trigger import Cue, Watch

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END, CALL = "<|message|>", "<|end|>", "<|call|>"
NEXT = f"{END}{START}assistant"
FORM = Format(opener=CHANNEL, head="commentary to=functions.", neck=f" {CONSTRAIN}json{MESSAGE}")
THINKING = Thinking(
    thinks=True,
    opener=f"{CHANNEL}analysis{MESSAGE}",
    closer=NEXT,
    key="thinking",
    levels=("low", "medium", "high"),
)


class Harmony(Dialect):
    stops = (CALL,)  # not every conversion lists it as an end of sequence

    def __init__(self, model: ChatProfile, chat: Chat) -> None:
        style = Style(
            # Its template takes text before a call for a thought.
            quirks=replace(model.quirks, preamble=False, parallel_calls=False),
            thinking=THINKING,
            form=FORM,
            call_start=" to=functions.",
            preamble=f"{CHANNEL}commentary{MESSAGE}{{}}{NEXT}",
        )
        super().__init__(model, chat, style, f"{FORM.text}{NEXT}{CALL}")

    @property
    def thought(self) -> Thought | None:
        if self._prompt.begun:
            return None
        return Thought(THINKING.opener, NEXT, self._prompt.in_thought, [END])

    def _reply_rule(self, rules: Rules, tools: Sequence[Tool], answer: str) -> str:
        thought = f"{rules.through(END)} {rules.literal(f'{START}assistant')}"
        if not self._prompt.in_thought:
            thought = f"({rules.literal(THINKING.opener)} {thought})?"
        ways = [f"{rules.literal(f'final{MESSAGE}')} {answer}"] if answer else []
        if tools:
            ways.append(
                f"{rules.literal(FORM.head)} {self._call(rules, tools, rules.literal(FORM.neck))}"
            )
        return f"{thought} {rules.literal(CHANNEL)} {either(ways)}"

    def _triggered_rule(self, rules: Rules, tools: Sequence[Tool]) -> str:
        channel = f"({rules.literal(CHANNEL)} /commentary|analysis/)?"
        kind = f'" "? ({rules.literal(CONSTRAIN)} " "?)? /json|code/?'
        return '"." ' + self._call(rules, tools, f"{channel} {kind} {rules.literal(MESSAGE)} {GAP}")

    def _call(self, rules: Rules, tools: Sequence[Tool], neck: str) -> str:
        neck = rules.named(neck)
        calls = (f'"{t.name}" {neck} {self._arguments_rule(rules, t.parameters)}' for t in tools)
        return f"{either(calls)} ({rules.literal(CALL)})?"

    def _arguments_rule(self, rules: Rules, schema: Json) -> str:
        return Values(rules, JSON, schema).arguments()

    def _watch(self) -> Watch:
        modes = {
            "header": [Cue(r"to=functions\.", "body", "."), Cue(re.escape(MESSAGE), "body")],
            "body": [Cue(re.escape(END), "header")],
        }
        return Watch.of(
            modes, "body" if self._prompt.in_thought or self._prompt.begun else "header"
        )

    def parse(self, reader: Reader) -> Parse[None]:
        if self._prompt.in_thought or (self._prompt.begun and not self.chat.limits_answer):
            yield from self._parse_text(reader, self._prompt.in_thought)
        names = {tool.name for tool in self.chat.callable_tools}
        while (yield from reader.peek(START, CHANNEL, "to=")):
            if (header := (yield from reader.read_until(MESSAGE))) is None:
                return
            yield from reader.accept(MESSAGE)
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
            channel = header.rpartition(CHANNEL)[2]
            if recipient and recipient[1] in names:
                reader.start_call(recipient[1])
                yield from self._parse_arguments(reader)
            elif channel.startswith("final") and self.chat.limits_answer:
                break  # a tag in one of its strings is no tag
            else:
                yield from self._parse_text(reader, channel.startswith("analysis"))
        yield from reader.until([], reader.say)

    def _parse_text(self, reader: Reader, is_thought: bool) -> Parse[None]:
        reader.is_thinking = is_thought
        yield from reader.until([END], reader.think if is_thought else reader.say)
        reader.is_thinking = False
        yield from reader.close(END)

    def _parse_arguments(self, reader: Reader) -> Parse[None]:
        if (yield from reader.peek("{")):
            reader.in_call = not (yield from reader.json_value(reader.add_arguments))
        yield from reader.until([END], reader.add_arguments)
        yield from reader.close(END)
