"""The prompts of a race: the built-in ones, or a user's."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError
from pydantic import BaseModel, ValidationError, model_validator

from quickset_engine.api import one_line

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


class BenchError(Exception):
    """The race cannot be run. The message says why, in one line."""


@dataclass(frozen=True)
class Prompt:
    kind: str
    messages: tuple[dict[str, str], ...]

    def encode(self, tokenizer: Any) -> list[int]:
        try:
            template = tokenizer.apply_chat_template
            return list(template(list(self.messages), add_generation_prompt=True))
        except (TemplateError, TypeError, ValueError) as error:
            raise BenchError(f"the chat template refuses a prompt: {one_line(error)}") from error

    def preceded_by(self, text: str) -> "Prompt":
        first, *others = self.messages
        return replace(self, messages=(first | {"content": text + first["content"]}, *others))


class Message(BaseModel):
    role: str
    content: str


class Line(BaseModel):
    kind: str = "own"
    prompt: str = ""
    messages: list[Message] = []

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if bool(self.prompt) == bool(self.messages):
            raise ValueError('give either "prompt" or "messages"')
        return self


def read_prompts(path: Path) -> list[Prompt]:
    """One prompt per line: plain text, or in a .jsonl file an object."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BenchError(f"{path} is not UTF-8: see byte {error.start}") from error
    if "\0" in text:
        raise BenchError(f"{path} is not UTF-8 text: it has NUL bytes")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip()[:2] == '{"'
    prompts = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            if line:
                entry = Line.model_validate_json(line) if is_json else Line(prompt=line)
                messages = entry.messages or [Message(role="user", content=entry.prompt)]
                prompts.append(Prompt(entry.kind, tuple(m.model_dump() for m in messages)))
        except ValidationError as error:
            problem = error.errors()[0]
            cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
            raise BenchError(f"{path}, line {number}: {cause}") from error
    if not prompts:
        raise BenchError(f"{path} has no prompts")
    return prompts


def filler(lines: int, seed: int) -> str:
    """A log that makes a prompt longer, and that has nothing for a drafter to copy into a reply."""
    rng = random.Random(seed)
    places = "harbour", "north gate", "mill", "station", "bridge", "orchard", "quarry", "school"
    skies = "clear", "overcast", "foggy", "raining", "windy", "frosty"
    entries = (
        f"Day {day}: {rng.choice(skies)} at the {rng.choice(places)}, {rng.randrange(30)} C.\n"
        for day in range(1, lines + 1)
    )
    return f"Weather log {seed}, for reference only.\n{''.join(entries)}\n" if lines else ""
