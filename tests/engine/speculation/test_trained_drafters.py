"""A wrong drafter only makes a reply slow. So these look at its guesses, not at the text."""

import functools
import io
import logging
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import tiny
from drafting import BLOCKS, DRAFTERS, FIXTURES, expected, guesses, stored, write, write_target
from helpers import cache_bytes, floats, run
from quickset_engine import LoadError, Request, Sampling
from quickset_engine.models import Checkpoint, Segment, catalog, load_model
from quickset_engine.speculation.builder import Node
from quickset_engine.speculation.drafters import MAX_QUEUED, Ask
from quickset_engine.speculation.drafters.trained import load_trained
from quickset_engine.speculation.drafters.trained.config import BlockConfig, Reach
from quickset_engine.speculation.drafters.trained.eagle import EagleConfig
from quickset_engine.speculation.drafters.trained.lattice import LEAST
from quickset_engine.tree import MAX_ROWS, Tree

TEXT, PROMPT = expected("dflash")["text"], expected("dflash")["prompt"]
STATES = ["dflash", "dflash2", "dspark-deepspec", "lilicorr-nvfp4", "mtp", "eagle3"]  # of each kind


@pytest.fixture(scope="module")
def target_of(tmp_path_factory):
    @functools.cache
    def make(family, dtype):
        return write_target(tmp_path_factory.mktemp(family), family, dtype)

    return lambda name, dtype=mx.float32: make("qwen3_5" if "mtp" in name else "qwen3", dtype)


@pytest.fixture
def load(make_engine, target_of):
    """An engine whose only drafter is the named one, or one in `folder` for the same target."""

    def make(name, folder=None, dtype=mx.float32, **options):
        options = {"drafter": folder or str(FIXTURES / name), "rows": 8} | options
        engine = make_engine(target_of(name, dtype), **options)
        del engine.planner.drafters[0]  # lookup
        return engine, engine.planner.drafters[0]

    return make


def start(engine, prompt, **fields):
    """A sequence that has read its prompt and nothing else."""
    seq = engine.submit(Request(list(prompt), max_tokens=400, ignore_eos=True, **fields))
    while not seq.reply:
        engine.step()
    return seq


def accept(engine, seq, tokens):
    """Have the target verify the anchor and `tokens`, each behind a wrong sibling."""
    rows, parents = [seq.tokens[-1]], [-1]
    for token in tokens[:-1]:
        parents += [len(rows) - 1] * 2
        rows += [token ^ 1, token]
    seq.commit()
    engine.model.target.forward([Segment(seq.cache, Tree(tuple(rows), tuple(parents)), 1)])
    seq.pend_path = list(range(0, len(rows), 2))
    seq.tokens += tokens


def assert_as_reference(engine, drafter, name, tolerance=2e-4):
    first, *_ = rounds = expected(name)["rounds"]
    seq = start(engine, TEXT[: first["anchor"]])
    seq.tokens[-1] = TEXT[first["anchor"]]
    for facts in rounds:
        if news := TEXT[len(seq.tokens) : facts["anchor"] + 1]:
            accept(engine, seq, news)
        ours = guesses(drafter, seq, [path for path, _ in facts["guesses"]])
        chain = ()
        for path, best in facts["guesses"]:
            if tuple(path) == chain:
                assert chain in ours
                chain += (best[0][0],)
            if tuple(path) in ours:  # off the chain, a parent may be too improbable to follow
                theirs = dict(best[:1] + [pair for pair in best[1:] if pair[1] >= LEAST])
                found = dict(list(ours[tuple(path)].items())[:4])
                assert found == pytest.approx(theirs, abs=tolerance)
        assert len(chain) == expected(name)["depths"] < len(ours)
        assert drafter.breadth or chain not in guesses(drafter, seq, [*ours, chain])


def fresh_guesses(engine, drafter, seq):
    """What the drafter guesses for the same tokens if they are read in one go."""
    cold = engine.submit(Request(seq.tokens[:-1], sampling=seq.request.sampling))
    engine.scheduler.waiting.remove(cold)
    chain = Tree.chain(cold.tokens)
    engine.model.target.forward([Segment(cold.cache, chain, 1, is_prefill=True)])
    cold.pend_path, cold.tokens = list(range(len(chain))), list(seq.tokens)
    return guesses(drafter, cold)[()]


def assert_as_fresh(engine, drafter, seq):
    assert guesses(drafter, seq)[()] == pytest.approx(fresh_guesses(engine, drafter, seq), abs=1e-4)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", DRAFTERS)
