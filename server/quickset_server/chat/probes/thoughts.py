"""Learns how a model marks its thoughts, and how its template is told to have more or fewer."""

import re
from dataclasses import dataclass, replace
from typing import Any

from ..conversation import Json, message
from ..formats.format import TAG
from ..history import Quirks
from .quirks import loop
from .template import QUESTION, TEXT, THOUGHT, TOOLS, USER, Template, between

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
KEYS = ("reasoning_content", "thinking", "reasoning")
TAGS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
]
# Variables that templates have, with their values for on and off.
SWITCHES: dict[str, tuple[Any, Any]] = {
    "thinking": (True, False),
    "reasoning": (True, False),
    "thinking_mode": ("enabled", "disabled"),
    "thinking_budget": (-1, 0),
}


@dataclass(frozen=True, kw_only=True)
class Thinking:
    thinks: bool = False
    opener: str = "<think>"
    closer: str = "</think>"
    key: str = ""  # of a message, under which the template looks for its thought
    empty: str = ""  # the thought that it gives earlier turns when thinking is off
    switch: str = ""  # one of SWITCHES, which it has in place of `enable_thinking`
    levels: tuple[str, ...] = LEVELS  # of `reasoning_effort`, that it tells apart
    has_none: bool = False  # "none" is such a level too

    def variables(self, effort: str | None) -> Json:
        if effort is None:
            return {}
        is_on = effort != "none"
        variables: Json = {"enable_thinking": is_on}
        if self.switch:
            variables[self.switch] = SWITCHES[self.switch][not is_on]
        if is_on:
            return variables | {"reasoning_effort": self.nearest(effort)}
        if self.has_none or self.levels != LEVELS:
            variables["reasoning_effort"] = "none" if self.has_none else self.levels[0]
        return variables

    def nearest(self, effort: str) -> str:
        """Of two that are equally near, the higher."""
        if effort not in LEVELS:
            return effort
        rank = LEVELS.index
        return min(reversed(self.levels), key=lambda level: abs(rank(level) - rank(effort)))

    def write(self, thought: str) -> str:
        if self.opener.startswith("["):
            return f"{self.opener}{thought}{self.closer}"
        return f"{self.opener}\n{thought}\n{self.closer}\n"


def learn_thinking(template: Template, quirks: Quirks, tokenizer: Any) -> Thinking:
    user, turn, result = loop(quirks, [{"qs_a": "1"}], TEXT)
    shown = {
        key: template.probe([user, turn | {key: THOUGHT}, result], TOOLS)
        or template.probe([user, turn | {key: THOUGHT, "content": ""}, result], TOOLS)
        for key in KEYS
    }
    key = next((key for key, prompt in shown.items() if THOUGHT in prompt), "")
    added = tokenizer.get_added_vocab()
    tags = [
        *_tags_around(between(shown.get(key, ""), QUESTION)),
        *(pair for pair in TAGS if pair[1] in template.source),
        *([(tokenizer.think_start, tokenizer.think_end)] if tokenizer.has_thinking else []),
        *(pair for pair in TAGS if pair[1] in added),
    ]
    thinking = Thinking(key=key)
    if tags:
        thinking = replace(thinking, thinks=True, opener=tags[0][0], closer=tags[0][1])

    off = template.probe([USER, message("assistant", TEXT), USER], enable_thinking=False)
    empty = rf"{re.escape(thinking.opener)}\s*{re.escape(thinking.closer)}\s*(?={TEXT})"
    thinking = replace(thinking, empty="".join(re.findall(empty, off)))

    def prompt(**variables: Any) -> str:
        return template.probe([USER], **variables)

    def switches(name: str, on: Any, off: Any) -> bool:
        return "" != prompt(**{name: on}) != prompt(**{name: off}) != ""

    if not switches("enable_thinking", True, False):
        switch = next((name for name, values in SWITCHES.items() if switches(name, *values)), "")
        thinking = replace(thinking, switch=switch)
    # A template refuses a level that it does not know, or treats it as it does any other word.
    unknown = prompt(enable_thinking=True, reasoning_effort="qs_level")
    prompts = {
        level: prompt(enable_thinking=True, reasoning_effort=level) for level in (*LEVELS, "none")
    }
    known = [level for level, text in prompts.items() if text and text != unknown]
    if known:  # and its default is among them, if it names that
        known += [level for level in LEVELS if re.search(rf"(?i)\b{level}\b", unknown)]
    is_surrounded = {*LEVELS[:2]} & {*known} and {*LEVELS[3:]} & {*known}
    if unknown and not is_surrounded:  # then the default stands for the middle
        known += ["medium"] * bool(known)
    levels = tuple(level for level in LEVELS if level in known)
    return replace(
        thinking, levels=levels or LEVELS, has_none="none" in known and "qs_level" not in unknown
    )


def _tags_around(turn: str) -> list[tuple[str, str]]:
    """The tags on either side of the thought, if they are a pair: they have a word in common."""
    found = re.search(rf"(({TAG})\w*)\s*{THOUGHT}\s*({TAG})", turn)
    words = [set(re.findall("[A-Za-z]{5,}", found[i])) for i in (2, 3)] if found else []
    return [(found[1], found[3])] if found and words[0] & words[1] else []
