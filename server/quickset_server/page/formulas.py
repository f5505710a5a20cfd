"""Finds TeX in Markdown, and turns it into MathML, which browsers typeset themselves."""

import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

LONGEST = 4000  # characters of a formula
# As in Pandoc, a dollar that opens has no space after it, and one that closes has none before it
# and no digit after it. So prices stay prices, and with no letter after it, so do $A and $B.
INLINE = re.compile(
    r"\$\$(?P<shown>.+?)\$\$|\\\[(?P<set>.+?)\\\]|\\\((?P<bracketed>.+?)\\\)"
    r"|(?<![a-zA-Z0-9$])\$(?P<plain>[^\s$`](?:[^$`\n]*?[^\s$\\`])?)\$(?![a-zA-Z0-9${(])",
    re.DOTALL,
)
BLOCK = re.compile(r"(?:\$\$((?:(?!\$\$).)+)\$\$|\\\[((?:(?!\\\]).)+)\\\])[ \t]*$", re.DOTALL)
MOST_LINES = 60
TAGS = re.compile(
    r"m(ath|i|n|o|s|text|space|row|frac|sqrt|root|style|padded|phantom|enclose)|"
    r"m(su[bp]|subsup|under|over|underover|table|t[rd])"
)
ATTRIBUTES = re.compile(
    r"display(style)?|mathvariant|(line)?thickness|stretchy|fence|form|largeop|movablelimits|accent"
    r"|[lr]space|m(in|ax)size|columnalign|scriptlevel|width|notation"
)


def inline_rule(state: StateInline, silent: bool) -> bool:
    if not (found := INLINE.match(state.src, state.pos, min(state.posMax, state.pos + LONGEST))):
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content, token.markup = found[found.lastgroup or 0], found[0]
        token.info = "block" if found.lastgroup in ("shown", "set") else "inline"
    state.pos = found.end()
    return True


def block_rule(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, which may look like a list, a table or a heading's rule."""
    lines: list[str] = []
    for line in range(first, min(end, first + MOST_LINES)):
        lines.append(state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]])
        if not lines[0].startswith(("$$", "\\[")) or state.isEmpty(line):
            return False
        if len(text := "\n".join(lines)) <= LONGEST and (found := BLOCK.match(text)):
            if not silent:
                token = state.push("formula", "", 0)
                token.content, token.markup, token.info = found[1] or found[2], text, "block"
                state.line = line + 1
                token.map = [first, state.line]
            return True
    return False


def typeset(tex: str, display: str) -> dict[str, Any] | None:
    """Return None if any part of it would be lost or shown as something else."""
    if re.search(r"\\(?:(?:re)?newcommand|newenvironment|def|href|class)\b|(?<!\\)%", tex):
        return None
    try:
        return _node(convert_to_element(tex, display=display))
    except Exception:  # the converter has a class of its own for each fault, and no base for them
        return None


def _node(element: Element) -> dict[str, Any]:
    text = html.unescape(element.text or "")
    if not TAGS.fullmatch(element.tag) or (element.tag == "mi" and re.match(r"\\\w", text)):
        raise ValueError(f"{text or element.tag} is not known")
    attributes = {name: value for name, value in element.items() if ATTRIBUTES.fullmatch(name)}
    children = [*[text] * bool(text), *map(_node, element)]
    return {"tag": element.tag, "attributes": attributes, "children": children}
