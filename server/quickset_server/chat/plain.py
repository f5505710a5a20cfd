"""From a plain completion to its prompt's tokens and its grammar."""

from collections.abc import Sequence

from quickset_engine.api import Grammar

from .completion import Completion
from .conversation import Prompt
from .formats.enforcement import Enforcer
from .formats.rules import Rules
from .formats.values import json_rule
from .infill import Infill
from .probes import ChatProfile
from .templates import Prompter

DUMMIES = "☺\n0"  # characters that seldom merge with what follows them


class PlainPrompter:
    def __init__(self, model: ChatProfile, prompter: Prompter) -> None:
        self._tokenizer, self._vocabulary = model.tokenizer, model.vocabulary
        self._control = model.control
        self._prompter = prompter
        self.infill = Infill(model.tokenizer.get_vocab())
        self._opening: list[int] = model.tokenizer.encode("")  # such as BOS
        self._adds_space = "".join(model.tokenizer.tokenize("a")).startswith(("▁", "Ġ"))

    def prompt(self, prompt: Prompt, completion: Completion) -> list[int]:
        if completion.suffix:
            prefix = self._code(prompt, "prompt") if isinstance(prompt, str) else prompt
            return self._opening + self.infill.prompt(prefix, self._suffix(completion.suffix))
        if not isinstance(prompt, str):
            return prompt
        tokens = self._prompter.encode(prompt, "prompt", add_special=True)
        # A client that has rendered a template itself has written the opening already.
        count = len(self._opening)
        return tokens[count:] if tokens[count : 2 * count] == self._opening else tokens

    def around(
        self, prefix: str, suffix: str, files: Sequence[tuple[str, str]], room: int
    ) -> tuple[list[int], bool]:
        """Return an editor's prompt of at most `room` tokens, and whether anything was left out.

        The pieces of other `files`, with their names, go first: the earliest of them, then the far
        end of the suffix, and then the far end of the prefix.
        """
        after, before = self._suffix(suffix), self._code(prefix, "input_prefix")
        infill, whole = self.infill, len(before) + len(after)
        head = [*infill.project, *self._code("project\n", "input_extra")] if infill.project else []
        own = [*infill.file, *self._code("current\n", "input_extra")] if infill.file else []
        room = max(0, room - len(self._opening + head + own + infill.prompt([], [])))
        after = after[: max(room // 4, room - len(before))]
        before = before[max(0, len(before) + len(after) - room) :]
        others: list[int] = []
        for name, text in reversed(files):
            piece = [*infill.file, *self._code(f"{name}\n{text}", "input_extra")]
            piece += [] if infill.file else self._code("\n\n", "input_extra")
            if (whole := whole + len(piece)) <= room:
                others = piece + others
        return self._opening + head + others + own + infill.prompt(before, after), whole > room

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        """Also a text that would not fit the context."""
        if not parse_special and (tokens := self._defused(text)):
            return self._opening + tokens if add_special else tokens
        return list(self._tokenizer.encode(text, add_special_tokens=add_special, verbose=False))

    def _suffix(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so there it is tokenised behind a dummy."""
        for dummy in DUMMIES if self._adds_space else ():
            lead, tokens = self._code(dummy, "suffix"), self._code(dummy + text, "suffix")
            if tokens[: len(lead)] == lead:
                return tokens[len(lead) :]
        return self._code(text, "suffix")

    def _code(self, text: str, param: str) -> list[int]:
        """The text of a file, in which a marker is no marker."""
        tokens = self._prompter.encode(text, param)
        return self._defused(text) or tokens

    def _defused(self, text: str) -> list[int] | None:
        """If the text spells a control token, tokens that only spell it."""
        settled = self._control.settled(self._control.marked(text))
        return None if settled == text else self._control.encode(settled)

    def ends(self, prompt: list[int], completion: Completion) -> list[int]:
        """The tokens that end a middle, also where an editor has rendered the prompt itself."""
        is_infill = completion.suffix is not None or self.infill.is_in(prompt)
        return self.infill.ends if is_infill else []

    def grammar(self, completion: Completion) -> Grammar | None:
        if (schema := Enforcer(self._vocabulary, {}).answer(completion)) is not None:
            rules = Rules({})
            return self._vocabulary.grammar(rules.grammar(json_rule(rules, schema)))
        return self._vocabulary.grammar(completion.grammar) if completion.grammar else None
