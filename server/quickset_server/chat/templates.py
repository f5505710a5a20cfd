"""From a conversation or a text to the prompt's tokens."""

from collections.abc import Sequence
from typing import Any

from quickset_engine import RequestError
from quickset_engine.errors import one_line

from .conversation import Json, message, system_texts
from .dialects import Dialect

# These would be arguments of the renderer, not variables of the template.
RESERVED = {"self", "conversation", "conversations", "messages", "tools", "chat_template"}
RESERVED |= {"add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"}
RESERVED |= {"padding", "truncation", "max_length"}
PROBE = "Is this line shown?"


class Prompter:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._max_characters = context * max(map(len, tokenizer.get_vocab()))
        system, user = message("system", PROBE), message("user", "Hi")
        self._takes_system = self._shows_probe([system, user])
        self._takes_later_system = self._shows_probe(
            [user, message("assistant", "Hi"), system, user]
        )

    def chat(self, dialect: Dialect) -> list[int]:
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
        options = {**dialect.template_options(), **dialect.chat.template_options}
        messages = self._fit_system(dialect.messages())
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise RequestError(
                f"the model's chat template refuses these messages: {one_line(error)}", "messages"
            ) from error
        return self.encode(dialect.finish_prompt(text), "messages")

    def encode(self, text: str, param: str, add_special: bool = False) -> list[int]:
        if len(text) > self._max_characters:  # not worth the time that tokenising would take
            raise RequestError(
                f"{param}: {len(text)} characters are far more than fit the context of"
                f" {self._context} tokens",
                param,
                "context_length_exceeded",
            )
        return list(self._tokenizer.encode(text, add_special_tokens=add_special, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _shows_probe(self, messages: list[Json]) -> bool:
        try:
            return PROBE in self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:
            return False

    def _fit_system(self, messages: Sequence[Json]) -> list[Json]:
        """Many templates drop or refuse a system message that is not the first, and some any.

        So the opening ones become one, and one that the template would not show is the user's.
        """
        if len(opening := system_texts(messages)) > 1:
            messages = [message("system", "\n\n".join(opening)), *messages[len(opening) :]]
        fitted: list[Json] = []
        follows_moved = False
        for turn in messages:
            is_shown = self._takes_later_system if fitted else self._takes_system
            if is_moved := turn["role"] == "system" and not is_shown:
                turn = message("user", turn["content"])
            if (is_moved or follows_moved) and fitted and fitted[-1]["role"] == turn["role"]:
                turn = message("user", f"{fitted.pop()['content']}\n\n{turn['content']}")
            fitted.append(turn)
            follows_moved = is_moved
        return fitted
