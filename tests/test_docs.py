"""The manual against the product."""

import re
from pathlib import Path

import pytest

import quickset_engine
from quickset_engine import Engine, Options

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_library_example_runs(home, monkeypatch, capsys):
    monkeypatch.setattr(quickset_engine, "Options", lambda **kw: Options(home=home, **kw))
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1], {})
    assert "tokens per round" in capsys.readouterr().out


def test_the_public_names_are_those_listed(checkpoint, home):
    table = (ROOT / "docs/python.md").read_text().partition("## What is public")[2]
    assert set(re.findall(r"`([A-Z][a-z]\w+)", table)) == set(quickset_engine.__all__)
    engine = Engine(checkpoint(), Options(home=home, drafter="none"))
    for name, value in ("Engine", engine), ("Seq", engine.submit(quickset_engine.Request([1]))):
        members = re.search(rf"(?m)^\| `{name}.*?\| (.*)", table)[1]
        assert all(hasattr(value, member) for member in re.findall(r"`(\w+)", members))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor
