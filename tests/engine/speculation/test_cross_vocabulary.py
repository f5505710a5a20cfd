"""A draft model with another vocabulary. Equal replies prove little, so these look at guesses."""

import functools
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import tiny
from drafting import guesses
from helpers import SMALL, floats, run
from quickset_engine import LoadError, Request, Sampling
from quickset_engine.sampling.sampler import Sampler
from quickset_engine.speculation.drafters.cross_vocabulary.drafter import CrossVocabularyDrafter

TEXT = """The night ferry leaves from Pier 14 at 21:30, and the morning ferry at 06:45.

def total(lines):
    for line in lines:
        if line.price > 1250:
            yield line.price

Паром отходит ночью, не утром. 夜间渡轮从码头出发。🚢 Understanding the timetable takes time.

"""
VOCAB = 640
# Like Llama 3's: digits in threes, and line ends joined to the punctuation before them.
COARSE = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = ["fine", "coarse", "sentencepiece"]


def train(kind):
    tokenizer, size = Tokenizer(models.BPE()), {"fine": 330, "coarse": 440}.get(kind, 150)
    alphabet = [] if kind == "sentencepiece" else pre_tokenizers.ByteLevel.alphabet()
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        split = pre_tokenizers.Split(Regex(COARSE), "isolated")
        first = split if kind == "coarse" else pre_tokenizers.Digits(individual_digits=True)
        second = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "fine")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, second])
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT if alphabet else TEXT.partition("夜")[0]], trainer)
    return tokenizer if alphabet else as_llama_2(tokenizer)


def as_llama_2(trained):
    """A space is put before the text, and what has no piece is spelled in bytes."""
    model = json.loads(trained.to_str())["model"]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab, merges = {p: i for i, p in enumerate(pieces)}, list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(kind, family="llama"):
        folder = tiny.write_model(tmp_path_factory.mktemp(kind), family, vocab_size=VOCAB)
        tokenizer = train(kind)
        tokenizer.add_special_tokens(tiny.SPECIALS)
        tokenizer.save(f"{folder}/tokenizer.json")
        return folder

    return make


def dictate(model, next_token):
    """The real pass runs, but the logits say `next_token(cache, tree, row)`, or nothing."""
    forward = model.forward

    def scripted(segments):
        results = []
        for s, logits in zip(segments, forward(segments), strict=True):
            rows = range(len(s.tree) - s.outputs, len(s.tree))
            wanted = mx.array([next_token(s.cache, s.tree, row) for row in rows], mx.int32)
            results.append(logits * 0 + 30 * (wanted[:, None] == mx.arange(logits.shape[-1])))
        return results

    model.forward = scripted


def recite(engine, text=TEXT):
    """Have the target write the text after any prompt that begins it. Returns its tokens."""
    tokens = engine.vocabulary.tokens_of(text.encode())
    script = tokens * 2
    dictate(engine.model.target, lambda c, tree, row: script[c.length + tree.depths[row] + 1])
    return tokens


def teach(engine):
    """The draft model knows the text, but goes on only from a token of its own cut."""
    del engine.planner.drafters[0]  # lookup
    (drafter,) = engine.planner.drafters
    ours = drafter._ours
    own = ours.vocabulary.tokens_of(TEXT.encode())
    following = {(ours.text(own[:i]), own[i - 1]): own[i] for i in range(1, len(own))}

    def next_token(cache, tree, row):
        windows = (seq.drafting["model"] for seq in engine.scheduler.running)
        (window,) = (window for window in windows if window.cache is cache)
        read = window.tokens[: cache.length] + [tree.tokens[r] for r in tree.path(row)]
        return following.get((ours.text(read), read[-1]), -1)

    dictate(drafter._model, next_token)


@pytest.mark.parametrize(("ours", "theirs"), [(a, b) for a in KINDS for b in KINDS if a != b])
def test_a_draft_model_that_knows_the_text_gets_far_in_every_round(
    make_engine, model_of, ours, theirs
):
    engine = make_engine(model_of(theirs), drafter=model_of(ours), rows=8)
    tokens = recite(engine)
    teach(engine)
    reply, _, last = run(engine, tokens[:5], max_tokens=len(tokens) - 5)
    assert reply == tokens[5:]
    assert last.timings.tokens_per_round > 4


def test_a_batch_guesses_as_well_as_its_members_do_alone(make_engine, model_of):
    engine = make_engine(model_of("coarse"), drafter=model_of("fine"), rows=6)
    tokens = recite(engine)
    teach(engine)
    requests = [Request(tokens[:start], max_tokens=30) for start in (5, 11, 17)]
    alone = [list(engine.generate(request))[-1].timings.rounds for request in requests]
    seqs = [engine.submit(request) for request in requests]
    while engine.num_running or engine.num_waiting:
        engine.step()
    assert [seq.timings.rounds for seq in seqs] == pytest.approx(alone, abs=1)  # it learns
    assert max(alone) < 10


