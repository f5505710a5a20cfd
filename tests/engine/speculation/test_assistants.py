"""Gemma 4's assistants, by their guesses. mlx-vlm wrote the fixtures and what to expect of them."""

import json
from pathlib import Path

import mlx.core as mx
import pytest

import tiny
from drafting import (
    PROMPT,
    TEXT,
    assert_as_fresh,
    assert_as_reference,
    guesses,
    start,
    stored,
    write,
    write_target,
)
from helpers import run
from quickset_engine import LoadError, Sampling
from quickset_engine.models import Segment
from quickset_engine.tree import Tree

FOLDER = Path(__file__).parents[2] / "fixtures" / "assistants"
HEADS = ["dense", "clustered"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("gemma4"), FOLDER / "gemma4")


@pytest.fixture
def load(make_engine, target):
    def make(folder, **options):
        engine = make_engine(target, drafter=str(FOLDER / folder), rows=8, **options)
        del engine.planner.drafters[0]  # lookup
        return engine, engine.planner.drafters[0]

    return make


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("head", HEADS)
def test_guesses_are_mlx_vlms(load, head, kernels):
    assert_as_reference(*load(head, kernels=kernels), FOLDER / head)


@pytest.mark.parametrize("quantize", [None, 4])
def test_the_reply_is_that_of_plain_decoding(make_engine, load, checkpoint, tmp_path, quantize):
    config = json.loads((FOLDER / "gemma4/config.json").read_text())
    config |= {"tie_word_embeddings": True}
    model = tiny.write_model(tmp_path, config.pop("model_type"), bits=quantize, **config)
    plain = make_engine(model, drafter="none")
    drafted = make_engine(model, drafter=str(FOLDER / "clustered"), rows=8)
    for sampling in Sampling(), Sampling(temperature=0.8, top_k=20, seed=3):
        fields = {"sampling": sampling, "max_tokens": 16, "ignore_eos": True}
        assert run(drafted, PROMPT, **fields)[0] == run(plain, PROMPT, **fields)[0]
    assert guesses(drafted.planner.drafters[1], start(drafted, PROMPT))


def test_a_batch_guesses_as_its_members_do_alone(load):
    engine, drafter = load("clustered")
    warm = Sampling(temperature=0.9, seed=1)
    seqs = [start(engine, TEXT[:3]), start(engine, TEXT[9:], sampling=warm), start(engine, PROMPT)]
    for seq in seqs:
        seq.commit()
    for seq, tree in zip(seqs, engine.planner.propose(seqs).trees, strict=True):
        assert engine.planner.propose([seq]).trees == [tree]
        assert len(tree) == 8
        assert_as_fresh(engine, drafter, seq)


def test_a_resumed_sequence_guesses_as_a_cold_one(load):
    engine, drafter = load("dense")
    reply, *_ = run(engine, first := TEXT * 7, max_tokens=9, ignore_eos=True)
    seq = start(engine, [*first, *reply, 1])
    assert seq.cached_tokens >= len(first)
    assert_as_fresh(engine, drafter, seq)


def test_early_chunks_skip_the_layers_that_keep_no_cache(load):
    """They are most of a small Gemma 4, and only the last chunk's hidden states are read."""
    engine, drafter = load("dense")
    model = engine.model.target
    model.module.layers[-1].layer_scalar = mx.array([mx.nan])
    cache = model.new_cache()
    cache.subscribers = [state := drafter.new_state()]
    for outputs in 0, 1:
        model.forward([Segment(cache, Tree.chain(PROMPT), outputs, is_prefill=True)])
        cache.commit(range(len(PROMPT)))
        assert mx.isnan(state.queued[-1]).any() == bool(outputs)


@pytest.mark.parametrize(
    ("outer", "inner", "cause"),
    [
        ({"backbone_hidden_size": 64}, {}, "backbone_hidden_size is 64, but the model has 32"),
        ({}, {"global_head_dim": 32}, "global_head_dim is 32, but the model has 16"),
        ({}, {"vocab_size": 300}, "vocab_size is 300"),
    ],
)
def test_the_assistant_of_another_size_is_refused(load, tmp_path, outer, inner, cause):
    config, tensors = stored(FOLDER / "dense")
    config |= outer | {"text_config": config["text_config"] | inner}
    with pytest.raises(LoadError, match=cause):
        load(write(tmp_path, config, tensors))


def test_it_serves_only_gemma_4(make_engine, checkpoint):
    with pytest.raises(LoadError, match="only for Gemma 4"):
        make_engine(checkpoint(), drafter=str(FOLDER / "dense"))