def test_guesses_are_the_reference_implementations(load, name, kernels):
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
def test_taps_are_the_hidden_states_of_the_accepted_path(checkpoint, best_backend, family):
    model = load_model(Checkpoint(checkpoint(family)), best_backend)
    crooked, straight = model.new_cache(), model.new_cache()
    for cache in crooked, straight:
        taps = [model.num_layers, 1, -1, model.num_layers - 1]
        cache.subscribers = [SimpleNamespace(taps=taps, reads_prompt=True, queued=[])]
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


@pytest.mark.parametrize("name", STATES)
def test_the_context_survives_chunks_and_skipped_rounds(load, name):
    engine, drafter = load(name)
    engine.model.memory._chunk = 24
    seq = start(engine, TEXT * 3)
    assert_as_fresh(engine, drafter, seq)
    for rounds, drafters in (4, [drafter]), (3, []), (2, [drafter]), (MAX_ROWS + 6, []):
        engine.planner.drafters = drafters
        for _ in range(rounds):
            engine.step()
        engine.planner.drafters = [drafter]
        assert_as_fresh(engine, drafter, seq)


@pytest.mark.parametrize("name", STATES)
def test_a_resumed_sequence_guesses_as_a_cold_one(load, name):
    engine, drafter = load(name)
    assert drafter.rewinds == (name == "dspark-deepspec")
    opening = [*TEXT * 3, engine.tokenizer.eos_token_id]
    first = [*opening, *TEXT * 7]
    reply, *_ = run(engine, first, max_tokens=9, ignore_eos=True)
    for prompt, reused in (
        ([*opening, *TEXT[::-1]], len(opening)),  # it parts at a message's end
        ([*first[:-170], 1, 2], len(first) - 170 if drafter.rewinds else len(opening)),
        ([*first, *reply[:-1], reply[-1] ^ 1], len(first) + 8),  # it goes on, with another token
    ):
        seq = start(engine, prompt)
        assert seq.cached_tokens >= reused
        assert_as_fresh(engine, drafter, seq)
        engine.cancel(seq)


@pytest.mark.parametrize("name", STATES)
def test_every_branch_of_a_long_conversation_guesses_as_a_cold_one(load, name):
    """Through many snapshots, some of them close together, and windows that slide past them."""
    engine, drafter = load(name)
    rng, history, reused = np.random.default_rng(0), [], 0
    while len(history) < 500:
        history = history[: len(history) - int(rng.choice([0, 0, 2, 30]))]
        history += rng.integers(256, size=rng.choice([3, 9, 140])).tolist()
        history.append(engine.tokenizer.eos_token_id)
        seq = start(engine, [*history, 5])
        assert_as_fresh(engine, drafter, seq)
        engine.cancel(seq)
        reused += seq.cached_tokens
    assert reused > 500


@pytest.mark.parametrize("name", STATES)
def test_a_sequence_guesses_as_before_after_it_is_shared_or_preempted(load, name):
    engine, drafter = load(name)
    seq = start(engine, TEXT)
    engine.step()
    engine.planner.catch_up(seq)
    before = guesses(drafter, seq)[()]
    seq.slots(0, seq.num_computed), seq.snapshot()
    assert guesses(drafter, seq)[()] == pytest.approx(before, abs=1e-4)
    engine.scheduler.parking.park(seq, 1 << 30, 0)
    engine.scheduler.parking._latest = None  # so that it is put together from its blocks
    engine.scheduler.restart(seq)
    engine.step()
    assert seq.num_computed == len(seq.tokens) - 1
    assert guesses(drafter, seq)[()] == pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize("name", STATES)
def test_a_batch_guesses_as_its_members_do_alone(load, name):
    engine, drafter = load(name)
    warm = Sampling(temperature=0.9, seed=1)
    seqs = [start(engine, TEXT[:7]), start(engine, TEXT[9:], sampling=warm), start(engine, PROMPT)]
    for seq in seqs:
        seq.commit()
    plan = engine.planner.propose(seqs)
    for seq, tree in zip(seqs, plan.trees, strict=True):
        assert engine.planner.propose([seq]).trees == [tree]
        assert len(tree) == 8
        assert_as_fresh(engine, drafter, seq)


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


