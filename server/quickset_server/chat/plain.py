"""From a plain completion to its prompt's tokens and its grammar."""

from typing import Any

from quickset_engine import Grammar, Vocabulary

from .conversation import Completion, Prompt
from .formats.enforcement import Enforcer
from .formats.rules import Rules
from .infill import Infill
from .templates import Prompter


class PlainPrompter:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, prompter: Prompter) -> None:
        self._vocabulary = vocabulary
        self._prompter = prompter
        self._infill = Infill(tokenizer.get_vocab())
        self._opening: list[int] = tokenizer.encode("")  # such as BOS

    def prompt(self, prompt: Prompt, completion: Completion) -> list[int]:
        if completion.suffix:
            prefix = self._prompter.encode(prompt, "prompt") if isinstance(prompt, str) else prompt
            suffix = self._prompter.encode(completion.suffix, "suffix")
            return self._opening + self._infill.prompt(prefix, suffix)
        if not isinstance(prompt, str):
            return prompt
        tokens, count = (
            self._prompter.encode(prompt, "prompt", add_special=True),
            len(self._opening),
        )
        # A client that has rendered a template itself has written the opening already.
        return tokens[count:] if tokens[count : 2 * count] == self._opening else tokens

    def ends(self, completion: Completion) -> list[int]:
        return self._infill.ends if completion.suffix else []

    def grammar(self, completion: Completion) -> Grammar | None:
        if (schema := Enforcer(self._vocabulary, {}).answer(completion)) is not None:
            rules = Rules({})
            return self._vocabulary.grammar(rules.grammar(rules.json(schema)))
        return self._vocabulary.grammar(completion.grammar) if completion.grammar else None
