"""The Markdown tree that the page draws, and the places of its text in the source."""

import random
from pathlib import Path

import pytest

from quickset_server.page.markdown import blocks


def walk(nodes):
    for node in nodes:
        yield node
        yield from walk(node.get("children", ()))


def outline(nodes):
    return "".join(
        f"{node['tag']}({outline(node['children'])})" if "tag" in node else node.get("text", "TeX")
        for node in nodes
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("- a\n  1. *b*\n- ~~c~~", "ul(li(aol(li(em(b))))li(s(c)))"),
        ("a|b\n-|-\n`c\\|d`|", "table(thead(tr(th(a)th(b)))tbody(tr(td(code(c|d))td())))"),
        ("> ~~~\n> a\n>   b", "blockquote(pre(a\n  b))"),
        ("def f():\r\n    return 1", "p(def f():\n    return 1)"),
        ("<script>a</script> &lt; \\*", "p(<script>a</script> &lt; *)"),
        (
            "2**10 and 3**4, a*b*c, __init__ and **bold**",
            "p(2**10 and 3**4, a*b*c, __init__ and strong(bold))",
        ),
        (r"C:\.config\\x and \d+\.", r"p(C:\.config\\x and \d+\.)"),
        (r"\(a_1\) $P(A|B)$ $$x$$ \[y\]", "p(TeX TeX TeX TeX)"),
        ("$5 or $6, $A/$B, `$x$`", "p($5 or $6, $A/$B, code($x$))"),
        ("So\n$$\na\n- b\n=\nc\n$$\nEnd", "p(So)p(TeX)p(End)"),
        (r"$\unknown{x}$ $a^$ $5% * 2$", r"p($\unknown{x}$ $a^$ $5% * 2$)"),
        (
            "[a]\n\n[a]: http://a.bc\n[b]: http://b.cd",
            "p(a(a))p([a]: http://a.bc)p([b]: http://b.cd)",
        ),
        ("```md\na\n```py\nb\n```\nc\n```\nEnd", "pre(a\n```py\nb\n```\nc\n)p(End)"),
        ("a|b\n-|-\nc|$P(A|B)$", "pre(a|b\n-|-\nc|$P(A|B)$)"),
        (
            "see main.py or https://example.com/a_b_.",
            "p(see main.py or a(https://example.com/a_b_).)",
        ),
        ("[![a](http://example.com/a.png)](http://example.com)", "p(a(a))"),
        ("![](http://example.com)", "p(a(http://example.com))"),
    ],
)
def test_elements(source, expected):
    assert outline(blocks(source)) == expected


@pytest.mark.parametrize(
    "address", ["javascript:f()", "JAVA&#83;CRIPT:f()", "data:image/png;base64,AA", "//host", "/v1"]
)
def test_only_web_and_mail_addresses_become_links(address):
    source = f"[a]({address}) ![b]({address}) <{address}> [c]\n\n[c]: {address}"
    assert {node.get("tag") for node in walk(blocks(source))} == {"p", None}


@pytest.mark.parametrize(
    "source",
    [
        "1. ‸1",
        "[a](http://b.c/d)‸d",
        "😀 **‸😀**",
        "```a\n‸a\n```",
        "a\r\n\r\n- b\r\n  ‸b",
        "a|‸a\n-|-",
    ],
)
def test_text_is_placed_where_it_stands_and_not_at_its_likeness(source):
    before, after = source.split("‸")
    last = [node for node in walk(blocks(before + after)) if "text" in node][-1]
    assert last["at"] == len(before.encode("utf-16-le")) // 2


def test_any_text_parses_and_its_places_rise():
    pieces = [
        *"ab \n\n\t\r\0*_`~|>#-[]()!<\\😀",
        "```",
        "1. ",
        "-|-",
        "$",
        "$$",
        "&amp;",
        "http://a.bc",
        "]: ",
    ]
    rng = random.Random(0)
    for _ in range(300):
        source = "".join(rng.choices(pieces, k=40))
        places = [node["at"] for node in walk(blocks(source)) if "text" in node]
        assert places == sorted(places), source


@pytest.mark.parametrize(
    "source",
    [
        ("|" * 200 + "\n" + "-|" * 199 + "\n" + "a\n" * 300 + "\n") * 4,
        "[a]: http://a.bc/" + "x" * 2000 + "\n\n" + "[a] " * 500,
        "> # a\nb\n" * 500,
        ">" * 99 + "a\n" * 2000,
        "![" * 500,
    ],
    ids=["padded tables", "one long address", "lazy quotes", "deep quotes", "brackets"],
)
def test_a_text_that_asks_for_far_more_work_than_its_length_stays_as_written(source):
    assert outline(blocks(source)) == f"p({source})"


def test_dense_but_honest_markdown_is_parsed():
    header = "|" + "a|" * 20 + "\n|" + "-|" * 20 + "\n"
    for table in header + ("|" + "1|" * 20 + "\n") * 100, header + "|1|\n" * 10:
        assert outline(blocks(table)).startswith("table(")
    page = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    assert {"h2", "table", "pre", "ul"} <= {node["tag"] for node in blocks(page)}
