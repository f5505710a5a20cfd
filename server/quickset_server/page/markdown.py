"""Parses Markdown for the page, into elements whose text says where in the source it stands.

The page needs those places to mark each token, and markdown-it gives only a block's lines. So a
cursor follows the tree through the source.

A little Markdown can ask for a lot: a table pads each row to its header's width, a reference
repeats its address, and nested quotes and brackets are scanned again and again. So a text has an
allowance of work in proportion to its length, and is shown as it is written if that runs out.
"""

import re
from itertools import accumulate
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, fence
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode
from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse

from ..http.bodies import Schema, read_body
from ..http.errors import ApiError
from ..http.threads import off_loop
from . import formulas

Node = dict[str, Any]  # {"tag", "attributes", "children"}, {"text", "at"} or {"formula", "source"}

MAX_CHARACTERS = 200_000  # the page shows a longer text as it is written
# A step is one try of the parser's rules. A table of one-letter cells takes 3.5 for each character.
STEPS_PER_CHARACTER, FREE_STEPS = 5, 5000
STEPS_PER_TOKEN, ADDRESS_PER_STEP = 2, 16
LINE_END = re.compile(r"\r\n?|\n")
# From the end of a link's text: a destination with a title, or a reference.
LINK_END = re.compile(r"\s*\](?:\((?:[^()]|\([^()]*\))*\)|\[[^\[\]]*\])?")
# What CommonMark would swallow although it is seldom meant as markup: stars within a word or a sum,
# as in 2**10, or before a name, as in f(*args); underscores, as in __init__; and a backslash before
# anything that would not be markup without it, as in C:\.config.
LITERAL = re.compile(
    r"(?<=[a-zA-Z0-9)\]])\*+(?=[a-zA-Z0-9(])|__\w+?__(?!\w)|\\(?![*_`|$#\[\]\n])\\?"
)
FENCE = re.compile(r"(`{3,}|~{3,})(.*)")


class TooMuchWork(Exception):
    """A text has used up its allowance."""


class Allowance:
    def __init__(self, source: str) -> None:
        self._left = FREE_STEPS + STEPS_PER_CHARACTER * len(source)
        self._tokens = 0

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooMuchWork

    def block_rule(self, state: StateBlock, *_: object) -> bool:
        """A rule that matches nothing. It is tried at every line of a quote, a list or a table."""
        self.spend(1 + STEPS_PER_TOKEN * (len(state.tokens) - self._tokens))
        self._tokens = len(state.tokens)
        return False

    def inline_rule(self, *_: object) -> bool:
        self.spend(1)
        return False


def _literal(state: StateInline, silent: bool) -> bool:
    if not (found := LITERAL.match(state.src, state.pos, min(state.posMax, state.pos + 100))):
        return False
    state.pending += "" if silent else found[0]
    state.pos = found.end()
    return True


