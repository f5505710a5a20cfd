"""Thought budgets, shortest replies and stop tokens, with and without speculation."""

import pytest

from helpers import Script, run, spell
from quickset_engine import Request, RequestError, Sampling, ThoughtBudget

EOS = "<|im_end|>"


@pytest.fixture(scope="module", params=[1, 9], ids=["plain", "oracle"])
def reply(request, checkpoint, make_engine):
    engine = make_engine(checkpoint(), drafter="lookup", rows=request.param)
    script = Script(engine)

    def reply(*pieces, **fields):
        script.write(*pieces)
        return run(engine, [1, 2, 3], **{"max_tokens": 60} | fields)[1]

    reply.engine = engine
    return reply


def budget(tokens, **fields):
    return ThoughtBudget(tokens=tokens, opener="<t>", closer="</t>", **fields)


@pytest.mark.parametrize(
    ("script", "thought", "text"),
    [
        (" <t>abcdefghijkl", budget(3), " <t>abc\n</t>ijkl"),
        ("abcdefghijkl", budget(2, is_open=True), "ab\n</t>hijkl"),
        ("<t>abcdefg", budget(0), "<t>\n</t>fg"),
        ("<t>a語bcdefg", budget(2), "<t>a語\n</t>g"),
        ("<t>a</t>bcdefghijkl", budget(5), None),
        ("<t>a[call]bcdefghijkl", budget(9, other_ends=["[call]"]), None),
        ("No <t>abcdefghijkl", budget(1), None),
    ],
)
def test_a_thought_is_closed_at_its_budget(reply, script, thought, text):
    assert reply(script, EOS, thought=thought) == (text or script)


def test_a_grammar_takes_over_from_a_closed_thought(reply):
    lark = 'start: thought "yes"\nthought[lazy]: /(?s:.*)<\\/t>/'
    grammar = reply.engine.vocabulary.grammar(lark)
    text = reply("abcdefg", "yes", EOS, thought=budget(2, is_open=True), grammar=grammar)
    assert text == "ab\n</t>yes"


def test_nothing_ends_a_reply_before_min_tokens(reply):
    assert reply("a", EOS, "c", EOS, min_tokens=3)[::2] == "ac"
    assert reply("a#b#c", min_tokens=2, stop=["#"]) == "a#b"
    grammar = reply.engine.vocabulary.grammar('start: "a"')
    assert reply("a", EOS, min_tokens=5, grammar=grammar) == "a"
    with pytest.raises(RequestError, match="min_tokens"):
        Request([1], min_tokens=3, max_tokens=2)


def test_stop_tokens_end_a_reply_even_if_eos_does_not(reply):
    stops = spell(reply.engine.tokenizer, "junk")
    assert reply("a", EOS, "b", "junk", "c", stop_tokens=stops, ignore_eos=True) == "ab"


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_speculation_stays_on_and_changes_nothing(checkpoint, make_engine, temperature):
    plain = make_engine(checkpoint(), drafter="none")
    drafting = make_engine(checkpoint(), drafter=checkpoint(noise=0.05), rows=8)
    for n in range(5, 9):
        fields = {"thought": budget(n, is_open=True), "min_tokens": 2 * n, "max_tokens": 40}
        fields |= {"sampling": Sampling(temperature=temperature, seed=n)}
        tokens, text, last = run(drafting, [n], stop_tokens=range(100, 140), **fields)
        assert tokens == run(plain, [n], stop_tokens=range(100, 140), **fields)[0]
        assert "\n</t>" in text
        assert len(tokens) > 2 * n
        assert last.timings.tokens_per_round > 1.5
