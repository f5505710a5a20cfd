"""For templates that tell the model how to call a tool, but never show an earlier call.

Each format is learnt from an example, and goes with a clue: a piece of the template, or a token.
"""

from collections.abc import Container

from ..formats.format import Format, dumps
from .calls import FIRST, SECOND, from_example
from .template import NAMES

_ONE, _TWO = (
    dumps({"name": name, "arguments": arguments})
    for name, arguments in zip(NAMES, (FIRST, SECOND), strict=True)
)


def _each(call: str, pair: str, separator: str = "") -> list[str]:
    pairs = (separator.join(pair.format(*item) for item in a.items()) for a in (FIRST, SECOND))
    return [call.format(*parts) for parts in zip(NAMES, pairs, strict=True)]


_XML = "<tool_call>\n<function={}>\n{}</function>\n</tool_call>"
_PYTHON = ", ".join(_each("{}({})", "{}={!r}", ", "))
_KIMI_CALL = "<|tool_call_begin|>functions.{}:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
_KIMI = "<|tool_calls_section_begin|>{}{}<|tool_calls_section_end|>".format(
    *map(_KIMI_CALL.format, NAMES, map(dumps, (FIRST, SECOND)))
)
EXAMPLES = {
    "<function=": "\n".join(_each(_XML, "<parameter={}>\n{}\n</parameter>\n")),
    "<arg_key>": "\n".join(
        _each("<tool_call>{}{}</tool_call>", "<arg_key>{}</arg_key><arg_value>{}</arg_value>")
    ),
    "<tool_call>": f"<tool_call>\n{_ONE}\n</tool_call>\n<tool_call>\n{_TWO}\n</tool_call>",
    "<|tool_call_start|>": f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>",
    "<|tool_call|>": f"<|tool_call|>[{_ONE}, {_TWO}]",
    "[TOOL_CALLS]": f"[TOOL_CALLS][{_ONE}, {_TWO}]",
    "<|tool_calls_section_begin|>": _KIMI,
    "ipython": _ONE.replace('"arguments"', '"parameters"'),
}
FORMATS = {clue: form for clue, text in EXAMPLES.items() if (form := from_example(text))}
HERMES = FORMATS["<tool_call>"]


def known_format(source: str, tokens: Container[str]) -> Format | None:
    by_source = (form for clue, form in FORMATS.items() if clue in source)
    by_token = (form for clue, form in FORMATS.items() if clue in tokens)
    return next(by_source, None) or next(by_token, None)