@pytest.mark.parametrize(
    ("ours", "theirs", "family"),
    [("fine", "sentencepiece", "llama"), ("sentencepiece", "coarse", "qwen3_5")],
)
def test_the_reply_is_that_of_plain_decoding(make_engine, model_of, caplog, ours, theirs, family):
    """Random models write broken UTF-8, control tokens and padding, and cut text as they like."""
    plain = make_engine(model_of(theirs), drafter="none")
    grammar = plain.vocabulary.grammar('start: "{" /[a-z ]{20,40}/ "}"')
    warm = Sampling(temperature=1.5, seed=5)
    end = plain.tokenizer.eos_token_id
    cases = [([end], {}), ([VOCAB - 1, 7, 130], {"sampling": warm, "max_tokens": 90})]
    cases += [([9, 9], {"sampling": warm, "grammar": grammar, "ignore_eos": False})]
    for rows in 12, None:
        engine = make_engine(model_of(theirs), drafter=model_of(ours, family), rows=rows)
        assert isinstance(engine.planner.drafters[1], CrossVocabularyDrafter)
        for prompt, fields in cases:
            fields = {"max_tokens": 24, "ignore_eos": True} | fields
            assert run(engine, prompt, **fields)[0] == run(plain, prompt, **fields)[0]
    assert not [record for record in caplog.records if record.exc_info]


def started(engine, prompt, **fields):
    seq = engine.submit(Request(prompt, **fields))
    while not seq.reply:
        engine.step()
    return seq


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_after_many_rounds_it_guesses_as_one_that_read_the_text_afresh(
    make_engine, model_of, family
):
    engine = make_engine(model_of("coarse"), drafter=model_of("fine", family), rows=8)
    tokens, drafter = recite(engine), engine.planner.drafters[1]
    seq = started(engine, tokens[:3])
    for _ in range(8):
        for _ in range(4):
            engine.step()
        ours, window = guesses(drafter, seq), seq.drafting["model"]
        seq.drafting["model"] = drafter.new_state()
        assert ours[()] == pytest.approx(guesses(drafter, seq)[()], abs=1e-3)
        seq.drafting["model"] = window


def test_the_next_turn_goes_on_from_the_window_of_the_last(make_engine, model_of):
    engine = make_engine(model_of("coarse"), drafter=model_of("fine"), rows=4)
    tokens, drafter = recite(engine, TEXT * 3), engine.planner.drafters[1]
    run(engine, tokens[:150], max_tokens=20)
    seq = started(engine, tokens[:180])
    assert seq.cached_tokens > 160 and seq.drafting["model"].cache.length > 150
    resumed = guesses(drafter, seq)[()]
    seq.drafting["model"] = drafter.new_state()
    assert resumed == pytest.approx(guesses(drafter, seq)[()], abs=1e-3)


@pytest.fixture(scope="module")
def real(make_engine, model_of):
    """SmolLM2 drafts for a target with a vocabulary of our own."""
    engine = make_engine(model_of("coarse"), drafter=SMALL, rows=8)
    del engine.planner.drafters[0]
    return engine


def likeliest(engine, text, **fields):
    """The guesses after this text, the best first."""
    tokens = engine.vocabulary.tokens_of(text.encode())
    seq = started(engine, tokens[:-1], **fields)
    seq.tokens[-1] = tokens[-1]
    found = guesses(engine.planner.drafters[0], seq)[()]
    engine.cancel(seq)
    return {engine.vocabulary.bytes_of(token): q for token, q in found.items()}


@pytest.mark.cpu_kernels
def test_a_real_model_goes_on_from_inside_one_of_its_tokens(real):
    found = likeliest(real, "The capital of France is Par")
    assert b"is".startswith(max(found, key=found.get)) and max(found.values()) > 0.8


@pytest.mark.cpu_kernels
def test_a_grammar_gives_the_forbidden_tokens_share_to_the_others(real):
    free = likeliest(real, "One, two, three,")
    assert max(free, key=free.get).startswith(b" f")
    seq = started(real, real.vocabulary.tokens_of(b"One, two, three,"))
    drafter, allowed = real.planner.drafters[0], np.ones(VOCAB, bool)
    seq.tokens[len(seq.request.prompt) - 1 :] = seq.request.prompt[-1:]
    before = guesses(drafter, seq)[()]
    best, second, *_ = sorted(before, key=before.get, reverse=True)
    allowed[best] = False
    alignment = drafter._alignments[seq.drafting["model"]]
    after = {guess.token: guess.q for guess in alignment.guesses((), allowed)}
    real.cancel(seq)
    assert best not in after
    assert after[second] == pytest.approx(before[second] / (1 - before[best]), rel=0.01)


def test_guesses_are_ranked_with_the_targets_noise(make_engine, model_of):
    """At a temperature that drowns all logits, the first guess is the one with the most noise."""
    engine = make_engine(model_of("coarse"), drafter=model_of("fine"), rows=8)
    for seed in range(6):
        seq = started(engine, [70, 71], sampling=Sampling(temperature=1e3, seed=seed))
        flat = seq.sampler.scores(engine.model.backend, mx.zeros((1, VOCAB)), [len(seq.tokens)])
        found = guesses(engine.planner.drafters[1], seq)[()]
        assert len(found) > 2
        assert max(found, key=found.get) == max(found, key=floats(flat)[0].item)
        engine.cancel(seq)


def test_a_few_tokens_noise_is_that_of_the_whole_row(backend):
    sampler, tokens = Sampler(Sampling(temperature=0.7, seed=-3), choice=2), [0, 5, 4097, 99_999]
    row = floats(sampler.scores(backend, mx.zeros((1, 100_000)), [41]))[0]
    np.testing.assert_allclose(sampler.noise(41, tokens), row[tokens], atol=1e-4)


def test_a_tokenizer_that_has_no_bytes_is_refused(make_engine, checkpoint, tmp_path):
    drafter = tiny.write_model(tmp_path)
    words = Tokenizer(models.WordLevel({"<|im_end|>": 0, "cat": 1}, "<|im_end|>"))
    words.save(str(Path(drafter, "tokenizer.json")))
    with pytest.raises(LoadError, match="tokenizer"):
        make_engine(checkpoint(), drafter=drafter)
