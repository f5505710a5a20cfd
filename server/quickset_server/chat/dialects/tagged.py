"""Nearly every model's reply: a thought, then text, then calls in the model's `Format`."""

import re
from collections.abc import Sequence

from ..conversation import Chat, Json, Tool, call
from ..formats.calls import Calls
from ..formats.format import JSON, Format
from ..formats.reader import Parse, Reader
from ..formats.rules import GAP, SPACE, TEXT, Rules, either
from ..formats.values import Values
from ..history import Nudge
from ..probes import ChatProfile
from ..probes.known import HERMES
from .dialect import Dialect, Thought
from .prompt import Style
from .trigger import Cue, Watch
from .untagged import parse_untagged, untagged

INSTRUCTIONS = """You can use these tools:
{tools}

To use one, reply in exactly this form, once for each call:
{example}
If no tool is needed, answer as usual."""
ASK = "answer directly, without a tool call, from what this result says."
STOP = f"You have this result already. Call again only if you were told to. Otherwise {ASK}"
EXAMPLE = call("a1b2c3d4e", "the tool's name", {"a parameter": "its value"})


class Tagged(Dialect):
    def __init__(self, model: ChatProfile, chat: Chat) -> None:
        self._form = form = model.format or HERMES
        self._thinking = thinking = model.thinking
        self._names = "|".join(re.escape(tool.name) for tool in chat.callable_tools)
        self._untagged = untagged(self._names, not form.needs_opener)
        self._calls = Calls(form, chat.callable_tools)
        self.stops = [form.stop] if form.stop and chat.tools else []
        tags = f"{thinking.opener} {thinking.closer} {form.text if chat.tools else form.opener}"
        super().__init__(model, chat, self._style_for(model, chat, form), tags)

    def _style_for(self, model: ChatProfile, chat: Chat, form: Format) -> Style:
        thinking = model.thinking
        own = [tag for tag in model.tags if tag in form.text and tag not in model.plain + form.stop]
        instructions = INSTRUCTIONS.replace("{example}", form.write([EXAMPLE]))
        return Style(
            quirks=model.quirks,
            thinking=thinking,
            form=form,
            call_start=form.opener if form.needs_opener else form.head,
            own_tags=" ".join([thinking.opener, thinking.closer, *own]),
            instructions="" if model.format and model.shows_tools else instructions,
            # A template that shows no calls belongs to a model with little practice at loops.
            nudge=Nudge(after_repeat="" if model.quirks.calls else STOP),
        )

    @property
    def thought(self) -> Thought | None:
        if not (self._prompt.in_thought or self._prompt.may_think):
            return None
        ends = self._form.openers if self.chat.tools else []
        return Thought(self._thinking.opener, self._thinking.closer, self._prompt.in_thought, ends)

    # The grammar

    def _reply_rule(self, rules: Rules, tools: Sequence[Tool], answer: str) -> str:
        thought = rules.through(self._thinking.closer)
        if not self._prompt.in_thought:
            opener = rules.literal(self._thinking.opener)
            thought = f"({opener} {thought})?" if self._prompt.may_think else ""
        ways = [answer] if answer else []
        if tools:
            # Only the opener tells a call from an answer in JSON.
            optional = "" if self._form.needs_opener or answer else "?"
            calls = self._calls_rule(rules, tools, self._form.head)
            opener = either(map(rules.literal, self._form.openers))
            ways.append(f"{opener}{optional} {calls} {self._end(rules)}")
        return f"{thought} {SPACE if thought else ''} {either(ways)}"

    def _triggered_rule(self, rules: Rules, tools: Sequence[Tool]) -> str:
        """The lead tells the start: A in the answer, T in a thought, J as JSON, N by name."""
        form, end = self._form, self._end(rules)
        calls, after = self._calls_rule(rules, tools, form.head), end
        if self.chat.parallel_calls and form.joint:
            more = rules.named(f"{either(map(rules.through, form.openers))} {calls}")
            after = rules.named(f"{more}* {TEXT} {self._stop(rules)}")
        plain = either(
            f'"{tool.name}:" {GAP} {Values(rules, JSON, tool.parameters).arguments()}'
            for tool in tools
        )
        # A model seldom ends its turn inside a thought. Unable to close it, it would call for ever.
        leave = f"({SPACE} {rules.literal(self._thinking.closer)})?"
        ways = [f'"A" {calls} {after}', f'"T" {calls} {leave} {end}']
        ways.append(f'"J" {plain} {GAP} "}}" {TEXT if form.needs_opener else SPACE}')
        if form.inner_tag:
            first, *rest = form.closing.split() or [""]
            closing = f"{rules.piece(first)} ({GAP} {rules.piece(' '.join(rest))})?"
            ways.append(f'"N" {self._call_rule(rules, tools)} {GAP} {closing} {end}')
        return either(ways)

    def _watch(self) -> Watch:
        opener, thinking = f"(?:{'|'.join(map(re.escape, self._form.openers))})", self._thinking
        later = [Cue(opener, "later", "A")]
        if inner := re.escape(self._form.inner_tag):
            later.append(Cue(rf"{inner}((?:{self._names})[>\"])", "later", r"N\1"))
        answer = [*later, Cue(r"\A" + self._untagged, "later", r"J\1:")]
        modes = {
            "start": [*answer, Cue(rf"\A\s*{re.escape(thinking.opener)}", "thought")],
            "thought": [
                Cue(re.escape(thinking.closer), "answer"),
                Cue(rf"(?:\A\s*|\n){opener}", "later", "T"),
            ],
            "answer": answer,
            "later": later,
        }
        prompt = self._prompt
        return Watch.of(
            modes, "thought" if prompt.in_thought else "later" if prompt.begun else "start"
        )

    def _calls_rule(self, rules: Rules, tools: Sequence[Tool], head: str) -> str:
        form = self._form

        def calls() -> str:
            one = self._call_rule(rules, tools)
            is_repeated = self.chat.parallel_calls and form.joint
            others = f"({rules.piece(form.joint)} {one})*" if is_repeated else ""
            return f"{rules.piece(head)} {one} {others} {rules.piece(form.closing)}"

        return rules.recursive("calls", calls)

    def _call_rule(self, rules: Rules, tools: Sequence[Tool]) -> str:
        neck, pairs = rules.piece(self._form.neck), self._form.pairs
        calls = (
            f'"{t.name}" {neck} {Values(rules, pairs, t.parameters).arguments()}' for t in tools
        )
        return rules.recursive("call", lambda: either(calls))

    def _arguments_rule(self, rules: Rules, schema: Json) -> str:
        notations = dict.fromkeys([JSON, self._form.pairs])
        return '"<" ' + either(Values(rules, pairs, schema).arguments() for pairs in notations)

    def _end(self, rules: Rules) -> str:
        """If white space could lead only to another call, a model that writes it would not stop."""
        return f"{SPACE} {self._stop(rules)}"

    def _stop(self, rules: Rules) -> str:
        return f"({rules.literal(self._form.stop)})?" if self._form.stop else ""

    # The reply

    def parse(self, reader: Reader) -> Parse[None]:
        reader.is_thinking = self._prompt.in_thought
        is_open = not self._prompt.begun and (yield from self._parse_thought(reader))
        if self.chat.tools:
            yield from self._parse_calls(reader, is_open)
        yield from reader.until([], reader.say)

    def missing_opener(self, reply: str) -> str:
        thinking, form, prompt = self._thinking, self._form, self._prompt
        before, is_closed, _ = reply.partition(thinking.closer)
        if not (is_closed and prompt.may_think) or prompt.in_thought or self.chat.limits_answer:
            return ""
        # A closer in code, in a call or after an opener is only quoted.
        starts = filter(None, [thinking.opener, *form.openers, form.inner_tag])
        is_quoted = before.count("`") % 2 or any(start in before for start in starts)
        return "" if is_quoted or re.match(self._untagged, before) else thinking.opener

    def _parse_thought(self, reader: Reader) -> Parse[bool]:
        """Whether there is one that was left open."""
        if not ((yield from reader.accept(self._thinking.opener)) or self._prompt.in_thought):
            may_close = self._thinking.thinks and not self.chat.limits_answer
            if may_close and (yield from reader.accept(self._thinking.closer)):
                yield from reader.skip_space()
            return False
        reader.is_thinking = True
        if not self.chat.continues:
            yield from reader.skip_space()
        ends = [self._thinking.closer]
        # A call on a line of its own ends the thought, unless a grammar has the thought closed.
        if self.chat.tools and not (self.chat.must_call or self.chat.limits_answer):
            ends += [f"\n{opener}" for opener in self._form.openers]
        if len(ends) == 1 or not (yield from reader.peek(*self._form.openers)):
            yield from reader.until(ends, reader.think, trim=True)
        is_closed = yield from reader.accept(self._thinking.closer)
        reader.is_thinking = False
        yield from reader.skip_space()
        return not is_closed

    def _parse_calls(self, reader: Reader, in_thought: bool) -> Parse[None]:
        form, is_free = self._form, not self.chat.limits_answer
        if is_free and not (self._prompt.begun or (yield from reader.peek(*form.openers))):
            yield from parse_untagged(
                reader, self._names, not form.needs_opener, self.chat.is_enforced
            )
        while True:
            starts = form.openers
            if form.inner_tag and not reader.calls:
                starts.append(form.inner_tag)
            if is_free:  # or a tag in one of the answer's strings is no tag
                yield from reader.until(starts, reader.say, trim=True)
            start = reader.at
            if not (found := (yield from reader.accept(*starts))):
                return
            inside = reader.at
            reader.at = inside if found in form.openers else start
            if (yield from self._calls.parse(reader)):
                if in_thought:
                    yield from reader.accept(self._thinking.closer)
                yield from reader.skip_space()
            else:
                reader.say(reader.text[start:inside])
                reader.at = inside
