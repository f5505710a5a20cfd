"""Arranges a conversation so that a template shows all of it and refuses none of it."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import Literal, NamedTuple

from .conversation import Json, call, message, system_texts
from .formats.format import Format, dumps

Ids = Literal["any", "short", "named", "named in turn"]


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """What a template takes and shows. The defaults are what every one does."""

    system: bool = False  # as the first message
    system_in_loop: bool = False  # also when the last message is a result
    later_system: bool = False
    repeats: bool = False  # two turns of one speaker in a row
    assistant_first: bool = False
    no_user: bool = False
    empty_turn: bool = False
    calls: bool = False
    parallel_calls: bool = False
    preamble: bool = False  # text before the calls of its turn
    results: bool = False
    stray_results: bool = False  # that follow no call
    user_after_result: bool = False
    ids: Ids = "any"
    text_arguments: bool = False  # it wants them as JSON text, not as a mapping
    named: Collection[str] = ()  # the roles whose turns show their `name`


class Nudge(NamedTuple):
    """The line after results, without which small models call for ever."""

    usual: str = ""
    after_repeat: str = ""  # when the same calls have just had the same results


NO_NUDGE = Nudge()


def fitted(
    messages: Sequence[Json], quirks: Quirks, form: Format | None, nudge: Nudge = NO_NUDGE
) -> list[Json]:
    """`form` is for the calls that the template does not show."""
    turns = _with_names_shown(messages, quirks)
    turns = list(_with_results_shown(_paired(turns, quirks), quirks, nudge))
    if form and not quirks.calls:
        turns = [_with_calls_as_text(turn, form) for turn in turns]
    if len(opening := system_texts(turns)) > 1:
        turns = [message("system", "\n\n".join(opening)), *turns[len(opening) :]]
    return _alternating(turns, quirks)


def _with_names_shown(messages: Sequence[Json], quirks: Quirks) -> list[Json]:
    """A model copies a name that heads its own turns, so the user's turn before announces it."""
    turns: list[Json] = []
    assistant = ""  # the name that it had last
    for turn in messages:
        role, name = turn["role"], turn.get("name")
        if name and role != "tool" and role not in quirks.named:
            turn = {key: value for key, value in turn.items() if key != "name"}
            is_new = role != "assistant" or name != assistant
            if is_new and role == "assistant" and turns and turns[-1]["role"] == "user":
                turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n\n(To {name}.)"}
            elif is_new:
                turn["content"] = f"{name}: {turn['content']}"
            assistant = name if role == "assistant" else assistant
        turns.append(turn)
    return turns


def _paired(messages: Sequence[Json], quirks: Quirks) -> Iterator[Json]:
    """Results follow their calls in order, and have their names. Those of no call have none."""
    numbers, at = count(), 0
    while at < len(messages):
        turn, at = messages[at], at + 1
        if "tool_calls" not in turn:
            yield message("tool", turn["content"]) if turn["role"] == "tool" else turn
            continue
        end = next((i for i in range(at, len(messages)) if messages[i]["role"] != "tool"), None)
        results = list(messages[at:end])
        at += len(results)
        ids = {c["id"] for c in turn["tool_calls"]}
        calls, answers = [], []
        for index, old in enumerate(turn["tool_calls"]):
            name, arguments = old["function"]["name"], old["function"]["arguments"]
            number = index if quirks.ids == "named in turn" else next(numbers)
            new_id = _adapted(old["id"], f"functions.{name}:{number}", quirks.ids)
            is_text = quirks.calls and quirks.text_arguments
            calls.append(call(new_id, name, arguments))
            calls[-1]["function"]["arguments"] = dumps(arguments) if is_text else arguments
            own = [r for r in results if r.get("tool_call_id") == old["id"]]
            own = (own or [r for r in results if r.get("tool_call_id") not in ids])[:1]
            results = [r for r in results if not own or r is not own[0]]
            answers.append([r | {"name": name, "tool_call_id": new_id} for r in own])
        step = 1 if quirks.calls and not quirks.parallel_calls else len(calls)
        for i in range(0, len(calls), step):
            yield (message("assistant", "") if i else turn) | {"tool_calls": calls[i : i + step]}
            yield from (result for answer in answers[i : i + step] for result in answer)
        yield from (message("tool", result["content"]) for result in results)


def _adapted(call_id: str, named: str, style: Ids) -> str:
    if style != "short":
        return call_id if style == "any" else named
    own = re.fullmatch(r"(?:call_[0-9a-f]{24}_)?([A-Za-z0-9]{9})", call_id)
    return own[1] if own else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _with_calls_as_text(turn: Json, form: Format) -> Json:
    if "tool_calls" not in turn:
        return turn
    text = turn["content"]
    space = form.space if text and not text[-1].isspace() else ""
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": text + space + form.write(turn["tool_calls"])}


def _with_results_shown(turns: Iterable[Json], quirks: Quirks, nudge: Nudge) -> Iterator[Json]:
    calls: list[Json] = []
    earlier = None  # the last calls, with their results
    for role, group in groupby(turns, lambda turn: turn["role"]):
        *run, last = results = list(group)
        if role != "tool":
            calls = [c["function"] for c in last.get("tool_calls", ())]
            earlier = earlier if calls else None
            yield from results
            continue
        step = calls, [turn["content"] for turn in results]
        line, earlier = nudge.after_repeat if step == earlier else nudge.usual, step
        if not (quirks.results and ("name" in last or quirks.stray_results)):
            texts = (f"<tool_response>\n{text}\n</tool_response>" for text in step[1])
            run, last = [], message("user", "\n".join(texts))
        yield from run
        yield last | {"content": f"{last['content']}\n{line}"} if line else last


def _alternating(turns: Sequence[Json], quirks: Quirks) -> list[Json]:
    """A system message that the template would drop, move or refuse becomes the user's."""
    in_loop = any(turn["role"] == "tool" for turn in turns)
    takes_first = quirks.system_in_loop if in_loop else quirks.system
    groups: list[list[Json]] = []
    follows_moved = False
    for turn in turns:
        if turn == message("assistant", "") and not quirks.empty_turn:
            continue
        is_shown = quirks.later_system if groups else takes_first
        last = groups[-1][0]["role"] if groups else ""
        if is_moved := turn["role"] == "system" and (
            not is_shown or (last == "tool" and not quirks.user_after_result)
        ):
            turn = message("user", turn["content"])
        is_repeat = last == turn["role"] != "tool" and (
            is_moved or follows_moved or not quirks.repeats
        )
        if is_repeat or ((last, turn["role"]) == ("tool", "user") and not quirks.user_after_result):
            groups[-1].append(turn)
        else:
            groups.append([turn])
        follows_moved = is_moved
    joined = [_joined(group) for group in groups]
    first = len(system_texts(joined))
    roles = [turn["role"] for turn in joined[first:]]
    if not (quirks.no_user or "user" in roles) or (
        roles[:1] == ["assistant"] and not quirks.assistant_first
    ):
        joined.insert(first, message("user", ""))
    return joined


def _joined(group: list[Json]) -> Json:
    turn = dict(group[0])
    for key in ("content", "reasoning_content", "thinking", "reasoning"):
        if texts := [other[key] for other in group if other.get(key)]:
            turn[key] = "\n\n".join(texts)
    calls = [c for other in group for c in other.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn
