"""Each family through the real loader and server, and what becomes of all the others."""

import copy
import json
import logging
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import granite
from test_tree_pass import Stock, crooked_path, verify

import tiny
from helpers import cached_and_resumed, floats, random_tree, run
from quickset_engine import LoadError, Options, Request
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import Segment, load_model
from quickset_engine.tree import Tree
from quickset_server.config import Config
from servers import HELLO, server_thread


def stock_replies(folder, prompt, count, tie=0.0):
    """Greedy decoding's reply, and those that take the other side where logits are within `tie`."""
    stock = Stock(folder)

    def extend(cache, uncomputed, reply):
        if len(reply) == count:
            yield reply
            return
        for token in uncomputed:
            logits = floats(stock.model(mx.array([[token]]), cache=cache)[0, 0])
        for token in np.flatnonzero(logits >= logits.max() - tie).tolist():
            yield from extend(copy.deepcopy(cache), [token], [*reply, token])

    return extend(stock.cache, prompt, [])


def stock_reply(folder, prompt, count):
    return next(stock_replies(folder, prompt, count))


@pytest.mark.parametrize(("bits", "kernels"), [(None, "auto"), (8, "auto"), (4, "reference")])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_server_writes_what_stock_decoding_writes(checkpoint, home, family, bits, kernels):
    """The quantised CPU kernels round their inputs.

    At 8 bits that moves a logit by up to 0.008, which can tip a near-tie. At 4 bits they are only
    held to their own plain reply.
    """
    changes = {"bits": bits, "head_dim": 32} if bits else {}
    model, drafter = checkpoint(family, **changes), checkpoint(family, noise=0.02, **changes)
    config = Config(
        model=model, engine=Options(home=home, drafter=drafter, rows=6, kernels=kernels)
    )
    with server_thread(config, scripted=False) as server:
        reply = server.chat(temperature=0, max_tokens=24, extra_body={"ignore_eos": True})
        tokenizer = server.model.checkpoint.tokenizer
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)
    replies = stock_replies(model, prompt, 24, tie=0.01 if bits == 8 else 0)
    expected = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in replies]
    assert reply.choices[0].message.content in expected
    assert reply.timings["tokens_per_round"] > 1


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_a_window_wraps_and_its_memory_stays_bounded(checkpoint, backend, family):
    rng = np.random.default_rng(0)
    model, stock = (
        load_model(open_checkpoint(checkpoint(family)), backend),
        Stock(checkpoint(family)),
    )
    cache = model.new_cache()
    while cache.length < 320:
        tree = random_tree(rng, 12) if cache.length % 3 else Tree.chain(range(23))
        np.testing.assert_allclose(verify(model, cache, tree), stock.logits(tree), atol=5e-4)
        cache.commit(path := tree.path(len(tree) - 1))
        stock.commit(path)
    sliding, full = cache.layers
    assert sliding.buffers[0].shape[2] < 170 < 320 < full.buffers[0].shape[2]


@pytest.mark.parametrize("family", [*tiny.RECURRENT, "gemma3_text"])
def test_parking_with_a_pending_path(checkpoint, backend, family):
    rng = np.random.default_rng(1)
    model, stock = (
        load_model(open_checkpoint(checkpoint(family)), backend),
        Stock(checkpoint(family)),
    )
    cache = model.new_cache()
    for park in "flush", "copy", "flush", "copy", None:
        tree = random_tree(rng, 9)
        np.testing.assert_allclose(verify(model, cache, tree), stock.logits(tree), atol=5e-4)
        cache.commit(path := crooked_path(rng, tree))
        stock.commit(path)
        if park == "flush":
            cache.flush()
            cache.flush()  # folding twice would be wrong
        elif park == "copy":
            original, cache = cache, cached_and_resumed(model, cache)
            verify(model, original, random_tree(rng, 5))
            original.commit([0, 1])


@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_stock_prefill_hands_its_state_to_the_trees(checkpoint, backend, family):
    """As on a GPU."""
    rng = np.random.default_rng(2)
    backend = replace(backend, traits=replace(backend.traits, prefill_records=False))
    model, stock = (
        load_model(open_checkpoint(checkpoint(family)), backend),
        Stock(checkpoint(family)),
    )
    cache = model.new_cache()
    for tree in Tree.chain(range(9)), Tree.chain([7]), random_tree(rng, 8), Tree.chain(range(5)):
        (logits,) = model.forward([Segment(cache, tree, len(tree), is_prefill=tree.is_chain)])
        np.testing.assert_allclose(floats(logits), stock.logits(tree), atol=5e-4)
        cache.commit(path := tree.path(len(tree) - 1))
        stock.commit(path)


GPT2 = {"n_ctx": 128, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 128}
GPT2 |= {"layer_norm_epsilon": 1e-5, "num_key_value_heads": 4, "max_position_embeddings": 128}
MAMBA = {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True}
OTHERS = {
    "granite": (tiny.GRANITE, True),
    "phi3": ({"pad_token_id": 0}, True),
    "mixtral": ({"num_local_experts": 4, "num_experts_per_tok": 2}, True),
    "cohere2": ({"sliding_window": 5, "sliding_window_pattern": 2}, True),
    "gpt2": (GPT2, False),
    "mamba": (MAMBA | {"time_step_rank": 4}, False),
    "llama": ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, True),
}


@pytest.mark.parametrize("family", OTHERS)
def test_other_families_speculate_or_decode_plainly(make_engine, tmp_path, caplog, family):
    changes, speculates = OTHERS[family]
    model = tiny.write_model(tmp_path, family, **changes)
    engine = make_engine(model, rows=6)
    assert engine.info.drafter == ("lookup" if speculates else "none")
    assert ("by plain decoding, because" in caplog.text) != speculates

    first = [1, 2, 3, 4, 5, 6, 7] * 3
    second = [*first, *run(engine, first, max_tokens=5, ignore_eos=True)[0], 9, 1, 2]
    prompts = second, first, [*first[:12], 50]
    seqs = [engine.submit(Request(prompt, max_tokens=12, ignore_eos=True)) for prompt in prompts]
    while engine.num_running or engine.num_waiting:
        engine.step()
    assert [seq.reply for seq in seqs] == [stock_reply(model, prompt, 12) for prompt in prompts]
    assert seqs[0].cached_tokens == 25


def test_a_family_that_mixes_its_rows_fails_the_check(make_engine, tmp_path, caplog, monkeypatch):
    stock = granite.MLP.__call__
    monkeypatch.setattr(granite.MLP, "__call__", lambda mlp, x: stock(mlp, mx.cumsum(x, axis=1)))
    caplog.set_level(logging.WARNING)
    assert make_engine(tiny.write_model(tmp_path, "granite", **tiny.GRANITE)).info.drafter == "none"
    assert "off plain decoding's" in caplog.text


def test_a_model_without_trees_cannot_draft(make_engine, checkpoint, tmp_path):
    with pytest.raises(LoadError, match="cannot draft trees"):
        make_engine(checkpoint(), drafter=tiny.write_model(tmp_path, "gpt2", **GPT2))


@pytest.mark.parametrize(("family", "inner"), [("qwen3_5", "qwen3_5"), ("gemma3", "gemma3_text")])
def test_the_text_model_inside_a_multimodal_checkpoint(make_engine, tmp_path, family, inner):
    model = tiny.write_model(tmp_path, inner)
    expected = stock_reply(model, [1, 2, 3], 12)
    config = json.loads((tmp_path / "config.json").read_text())
    text_config = config | {"model_type": f"{family}_text"}
    outer = {"model_type": family, "text_config": text_config, "vocab_size": tiny.VOCAB}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    weights = mx.load(file := str(Path(model, "model.safetensors")))
    mx.eval(weights)
    prefix = "language_model."
    mx.save_safetensors(file, {prefix + k.removeprefix(prefix): v for k, v in weights.items()})
    engine = make_engine(model, rows=4)
    assert (engine.info.drafter, engine.info.context) == ("lookup", 2048)
    assert run(engine, [1, 2, 3], max_tokens=12, ignore_eos=True)[0] == expected
