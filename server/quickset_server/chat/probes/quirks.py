"""Finds out what a template drops, moves or refuses."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import get_args

from ..conversation import Json, call, message
from ..history import Ids, Quirks, fitted
from .template import NAMES, QUESTION, RESULT, SYSTEM, TEXT, TOOLS, USER, Template, shows

VALUE, LATER = "QsValue", "QsLater"


def loop(quirks: Quirks, arguments: Sequence[Json], text: str = "") -> list[Json]:
    """The user's turn, a call with each of the arguments, and their results."""
    calls = [call(f"call_{str(i) * 24}", NAMES[i], each) for i, each in enumerate(arguments)]
    results = [message("tool", f"{RESULT}{i}", tool_call_id=c["id"]) for i, c in enumerate(calls)]
    unchanged = replace(quirks, calls=True, parallel_calls=True, results=True)
    return fitted([USER, message("assistant", text, tool_calls=calls), *results], unchanged, None)


def learn_quirks(template: Template) -> Quirks:
    system, answer = message("system", SYSTEM), message("assistant", TEXT)
    later_system, later_user = message("system", LATER), message("user", LATER)
    one, two = [{"qs_a": VALUE}], [{"qs_a": VALUE}, {"qs_a": LATER}]
    result = f"{RESULT}0"

    def shown(messages: list[Json], *texts: str) -> bool:
        return shows(template.probe(messages, TOOLS) or template.probe(messages), *texts)

    quirks = Quirks()
    for as_text, ids in product((False, True), get_args(Ids)):
        trial = Quirks(calls=True, ids=ids, text_arguments=as_text)
        if shown(loop(trial, one), QUESTION, NAMES[0], VALUE):
            numbers_them = ids == "any" and shown(loop(trial, one), f"functions.{NAMES[0]}:0")
            quirks = replace(trial, ids="named in turn") if numbers_them else trial
            break
    once = loop(quirks, one)
    if not quirks.calls:
        once[1] = answer
    repeats = shown([USER, later_user, answer, answer, USER], QUESTION, LATER, TEXT, TEXT)
    by_name = {
        "user": [USER | {"name": VALUE}],
        "assistant": [USER, answer | {"name": VALUE}, USER],
    }
    return replace(
        quirks,
        system=shown([system, USER], SYSTEM),
        system_in_loop=shown([system, *once], SYSTEM),
        later_system=shown([system, USER, answer, later_system, USER], SYSTEM, TEXT, LATER),
        repeats=repeats,
        # Two turns that are joined would keep only the first name.
        named=tuple(role for role, turns in by_name.items() if repeats and shown(turns, VALUE)),
        assistant_first=shown([answer, USER], TEXT, QUESTION),
        no_user=shown([system], SYSTEM),
        empty_turn=shown([USER, message("assistant", ""), later_user], LATER),
        parallel_calls=shown(loop(quirks, two), VALUE, LATER, result, f"{RESULT}1"),
        preamble=shown(loop(quirks, one, TEXT), TEXT, VALUE),
        results=shown(once, result),
        stray_results=shown([USER, message("tool", result)], result),
        user_after_result=shown([*once, later_user], result, LATER),
    )