def _fence(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Within a fence, one of the same length that names a language opens a nested block."""
    if not (is_fence := fence(state, first, end, silent)) or silent:
        return is_fence
    token, depth, line = state.tokens[-1], 1, first
    while depth and (line := line + 1) < end:
        if not state.isEmpty(line) and state.sCount[line] < state.blkIndent:
            break
        found = FENCE.match(state.src, state.bMarks[line] + state.tShift[line], state.eMarks[line])
        if found and found[1].startswith(token.markup) and not state.is_code_block(line):
            depth += 1 if found[2].strip() else -1
    state.line = min(end, line + (not depth))
    token.content = state.getLines(first + 1, line, state.sCount[first], True)
    token.map = [first, state.line]
    return True


class Parser(MarkdownIt):
    def __init__(self, allowance: Allowance) -> None:
        super().__init__("gfm-like", {"html": False, "maxNesting": 100})
        self.options["inline_definitions"] = True  # the line that defines a link is shown too
        # Line breaks, indentation and entities stay as they were typed.
        self.disable(["newline", "text_join", "entity"])
        self.block.ruler.at(
            "fence", _fence, {"alt": ["paragraph", "reference", "blockquote", "list"]}
        )
        self.block.ruler.before("table", "formula", formulas.block_rule, {"alt": ["paragraph"]})
        self.inline.ruler.before("escape", "formula", formulas.inline_rule)
        self.inline.ruler.before("escape", "literal", _literal)
        assert self.linkify
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # main.py is not a site
        containers = ["paragraph", "reference", "blockquote", "list"]
        self.block.ruler.before("formula", "allowance", allowance.block_rule, {"alt": containers})
        self.inline.ruler.before("text", "allowance", allowance.inline_rule)

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


class Body(Schema):
    text: str = Field(max_length=MAX_CHARACTERS)


async def answer(request: Request) -> JSONResponse:
    body = await read_body(request, Body)
    try:
        return await off_loop(lambda: JSONResponse(blocks(body.text)))
    except RecursionError:
        raise ApiError(400, "text: its emphasis is nested too deeply", param="text") from None


def blocks(source: str) -> list[Node]:
    """Each has `at`, the start of its first line. Places count UTF-16 units, as JavaScript does."""
    allowance = Allowance(source)
    try:
        tree, cursor = SyntaxTreeNode(Parser(allowance).parse(source)), Cursor(source, allowance)
        return [cursor.block(node) for node in tree.children]
    except TooMuchWork:
        return [_element("p", [{"text": source, "at": 0}]) | {"at": 0}]


def _element(tag: str, children: list[Node], **attributes: object) -> Node:
    return {"tag": tag, "attributes": attributes, "children": children}


class Cursor:
    def __init__(self, source: str, allowance: Allowance) -> None:
        self._source, self._allowance = source, allowance
        self._lines = [0, *(end.end() for end in LINE_END.finditer(source)), len(source)]
        self._units = list(accumulate((1 + (c > "\uffff") for c in source), initial=0))
        self._at = self._end = 0
        self._is_in_link = False

    def block(self, node: SyntaxTreeNode) -> Node:
        assert node.map
        (element,) = self._convert(node)
        return element | {"at": self._units[self._lines[node.map[0]]]}

    def _convert(self, node: SyntaxTreeNode) -> list[Node]:
        if node.map:
            self._at = max(self._at, self._lines[node.map[0]])
            self._end = self._lines[node.map[1]]
        match node.type:
            case "text" | "text_special":
                return self._text(node.content, node.markup)
            case "formula":
                return self._formula(node)
            case "definition":
                written = self._source[self._at : self._end].rstrip()
                return [_element("p", self._text(written), **{"class": "note"})]
            case "hardbreak":
                return self._text("\n")
            case "code_inline":
                self._pass(node.markup)
                code = _element("code", self._text(node.content))
                self._pass(node.markup)
                return [code]
            case "fence" | "code_block":
                return [self._code(node)]
            case "link" | "image":
                return self._link(node)
            case "inline":
                return self._children(node)
            case "list_item":
                self._pass(node.info + node.markup)
            case "table" if self._loses_cells(node):
                return [
                    _element("pre", self._text(self._source[self._at : self._end]), language="")
                ]
            case "th" | "td" if style := node.attrs.get("style"):
                side = str(style).removeprefix("text-align:")
                return [_element(node.tag, self._children(node), align=side)]
        children = self._children(node)
        return children if node.hidden else [_element(node.tag, children, **node.attrs)]

    def _children(self, node: SyntaxTreeNode) -> list[Node]:
        return [converted for child in node.children for converted in self._convert(child)]

    def _loses_cells(self, table: SyntaxTreeNode) -> bool:
        """A row's cells beyond the header's are dropped, as after a bar within a formula."""
        lines = self._source[self._at : self._end].splitlines()
        counts = (
            len(re.split(r"(?<!\\)\|", line.lstrip("> \t").strip().strip("|"))) for line in lines
        )
        return max(counts) > len(table.children[0].children[0].children)

    def _formula(self, node: SyntaxTreeNode) -> list[Node]:
        """One that cannot be typeset is shown as it is written."""
        written = self._text(node.markup)
        if formula := formulas.typeset(node.content, node.info):
            written = [{"formula": formula, "source": node.markup}]
        return [_element("p", written)] if node.map else written

    def _code(self, node: SyntaxTreeNode) -> Node:
        if node.type == "fence":
            assert node.map
            self._at = self._lines[node.map[0] + 1]
        return _element("pre", self._text(node.content), language=node.info.strip())

    def _link(self, node: SyntaxTreeNode) -> list[Node]:
        """An image becomes a link to it, so nothing is loaded until the user asks."""
        address = str(node.attrs.get("href") or node.attrs.get("src", ""))
        self._allowance.spend(len(address) // ADDRESS_PER_STEP)
        was_in_link, self._is_in_link = self._is_in_link, True
        children = self._children(node) or [{"text": address, "at": self._units[self._at]}]
        self._is_in_link = was_in_link
        if end := LINK_END.match(self._source, self._at, self._end):
            self._at = end.end()
        if was_in_link or not address:
            return children
        title = {"title": node.attrs["title"]} if "title" in node.attrs else {}
        return [_element("a", children, href=address, target="_blank", rel="noreferrer", **title)]

    def _text(self, text: str, written: str = "") -> list[Node]:
        """Line by line, because the source has the marks of lists and quotes between them."""
        lines = re.findall(r".*\n|.+", text)
        return [{"text": line, "at": self._pass(written or line)} for line in lines]

    def _pass(self, text: str) -> int:
        """Move past the next `text` and give its place. If the parser has reworded it, stay."""
        for spelling in text, text.removesuffix("\n"):
            if (start := self._source.find(spelling, self._at, self._end)) >= 0:
                self._at = start + len(spelling)
                return self._units[start]
        return self._units[self._at]
