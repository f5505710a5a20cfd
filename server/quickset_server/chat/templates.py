"""From a conversation or a text to the prompt's tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from quickset_engine.api import RequestError

from .control import MARK
from .dialects import Dialect
from .fitting import check_fits

# These would be arguments of the renderer, not variables of the template.
RESERVED = {"self", "conversation", "conversations", "messages", "tools", "chat_template"}
RESERVED |= {"add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"}
RESERVED |= {"padding", "truncation", "max_length"}


class Prompter:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer = tokenizer
        self._context = context

    def chat(self, dialect: Dialect, place_images: Callable[[str], str] = str) -> list[int]:
        if not self._tokenizer.has_chat_template:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or serve an instruct model",
                "model",
            )
        for name in dialect.chat.template_options:
            if name in RESERVED or name.startswith("return_"):
                raise RequestError(
                    f"chat_template_kwargs cannot set {name:.50}", "chat_template_kwargs"
                )
        control = dialect.model.control
        text = place_images(control.settled(dialect.prompt()))
        if MARK not in text:
            return self.encode(text, "messages")
        check_fits(text.replace(MARK, ""), self._plain_tokens, self._context, "messages")
        return control.encode(text)

    def encode(self, text: str, param: str, add_special: bool = False) -> list[int]:
        check_fits(text, self._plain_tokens, self._context, param)
        return self._plain_tokens(text, add_special)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _plain_tokens(self, text: str, add_special: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special, verbose=False))
