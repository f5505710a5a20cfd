"""A wrong drafter only makes a reply slow. So these look at its guesses, not at the text."""

import io
import logging
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import tiny
from drafting import (
    BLOCKS,
    DRAFTERS,
    FIXTURES,
    PROMPT,
    STATES,
    TEXT,
    assert_as_reference,
    expected,
    guesses,
    start,
)
from helpers import floats, run
from quickset_cpu.kernels import CpuKernels
from quickset_engine import Sampling
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import Segment, load_model
from quickset_engine.speculation.builder import Node
from quickset_engine.speculation.drafters import Ask
from quickset_engine.tree import Tree


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", DRAFTERS)
def test_guesses_are_the_reference_implementations(load, name, kernels, monkeypatch):
    pack = CpuKernels._matrix

    def unrounded(self, weight, scales=(), bits=0, mode="affine"):
        """The reference has exact activations, and the kernels round them beside NVFP4."""
        matrix = pack(self, weight, scales, bits, mode)
        return pack(self, matrix.rows(mx.arange(len(weight)))) if mode == "nvfp4" else matrix

    monkeypatch.setattr(CpuKernels, "_matrix", unrounded)
    assert_as_reference(*load(name, kernels=kernels), name)


@pytest.mark.parametrize("name", ["dflash", "dflash2"])
def test_chains_are_those_of_zlabs_own_loop(load, name):
    engine, _ = load(name, rows=5, chain=True)
    forward, chains = engine.model.target.forward, []
    engine.model.target.forward = lambda s: chains.append(list(s[0].tree.tokens)) or forward(s)
    *_, last = run(engine, PROMPT, max_tokens=56, ignore_eos=True)
    theirs = expected(name)["chains"]
    assert chains[1 : 1 + len(theirs)] == theirs
    assert len(theirs) > 8 and last.timings.tokens_per_round > 1.3


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "nemotron_h"])
def test_aux_layers_are_the_hidden_states_of_the_accepted_path(checkpoint, best_backend, family):
    model = load_model(open_checkpoint(checkpoint(family)), best_backend)
    crooked, straight = model.new_cache(), model.new_cache()
    for cache in crooked, straight:
        aux_layers = [model.num_layers, 1, -1, model.num_layers - 1]
        cache.subscribers = [SimpleNamespace(aux_layers=aux_layers, reads_prompt=True, queued=[])]
    tree = Tree((5, 6, 7, 8, 9), (-1, 0, 0, 1, 2))
    segments = [Segment(crooked, tree, 1), Segment(straight, Tree.chain([5, 7, 9]), 3)]
    _, logits = model.forward(segments)
    crooked.commit([0, 2, 4])
    straight.commit([0, 1, 2])
    np.testing.assert_allclose(
        floats(*crooked.subscribers[0].queued), floats(*straight.subscribers[0].queued), atol=1e-4
    )
    normed, _, embedded, last = mx.split(*crooked.subscribers[0].queued, 4, axis=-1)
    np.testing.assert_allclose(floats(model.head(normed)), floats(logits), atol=1e-4)
    np.testing.assert_array_equal(floats(embedded), floats(model.embed(mx.array([5, 7, 9]))))
    assert not mx.allclose(last, normed, atol=0.1)


@pytest.mark.parametrize("name", DRAFTERS)
def test_the_reply_is_that_of_plain_decoding(make_engine, target_of, name):
    plain = make_engine(target_of(name), drafter="none")
    rows = None if name in ("dflash", "mtp") else 8  # None: under the budget
    drafted = make_engine(target_of(name), drafter=str(FIXTURES / name), rows=rows)
    for sampling in Sampling(), Sampling(temperature=0.8, top_k=20, top_p=0.9, seed=3):
        fields = {"sampling": sampling, "max_tokens": 16, "ignore_eos": True}
        assert run(drafted, PROMPT * 2, **fields)[0] == run(plain, PROMPT * 2, **fields)[0]


