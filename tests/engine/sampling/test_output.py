"""The end of a reply, where it falls inside an accepted run."""

from unittest import mock

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from helpers import Script, run
from quickset_engine import Request
from quickset_engine.sampling.output import Detokenizer, StopMatcher

EOS = "<|im_end|>"


@pytest.fixture(scope="module", params=[1, 9], ids=["plain", "oracle"])
def scripted(request, checkpoint, make_engine):
    engine = make_engine(checkpoint(), drafter="lookup", rows=request.param, context=64)
    return engine, Script(engine)


def finish(scripted, pieces, **fields):
    engine, script = scripted
    script.write(*pieces)
    seq, updates = engine.submit(Request([1, 2, 3], **fields)), []
    with mock.patch.object(engine.scheduler.prefix_cache, "insert"):  # which would take its cache
        while not seq.finish_reason:
            updates += [update for _, update in engine.step()]
    seq.flush()
    assert seq.cache.length == len(seq.tokens) - 1, "the cache must end where the reply does"
    assert sum(len(update.tokens) for update in updates) == len(seq.reply)
    return "".join(update.text for update in updates), len(seq.reply), seq.finish_reason


def test_the_oracle_fills_whole_runs(scripted):
    engine, script = scripted
    script.write("abcdefg")
    *_, last = run(engine, [1], max_tokens=19)
    assert last.timings.tokens_per_round == engine.options.rows


def test_nothing_after_eos_counts(scripted):
    assert finish(scripted, ["a", "ok", EOS, "junk"]) == ("aok", 3, "stop")


def test_ignore_eos_goes_on(scripted):
    result = finish(scripted, ["ok", EOS, "junk"], ignore_eos=True, max_tokens=3)
    assert result == ("okjunk", 3, "length")


@pytest.mark.parametrize("limit", range(1, 13))
def test_the_limit_is_exact(scripted, limit):
    letters = "abcdefghijklmnop"
    assert finish(scripted, [letters], max_tokens=limit) == (letters[:limit], limit, "length")


def test_the_context_is_a_limit_too(scripted):
    assert finish(scripted, ["abc"], max_tokens=1000)[1:] == (61, "length")


def test_a_stop_string_may_span_tokens(scripted):
    assert finish(scripted, ["red", " fo", "x ran", "junk"], stop=["fox"]) == ("red ", 3, "stop")


@pytest.mark.parametrize("limit", [3, 5])
def test_a_stop_string_wins_over_the_limit(scripted, limit):
    assert finish(scripted, ["ab#cdef"], stop=["#"], max_tokens=limit) == ("ab", 3, "stop")


def test_the_beginning_of_a_stop_string_is_released_at_the_end(scripted):
    assert finish(scripted, ["red", " fo", EOS], stop=["fox"]) == ("red fo", 3, "stop")


def test_characters_are_never_split(scripted):
    assert finish(scripted, [" 🦊語\0", EOS]) == (" 🦊語\0", 10, "stop")
    assert finish(scripted, ["a🦊"], max_tokens=3) == ("a\ufffd", 3, "length")


def test_the_matcher_agrees_with_searching_the_whole_text():
    rng = np.random.default_rng(0)

    def word(longest):
        return "".join(rng.choice(list("abc"), rng.integers(1, longest + 1)))

    for _ in range(500):
        stops, pieces = [word(5), word(5)], [word(3) for _ in range(6)]
        matcher, sent, seen = StopMatcher(stops), "", ""
        for piece in pieces:
            sent, seen = sent + matcher.push(piece), seen + piece
            hits = [seen.index(stop) for stop in stops if stop in seen]
            assert bool(hits) == (matcher.matched is not None)
            if hits:
                break
        assert sent + matcher.finish() == seen[: min(hits, default=None)]


@pytest.mark.parametrize(
    ("prompt", "reply", "text"),
    [
        ("日本".encode(), "語".encode(), "語"),
        ("日本".encode(), "語".encode()[:1], "\ufffd"),
        ("🦊é".encode(), b"ab", "ab"),
        ("\ufffd".encode(), b"ab", "ab"),
        ("日".encode()[:2], "本".encode(), "本"),
    ],
)
def test_the_prompts_end_never_spoils_a_reply_with_byte_fallback(prompt, reply, text):
    tokenizer = Tokenizer(models.BPE({f"<0x{n:02X}>": n for n in range(256)}, []))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    detokenizer = Detokenizer(tokenizer.decode, list(prompt[-4:]))
    assert "".join(map(detokenizer.push, reply)) + detokenizer.finish() == text
