"""The families that need more than the seam, held to what the others are."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchLinear
from test_families import stock_reply
from test_tree_pass import Stock, assert_bit_identical, crooked_path, verify

import tiny
from helpers import cached_and_resumed, floats, random_tree, run
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import Segment, load_model, seam
from quickset_engine.models.attention import attend
from quickset_engine.tree import Tree


@pytest.mark.parametrize("family", tiny.ADAPTED)
def test_growing_trees_beside_a_neighbour_match_stock_decoding(checkpoint, backend, family):
    """The reference back end also hands prefill to mlx-lm's mixers, as a GPU does."""
    rng = np.random.default_rng(1)
    traits = replace(backend.traits, prefill_records=backend.traits.packs_weights)
    model = load_model(open_checkpoint(checkpoint(family)), replace(backend, traits=traits))
    assert not model.no_trees
    stock, cache, neighbour = Stock(checkpoint(family)), model.new_cache(), model.new_cache()
    for length in 9, 2, 1:
        chunk = Tree.chain(rng.integers(256, size=length).tolist())
        (logits,) = model.forward([Segment(cache, chunk, length, is_prefill=True)])
        np.testing.assert_allclose(floats(logits), stock.logits(chunk), atol=5e-4)
        cache.commit(range(length))
        stock.commit([length - 1])

        tree = random_tree(rng, 10)
        first = verify(model, cache, Tree(tree.tokens[:3], tree.parents[:3]))
        beside = Segment(neighbour, random_tree(rng, 3), 1)
        rest = floats(model.forward([beside, Segment(cache, tree, 7)])[1])
        np.testing.assert_allclose(np.concatenate([first, rest]), stock.logits(tree), atol=5e-4)
        neighbour.commit([0])
        cache.commit(path := crooked_path(rng, tree))
        stock.commit(path)
        cache = cached_and_resumed(model, cache)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.parametrize("family", tiny.ADAPTED)
def test_logits_depend_on_the_path_alone(checkpoint, best_backend, family, bits):
    model = load_model(
        open_checkpoint(checkpoint(family, dtype="bfloat16", bits=bits)), best_backend
    )
    assert not model.no_trees
    assert_bit_identical(model, np.random.default_rng(4), prompt_length=170)


def test_a_latent_is_stored_once(checkpoint, best_backend):
    model = load_model(open_checkpoint(checkpoint("deepseek_v3")), best_backend)
    per_token = (model.footprint(2**14, 1) - model.footprint(2**13, 1)) / 2**13
    latents = 2 * (tiny.LATENT["kv_lora_rank"] + tiny.LATENT["qk_rope_head_dim"]) * mx.float32.size
    assert latents <= per_token < 1.25 * latents


def test_a_window_on_which_mlx_lm_disagrees_with_itself_is_left_to_it(checkpoint, best_backend):
    folder = checkpoint("plamo3", window_size=4, sliding_window_pattern=2)
    assert "wider window" in load_model(open_checkpoint(folder), best_backend).no_trees


def test_one_list_of_experts_serves_all_rows(best_backend):
    """As DeepSeek V4.1 asks of them."""
    experts, x = SwitchLinear(32, 8, 3), mx.random.normal((5, 3, 1, 32), key=mx.random.key(0))
    expected = floats(experts(x, indices := mx.arange(3)[None]))
    seam.install_ops(experts, best_backend, attend)
    np.testing.assert_allclose(floats(experts(x, indices)), expected, atol=1e-5)


@pytest.mark.parametrize("family", tiny.ADAPTED)
def test_the_engine_accepts_guesses_and_writes_what_stock_decoding_does(
    make_engine, checkpoint, family
):
    engine = make_engine(checkpoint(family), drafter=checkpoint(family, noise=0.01), rows=6)
    prompt = list(range(40, 60))
    tokens, _, last = run(engine, prompt, max_tokens=16, ignore_eos=True)
    assert tokens == stock_reply(checkpoint(family), prompt, 16)
    assert last.timings.tokens_per_round > 1