def test_memory_is_bounded_by_the_window(load):
    engine, drafter = load("dflash2", rows=1)  # so it never drafts, and taps queue up
    seq = start(engine, TEXT * 12)
    for _ in range(MAX_QUEUED + 20):
        engine.step()
        assert seq.num_queued <= MAX_QUEUED
    assert cache_bytes(seq.drafting["dflash2"].cache) < cache_bytes(seq.cache) / 4
    assert cache_bytes(seq.drafting["dflash2"].cache) <= drafter.footprint(10**6, 192)
    assert drafter.footprint(10**6, 192) == drafter.footprint(100, 192)


@pytest.mark.parametrize("name", ["dspark-deepspec", "mtp"])
def test_the_footprint_covers_the_state(load, name):
    engine, drafter = load(name)
    seq = start(engine, TEXT * 20)
    engine.step()
    held = cache_bytes(seq.drafting[drafter.name].cache)
    assert 0.4 < held / drafter.footprint(len(seq.tokens), 32) <= 1


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("name", STATES)
def test_sixteen_bit_targets(load, name, dtype):
    exact, rounded = (
        guesses(drafter, start(engine, PROMPT[:6]))[()]
        for engine, drafter in (load(name), load(name, dtype=dtype))
    )
    best = next(iter(exact))
    assert rounded[best] == pytest.approx(exact[best], abs=0.12)


def quantised(tensors, bits):
    """As MLX's converters store them, and as the floats that those stand for."""
    packed, plain = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim > 1 and tensor.shape[-1] % 32 == 0:
            parts = mx.quantize(tensor.astype(mx.float32), 32, bits)
            packed |= {
                name[:-6] + k: v for k, v in zip(("weight", "scales", "biases"), parts, strict=True)
            }
            plain[name] = mx.dequantize(*parts, 32, bits)
    return packed, plain


@pytest.mark.parametrize("name", ["dflash2", "dspark-deepspec", "mtp"])
def test_quantised_drafters_share_a_quantised_targets_tables(make_engine, tmp_path, name):
    config, tensors = stored("qwen3_5" if name == "mtp" else "qwen3")
    models = quantised({key: tensor.astype(mx.float32) for key, tensor in tensors.items()}, 8)
    configs = config | {"quantization": {"group_size": 32, "bits": 8}}, config
    found = []
    for index, drafter in enumerate(quantised(stored(name)[1], 4)):
        model = tmp_path / f"model{index}"
        write(model, configs[index], models[index])
        tiny.write_tokenizer(model)
        folder = write(tmp_path / f"drafter{index}", stored(name)[0], drafter)
        # The CPU kernels would round the activations too.
        engine = make_engine(str(model), drafter=folder, rows=8, kernels="reference")
        found.append(guesses(engine.planner.drafters[1], start(engine, PROMPT))[()])
    assert found[0] == pytest.approx(found[1], abs=1e-3)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafter_is_quantised_beside_a_quantised_target(load, target_of, name):
    """Random weights of this width lose more to rounding than trained ones do."""
    engine, exact = load(name)
    target = Checkpoint(target_of(name))
    target.quantize(4)  # in name only: the weights that are loaded stay exact
    model = engine.model
    rounded = load_trained(Checkpoint(str(FIXTURES / name)), target, model.target, model.backend, 4)
    shared = []
    for end in range(5, 64, 5):
        seq = start(engine, TEXT[:end])
        ours, theirs = (fresh_guesses(engine, drafter, seq) for drafter in (rounded, exact))
        shared.append(sum(min(q, theirs.get(t, 0)) for t, q in ours.items()) / sum(theirs.values()))
        engine.cancel(seq)
    assert 0.5 < np.mean(shared) < 0.999


@pytest.mark.parametrize(("rows", "depths"), [(3, 2), (8, 4)])
def test_only_the_depths_that_a_tree_can_reach_are_scored(load, rows, depths):
    engine, _ = load("dflash", rows=rows)
    target, shapes = engine.model.target, []
    target.head = lambda hidden, head=target.head: shapes.append(hidden.shape[1]) or head(hidden)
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


def test_a_count_of_zero_target_layers_means_unstated(load, tmp_path):
    config, tensors = stored("lilicorr-nvfp4")
    folder = write(tmp_path, config | {"num_target_layers": 0}, tensors)
    assert load("lilicorr-nvfp4", folder)[1].name == "lilicorr"