@pytest.mark.parametrize("name", BLOCKS)
def test_a_round_waits_for_the_device_twice(load, name, monkeypatch):
    engine, _ = load(name)
    for prompt, temperature in (TEXT, 0), (PROMPT, 1):
        start(engine, prompt, sampling=Sampling(temperature=temperature, seed=0))
    waits, evaluate = [], mx.eval

    def counted(*arrays):
        waits.append(sum(array.size for _, array in tree_flatten(arrays)))
        evaluate(*arrays)

    def reading(read):
        def checked(array, *args, **kwargs):
            if isinstance(array, mx.array):
                mx.export_to_dot(graph := io.StringIO(), array)
                assert "->" not in graph.getvalue(), "reading a lazy array is another wait"
            return read(array, *args, **kwargs)

        return checked

    monkeypatch.setattr(mx, "eval", counted)
    monkeypatch.setattr(np, "asarray", reading(np.asarray))
    for method in "tolist", "item", "__bool__", "__int__", "__float__":
        monkeypatch.setattr(mx.array, method, reading(getattr(mx.array, method)))
    for _ in range(5):
        engine.step()
    assert len(waits) == 2 * 5
    assert max(waits) < 2 * 4 * tiny.VOCAB  # less than the logits


def test_mtp_follows_another_sources_guesses_in_one_step(make_engine, target_of):
    engine = make_engine(target_of("mtp"), drafter=str(FIXTURES / "mtp"), rows=8)
    _, drafter = engine.planner.drafters
    seq = start(engine, PROMPT * 3)
    seq.tokens[-1] = PROMPT[0]
    node = engine.planner.propose([seq]).drafts[0].root
    alone = start(engine, PROMPT * 3)
    alone.tokens[-1] = PROMPT[0]
    engine.planner.drafters, engine.planner._max_nodes = [drafter], 1
    parent = engine.planner.propose([alone]).drafts[0].root
    for token in PROMPT[1:3]:
        node, parent = node.children[token], Node(token, parent)
        drafter.step([Ask(alone, [parent])])
        ((_, offer),) = parent.offers
        together = {child.token for child in node.ranked if "mtp" in child.sources}
        assert together == {guess.token for guess in offer()}


@pytest.mark.parametrize("name", STATES)
def test_the_first_guess_is_drawn_with_the_targets_noise(load, name):
    """At a temperature that drowns all logits, only shared noise can make the two agree."""
    engine, drafter = load(name)
    agreed = 0
    for seed in range(12):
        seq = start(engine, PROMPT, sampling=Sampling(temperature=1e3, seed=seed))
        flat = seq.sampler.scores(
            engine.model.backend, mx.zeros((1, tiny.VOCAB)), [len(seq.tokens)]
        )[0]
        seq.sampler.is_greedy = True
        candidates = list(guesses(drafter, seq)[()])
        seq.sampler.is_greedy = False
        best, *_ = guesses(drafter, seq)[()]
        agreed += bool(flat[best] >= flat[mx.array(candidates)].max())
        engine.cancel(seq)
    assert agreed >= 11


@pytest.mark.parametrize(("rows", "depths"), [(3, 2), (8, 4)])
def test_only_the_depths_that_a_tree_can_reach_are_scored(load, rows, depths):
    engine, _ = load("dflash", rows=rows)
    drafter, shapes = engine.model.drafters[-1], []
    drafter._head = lambda x, seqs, head=drafter._head: shapes.append(x.shape[1]) or head(x, seqs)
    start(engine, PROMPT)
    engine.step()
    assert shapes == [depths]


def test_under_the_budget_deep_slots_are_scored_only_after_long_paths(load):
    engine, _ = load("dflash", rows=None)
    seq, planner = start(engine, PROMPT), engine.planner
    seq.commit()
    reaches = []
    for emitted in 1, 8, 15, 1, 1, 1, 1, 1:
        plan = planner.propose([seq])
        reaches.append(plan.drafts[0].root.reach)
        planner.learn(plan, [[0] * emitted], 1.0)
    assert reaches == [7, 7, 14, 28, 28, 28, 28, 7]


@pytest.mark.parametrize(("name", "warnings"), [("dflash", 0), ("lilicorr-nvfp4", 1)])
def test_a_drafter_that_is_never_right_is_reported_once(load, caplog, name, warnings):
    engine, _ = load(name)
    with caplog.at_level(logging.WARNING):
        run(engine, PROMPT, max_tokens=48, ignore_eos=True)
    assert caplog.text.count("was it trained for this model?") == warnings
