"""Writes a chat's prompt with the model's template."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quickset_engine.api import RequestError, one_line

from ..control import MARK
from ..conversation import Chat, Json, Tool, call, message, system_texts
from ..formats.format import Format, dumps
from ..formats.schemas import parts
from ..history import NO_NUDGE, Nudge, Quirks, fitted
from ..probes import ChatProfile
from ..probes.template import USER
from ..probes.thoughts import Thinking

PLACE = f"Qs{MARK[::-1]}"  # to find a place in the conversation again in the prompt
DOCUMENTS = "These documents come with the conversation:\n"
SCHEMA = "Your answer is JSON that matches this schema:\n"


@dataclass(frozen=True, kw_only=True)
class Style:
    """What a dialect asks of its prompts."""

    quirks: Quirks
    thinking: Thinking
    form: Format  # for calls that the template does not show
    call_start: str  # where a call begins in the prompt
    preamble: str = "{}"  # text before a call, where the template drops it
    own_tags: str = ""  # which the assistant's turns may hold
    instructions: str = ""  # where the template shows no tools; with `{tools}` in it
    nudge: Nudge = NO_NUDGE


@dataclass(frozen=True)
class Prompt:
    text: str
    in_thought: bool = False
    may_think: bool = True
    begun: str = ""  # the answer so far, which the reply continues


def write_prompt(model: ChatProfile, chat: Chat, style: Style) -> Prompt:
    marked, thinking = model.control.marked, style.thinking
    own = [tag for tag in model.tags if tag in style.own_tags]
    messages = [
        marked(turn) | {"content": marked(turn["content"], own)}
        if turn["role"] == "assistant"
        else marked(turn)
        for turn in chat.messages
    ]
    tools = [Tool(t.name, marked(t.description), marked(t.parameters)) for t in chat.tools]
    variables = thinking.variables(chat.effort if thinking.thinks else None)
    variables |= marked(dict(chat.template_options))
    unshown = []  # what the template has no place for
    if tools and style.instructions:
        listed = "\n".join(dumps(tool.for_template()["function"]) for tool in tools)
        unshown.append(style.instructions.replace("{tools}", listed))
        tools = []
    if variables.get("documents") and not model.shows_documents:
        unshown.append(DOCUMENTS + dumps(variables["documents"]))
    if chat.schema and any(part.get("description") for part in parts(chat.schema)):
        unshown.append(SCHEMA + dumps(marked(chat.schema)))
    at = len(system_texts(messages))
    messages[at:at] = [message("system", text) for text in unshown]

    last = messages.pop() if chat.continues and messages[-1]["role"] == "assistant" else {}
    if "tool_calls" in last:
        raise RequestError("a message with tool calls cannot be continued", "messages")
    thought, begun = last.get("reasoning_content", ""), last.get("content", "")
    if begun.lstrip().startswith(thinking.opener):
        thought, _, begun = begun.lstrip().removeprefix(thinking.opener).partition(thinking.closer)
        thought, begun = thought or "\n", begun.lstrip()
    if begun:
        messages.append(message("assistant", begun + PLACE, reasoning_content=thought.strip()))
    text = _render(model, style, messages, tools, not begun, variables)
    if begun:
        return _continued(text, begun, thinking)
    is_open = text.rstrip().endswith(thinking.opener)
    if thought:
        start = thought.lstrip("\n") if is_open else thinking.opener + thought
        return Prompt(text + start, in_thought=True)
    if is_open and chat.effort == "none":
        return Prompt(f"{text}\n{thinking.closer}\n\n", may_think=False)
    is_closed = text.rstrip().endswith(thinking.closer)
    return Prompt(text, is_open, thinking.thinks and not is_closed and chat.effort != "none")


def _continued(text: str, begun: str, thinking: Thinking) -> Prompt:
    text, found, _ = text.rpartition(PLACE)
    if not found:
        raise RequestError("the model's chat template drops a last assistant message", "messages")
    before = text.removesuffix(begun.lstrip())
    if before.rstrip().endswith(thinking.opener):  # some templates take it for a thought
        text = f"{before}{thinking.closer}\n\n{begun.lstrip()}"
    return Prompt(text, may_think=False, begun=begun.replace(MARK, ""))


def _render(
    model: ChatProfile,
    style: Style,
    messages: Sequence[Json],
    tools: Sequence[Tool],
    opens_reply: bool,
    variables: Json,
) -> str:
    """If the template refuses what no probe foresaw, it gets plainer tools, then plainer turns."""

    def attempts() -> Iterator[tuple[Quirks, Sequence[Tool]]]:
        yield style.quirks, tools
        plain = [t if model.template.probe([USER], [t]) else _plain(t) for t in tools]
        yield style.quirks, plain
        yield Quirks(system=style.quirks.system), plain

    errors = []
    for quirks, shown in attempts():
        turns = _with_thoughts(fitted(messages, quirks, style.form, style.nudge), style.thinking)
        turns, preambles = (turns, []) if quirks.preamble else _without_preambles(turns)
        try:
            text = model.template.render(turns, shown, opens_reply, variables)
        except Exception as error:  # a template is a program, and raises what it likes
            errors.append(error)
        else:
            if empty := style.thinking.empty:  # which the template may have written as well
                text = text.replace(empty * 2, empty)
            return _with_preambles(text, preambles, style)
    cause = one_line(errors[0]).replace(MARK, "")
    raise RequestError(f"the model's chat template refuses these messages: {cause}", "messages")


def _plain(tool: Tool) -> Tool:
    """Each parameter has a type and a description, and the description has all the rest."""

    def plain(part: Json) -> Json:
        kind = part["type"] if isinstance(part.get("type"), str) else "any"
        rest = {key: v for key, v in part.items() if key != "description" and v != kind}
        about = f"{part.get('description', '')} {dumps(rest) if rest else ''}".strip()
        return {"type": kind, "description": about}

    schema = tool.parameters
    listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    parts = {name: plain(part) for name, part in listed.items() if isinstance(part, dict)}
    rest = {key: v for key, v in schema.items() if key not in ("type", "properties", "required")}
    about = f"{tool.description} {dumps(rest) if rest else ''}".strip()
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return Tool(tool.name, about, {"type": "object", "properties": parts, "required": required})


def _with_thoughts(turns: list[Json], thinking: Thinking) -> list[Json]:
    """A template that has no place for thoughts gets those since the user spoke in the content."""
    if thinking.key:
        return [
            turn | {thinking.key: turn["reasoning_content"]}
            if "reasoning_content" in turn
            else turn
            for turn in turns
        ]
    turns = list(turns)
    for index in reversed(range(len(turns) if thinking.thinks else 0)):
        turn = turns[index]
        if turn["role"] == "user" and not turn["content"].startswith("<tool_response>"):
            break
        if thought := turn.get("reasoning_content"):
            turns[index] = turn | {"content": thinking.write(thought) + turn["content"]}
        elif turn["role"] == "assistant" and thinking.closer not in turn["content"]:
            turns[index] = turn | {"content": thinking.empty + turn["content"]}
    return turns


def _without_preambles(turns: list[Json]) -> tuple[list[Json], list[str]]:
    """The name of the call that follows each such text shows where it belongs."""
    turns, preambles = list(turns), list[str]()
    for index, turn in enumerate(turns):
        if turn["content"] and "tool_calls" in turn:
            first, *others = turn["tool_calls"]
            name = f"{first['function']['name']}{PLACE}{len(preambles)}_"
            first = call(first["id"], name, first["function"]["arguments"])
            preambles.append(turn["content"])
            turns[index] = turn | {"content": "", "tool_calls": [first, *others]}
    return turns, preambles


def _with_preambles(text: str, preambles: list[str], style: Style) -> str:
    waiting = dict(enumerate(preambles))
    *parts, last = re.split(rf"{PLACE}(\d+)_", text)
    pieces = []
    for before, number in zip(parts[::2], parts[1::2], strict=True):
        if preamble := waiting.pop(int(number), ""):
            start = max(before.rfind(style.call_start), 0)
            before = before[:start] + style.preamble.format(preamble) + before[start:]
        pieces.append(before)
    return "".join(pieces) + last