def test_mtp_in_its_other_layouts(load, tmp_path):
    """Converted: no prefix and whole gains. Or with one tensor for each expert."""
    config, raw = stored("mtp-experts")
    converted = {n[4:]: t.astype(mx.float32) + ("norm" in n) for n, t in raw.items()}
    separate, experts = dict(raw), "mtp.layers.0.mlp.experts"
    gate, up = mx.split(separate.pop(f"{experts}.gate_up_proj"), 2, axis=1)
    for part, stack in ("gate", gate), ("up", up), ("down", separate.pop(f"{experts}.down_proj")):
        separate |= {f"{experts}.{i}.{part}_proj.weight": weight for i, weight in enumerate(stack)}
    for index, tensors in enumerate([converted, separate]):
        folder = write(tmp_path / str(index), config, tensors)
        assert_as_reference(*load("mtp", folder), "mtp-experts")


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LlamaForCausalLMEagle3"]},
        {"architectures": ["LlamaForCausalLM"]},
        {"architectures": ["Eagle3LlamaForCausalLM"]},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 1, 0]}},
    ],
)
def test_eagle_in_its_other_dialects(load, tmp_path, changes):
    """A flat config, and one layer that is called the middle one."""
    config, tensors = stored("eagle3")
    config = config["transformer_layer_config"] | {"draft_vocab_size": 96} | changes
    tensors = {name.replace("layers.0.", "midlayer."): t for name, t in tensors.items()}
    assert_as_reference(*load("eagle3", write(tmp_path, config, tensors)), "eagle3")


def test_eagle_taps_an_early_a_middle_and_a_late_layer():
    """The outputs of these are the inputs of layers 2, 18 and 33."""
    assert EagleConfig.read(stored("eagle3")[0], target_layers=36).taps == (1, 17, 32)


def test_eagle_borrows_the_targets_embedding(load, tmp_path):
    config, tensors = stored("eagle3")
    del tensors["embed_tokens.weight"]
    found, table = [], stored("qwen3")[1]["model.embed_tokens.weight"]
    for index, own in enumerate([{}, {"embed_tokens.weight": table}]):
        engine, drafter = load("eagle3", write(tmp_path / str(index), config, tensors | own))
        found.append(guesses(drafter, start(engine, PROMPT))[()])
    assert found[0] == pytest.approx(found[1], abs=1e-5)


def test_auto_uses_the_targets_own_mtp_head(make_engine, target_of, tmp_path):
    config, tensors = stored("qwen3_5")
    tensors = {name: tensor.astype(mx.float32) for name, tensor in tensors.items()}
    tiny.write_tokenizer(tmp_path)
    write(tmp_path, config | {"mtp_num_hidden_layers": 1}, tensors)
    assert make_engine(str(tmp_path), rows=8).info.drafter == "lookup"
    write(tmp_path, config | {"mtp_num_hidden_layers": 1}, tensors | stored("mtp")[1])
    engine = make_engine(str(tmp_path), rows=8)
    assert_as_reference(engine, engine.planner.drafters[1], "mtp")


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
SPECULATORS = {"speculators_model_type": "dflash2", "selector_rank": 8}
PROPOSING = {"speculators_config": {"proposal_methods": [{"speculative_tokens": 5}]}}


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({}, "depths", 4),
        ({"markov_rank": 8}, "depths", 5),
        ({"architectures": ["Lfm2DSparkDraftModel"]}, "depths", 5),
        ({"markov_rank": 8, "dspark_bonus_anchor": True}, "depths", 4),
        ({"markov_rank": 8, "shift_label": True, "sample_from_anchor": False}, "depths", 4),
        (PROPOSING, "depths", 5),
        ({"dflash_config": {"block_size": 3}}, "depths", 2),
        ({"target_layer_ids": None, "eagle_aux_hidden_state_layer_ids": [0, 4]}, "taps", (-1, 3)),
        (SLIDING, "layers", (Reach(9, True), Reach(None, False))),
        (SLIDING | SPECULATORS, "layers", (Reach(9, False), Reach(None, False))),
        (SLIDING | {"dflash_query_causal": True}, "layers", (Reach(9, True), Reach(None, True))),
        (
            {"use_swa": True, "swa_window_size": 7, "sliding_window": 9},
            "layers",
            (Reach(7, True),) * 2,
        ),
    ],
)
def test_dialects(changes, field, value):
    config = {"block_size": 5, "mask_token_id": 0, "target_layer_ids": [1]} | tiny.BASE | changes
    assert getattr(BlockConfig.read(config), field) == value


