"""From a conversation to the prompt's tokens, through the model's chat template."""

from typing import Any

from quickset_engine import RequestError
from quickset_engine.errors import one_line


class Prompter:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._max_characters = context * max(map(len, tokenizer.get_vocab()))

    def chat(self, messages: list[dict[str, Any]]) -> list[int]:
        if not self._tokenizer.has_chat_template:
            raise RequestError("this model has no chat template; serve an instruct model", "model")
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise RequestError(
                f"the model's chat template refuses these messages: {one_line(error)}", "messages"
            ) from error
        if len(text) > self._max_characters:  # not worth the time that tokenising would take
            raise RequestError(
                f"the prompt has {len(text)} characters, far more than fit the context of"
                f" {self._context} tokens",
                "messages",
                "context_length_exceeded",
            )
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
