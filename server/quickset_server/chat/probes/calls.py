"""Learns the form of a call from how a template shows earlier ones."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from ..conversation import Json, decoded, message
from ..events import Answer
from ..formats.calls import Calls
from ..formats.format import CDATA, ID, INDEX, JSON, TAG, Format, Pairs
from ..formats.reader import Parse, Reader
from ..history import Quirks
from .quirks import loop
from .template import NAMES, QUESTION, RESULT, TEXT, TOOLS, USER, Template, between

FIRST: Json = {"qs_a": "QsOne", "qs_b": 7391, "qs_c": "QsTwo"}
SECOND: Json = {"qs_a": "QsThree"}
CHECK = {"qs_a": "a <b\n c", "qs_d": {"e": [1, True]}}
CHECK_SCHEMA = {"properties": {"qs_a": {"type": "string"}, "qs_d": {"type": "object"}}}
UNTAGGED = "<|python_tag|>"  # Llama's, which it mostly leaves out


def learn_format(
    template: Template, quirks: Quirks, ends: Collection[str], thought_end: str
) -> Format | None:
    """None unless calls that the template writes can be read back. `ends` end a reply."""
    arguments = [FIRST, SECOND] if quirks.parallel_calls else [FIRST]
    plain = between(template.probe([USER, message("assistant", TEXT), USER]), QUESTION)
    written, space, stop = _written(template, quirks, arguments, plain, ends, thought_end)
    if not (form := from_example(written, plain)):
        return None
    written = _written(template, quirks, [CHECK], plain, ends, thought_end)[0]
    pairs = replace(form.pairs, has_cdata=CDATA[0] in written)
    form = replace(form, pairs=pairs, space=space, stop=stop)
    return form if _read(form, written) == [CHECK] else None


def _written(
    template: Template,
    quirks: Quirks,
    arguments: Sequence[Json],
    plain: str,
    ends: Collection[str],
    thought_end: str,
) -> tuple[str, str, str]:
    """The calls as the model would write them, the space before them, and the tag that follows."""
    turns = loop(quirks, arguments, TEXT if quirks.preamble else "")
    whole = between(template.probe(turns, TOOLS), QUESTION)
    if quirks.preamble:
        text = between(whole, TEXT, RESULT)
    else:
        text = whole.removeprefix(_shared_start(whole, plain)).partition(RESULT)[0]
        text = text.rpartition(thought_end)[2]
    # What comes only with results is no part of a call. Nor is what ends any turn.
    last = max(text.rfind(mark) + len(mark) for mark in ("QsTwo", "QsThree", "rue"))
    alone = between(template.probe(turns[:2], TOOLS, opens_reply=False), text[last - 7 : last])
    tail = _shared_start(text[last:], alone) or text[last:]
    more = between(template.probe([*turns, turns[-1]], TOOLS), QUESTION)
    of_results = [tag for tag in re.findall(TAG, tail) if more.count(tag) > whole.count(tag)]
    turn_end = re.match(rf"\s*({TAG}|\S+)", between(plain, TEXT))
    stops = [*ends, *of_results, *re.findall(TAG, plain), *(turn_end.groups() if turn_end else ())]
    stop = min((s for s in stops if s in tail and s not in text[:last]), key=tail.index, default="")
    text = text[:last] + (tail.partition(stop)[0] if stop else tail)
    for call in turns[1]["tool_calls"] if quirks.ids in ("any", "short") else ():
        text = text.replace(call["id"], "a1b2c3d4e")
    text = re.sub(r"([01])\1{7,}", "a1b2c3d4e", text)  # it shows only a part of the id
    return text.strip(), text[: -len(text.lstrip())], stop


def from_example(text: str, plain: str = "") -> Format | None:
    """From one call with FIRST as its arguments, and perhaps a second with SECOND."""
    text = re.sub(r'(?<=[:"])[012](?=["<])', INDEX, text.replace("a1b2c3d4e", ID))
    marks = [NAMES[0], *(str(mark) for pair in FIRST.items() for mark in pair)]
    found = re.fullmatch("(?s)(.*)" + "(.*?)".join(marks) + "(.*)", text)
    if not found:
        return None
    opening, lead, before_string, after_string, before, after_other, _, rest = found.groups()
    joint, is_parallel, _ = rest.partition(NAMES[1])
    closing = between(rest, "QsThree") if is_parallel else rest
    ending = _shared_start(after_string, closing)  # of a string
    if neck := re.fullmatch(r'(?s)(.*)\{\s*"', lead):
        pairs, lead = JSON, neck[1]
        joint, closing = (piece.partition("}")[2] for piece in (joint, closing))
    else:
        step = after_string.removeprefix(ending)
        key = _shared_end(lead, step)
        pairs = Pairs(notation="bare", key=key, before=before, separator=step.removesuffix(key))
        if before_string != before and before_string == before + ending:
            is_python = ending in ("'", '"')
            pairs = replace(pairs, notation="python" if is_python else "quoted")
            pairs = replace(pairs, quote="" if is_python else ending)
        elif after_string == after_other and ending.strip():
            pairs = replace(pairs, before_string=before_string, after=ending)
        else:
            return None
        lead = lead.removesuffix(key)
        joint, closing = joint.removeprefix(ending), closing.removeprefix(ending)
    opening = opening.rpartition(NAMES[0])[2]  # some name the tool twice
    is_joint = is_parallel and NAMES[1] not in between(rest, NAMES[1])
    form = Format(opener=UNTAGGED, head=opening, neck=lead, pairs=pairs, closing=closing)
    form = replace(form, joint=joint if is_joint else "")
    if opening.startswith("{"):
        return replace(form, needs_opener=False)
    # The opener ends with the first tag that other turns do not have.
    own = (tag.end() for tag in re.finditer(TAG, opening) if tag[0] not in plain)
    end = next(own, len(opening) if "<" in opening else 0)
    return replace(form, opener=opening[:end], head=opening[end:]) if end else None


def _read(form: Format, text: str) -> list[Json]:
    def parse(reader: Reader) -> Parse[None]:
        yield from Calls(form, [replace(TOOLS[0], parameters=CHECK_SCHEMA)]).parse(reader)

    answer = Answer()
    for event in Reader(parse).feed(text.partition(form.opener)[2] or text, is_last=True):
        answer.add(event)
    return [decoded(call.arguments) for call in answer.calls]


def _shared_start(one: str, other: str) -> str:
    return "".join(_shared(_units(one), _units(other)))


def _shared_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(_units(one)[::-1], _units(other)[::-1])))


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _units(text: str) -> list[str]:
    return re.findall(rf"(?s){TAG}|<?/?\w+|.", text)