def test_interleaved_rope_with_parameters_by_layer_type(load, tmp_path):
    """With each head's dimensions reordered to match, it is the same drafter."""
    config, tensors = stored("dspark-deepspec")
    order = mx.arange(16).reshape(2, 8).T.flatten()
    for name, tensor in tensors.items():
        if ".q_" in name or ".k_" in name:
            tensors[name] = tensor.reshape(len(tensor) // 16, 16, -1)[:, order].reshape(
                tensor.shape
            )
    config["rope_parameters"] = {"sliding_attention": config["rope_parameters"]}
    folder = write(tmp_path, config | {"rope_is_neox_style": False}, tensors)
    assert_as_reference(*load("dspark-deepspec", folder), "dspark-deepspec")


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "cause"),
    [
        ("dflash", {"hidden_size": 64}, {}, "its hidden_size is 64, but the model has 32"),
        ("dflash", {"vocab_size": 300}, {}, "its vocab_size is 300, but the model has 288"),
        ("dflash", {"num_target_layers": 9}, {}, "its num_target_layers is 9, but the model has 4"),
        ("dflash", {"target_layer_ids": [0, 4]}, {}, "it taps layer 4, but the model has 0 to 3"),
        ("dflash", {"target_layer_ids": [0]}, {}, r"fc.weight has the shape \(32, 64\), but"),
        ("dflash", {"projector_type": "domino"}, {}, "its projector_type is 'domino'"),
        ("dflash", {"architectures": ["Gemma4DSparkModel"]}, {}, "those of Gemma4DSparkModel"),
        ("dflash", {"mask_token_id": 288}, {}, "mask_token_id is not in its vocabulary"),
        ("dflash", {"block_size": "five"}, {}, "2 or more as block_size, not five"),
        ("dflash", {}, {"norm.weight": None}, "it lacks the tensor norm.weight"),
        ("dflash", {}, {"gru.weight": mx.ones(3)}, "does not know the tensor gru.weight"),
        ("dflash", {}, {"model.norm.weight": mx.ones(32)}, "under two names"),
        ("dflash", {}, {"fc.weight": mx.ones((32, 64), mx.uint8)}, "fc.weight has the type"),
        ("dflash2", {"draft_vocab_size": 96}, {}, "needs the whole vocabulary"),
        ("dspark-deepspec", {"markov_head_type": "rnn"}, {}, "its markov_head_type is 'rnn'"),
        ("dspark-speculators", {}, {"d2t": mx.full(96, 200)}, "leads out of the vocabulary"),
        ("lilicorr-nvfp4", {"lilicorr_logit_scale": None}, {}, "as lilicorr_logit_scale, not None"),
        ("mtp", {}, {"mtp.fc.weight": None}, "it lacks the tensor fc.weight"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(load, tmp_path, name, settings, tensors, cause):
    config, original = stored(name)
    config["dflash_config"] = config.get("dflash_config", {}) | settings
    tensors = {key: tensor for key, tensor in (original | tensors).items() if tensor is not None}
    with pytest.raises(LoadError, match=cause):
        load(name, write(tmp_path, config, tensors))


def test_auto_falls_back_to_lookup_with_a_warning(make_engine, tmp_path, monkeypatch, caplog):
    config, tensors = stored("dflash")
    del tensors["norm.weight"]
    partner = write(tmp_path / "drafter", config, tensors)
    monkeypatch.setitem(catalog.ENTRIES, "Tiny-1B", {"drafters": [partner]})
    engine = make_engine(write_target(tmp_path / "tiny-1b-4bit", "qwen3"), rows=4)
    assert engine.info.drafter == "lookup"
    assert "Not drafting with" in caplog.text and "norm.weight" in caplog.text
    assert not start(engine, PROMPT).cache.subscribers


def test_auto_does_without_a_drafter_that_memory_cannot_hold(
    make_engine, tmp_path, monkeypatch, caplog
):
    config, tensors = stored("dflash")
    partner = write(tmp_path / "drafter", config | {"intermediate_size": 1 << 24}, tensors)
    monkeypatch.setitem(catalog.ENTRIES, "Tiny-1B", {"drafters": [partner]})
    model = write_target(tmp_path / "tiny-1b", "qwen3")
    assert make_engine(model, rows=4, memory=1 << 30).info.drafter == "lookup"
    assert "it would cut the context" in caplog.text


@pytest.mark.parametrize(("name", "warnings"), [("dflash", 0), ("lilicorr-nvfp4", 1)])
def test_a_drafter_that_is_never_right_is_reported_once(load, caplog, name, warnings):
    engine, _ = load(name)
    with caplog.at_level(logging.WARNING):
        run(engine, PROMPT, max_tokens=48, ignore_eos=True)
    assert caplog.text.count("was it trained for this model?") == warnings
