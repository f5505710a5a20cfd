"""What a protocol asks for when it has plain texts and no chat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quickset_engine.api import RequestError

from .conversation import Json, Prompt


@dataclass(frozen=True, kw_only=True)
class Completion:
    """Plain texts to go on from. A schema and a grammar are as in a `Chat`."""

    prompts: Sequence[Prompt]
    suffix: str | None = None  # the text that is to follow the reply; empty at the end of a file
    echo: bool = False
    schema: Json | None = None
    schema_is_strict: bool = False
    grammar: str | None = None
    until: Callable[[], Callable[[str], bool]] | None = None  # as in a `Request`

    def __post_init__(self) -> None:
        if self.suffix and self.echo:
            raise RequestError("echo cannot go with a suffix", "echo")
