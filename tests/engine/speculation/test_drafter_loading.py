"""Trained drafters as they are published: number formats, layouts, dialects and misfits."""

import mlx.core as mx
import numpy as np
import pytest

import tiny
from drafting import (
    DRAFTERS,
    FIXTURES,
    PROMPT,
    STATES,
    TEXT,
    assert_as_reference,
    fresh_guesses,
    guesses,
    start,
    stored,
    write,
    write_target,
)
from quickset_engine import LoadError
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.loading import catalog
from quickset_engine.speculation.drafters import trained
from quickset_engine.speculation.drafters.trained.config import BlockConfig, Reach
from quickset_engine.speculation.drafters.trained.eagle import EagleConfig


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
    target = open_checkpoint(target_of(name))
    target.quantize(4)  # in name only: the weights that are loaded stay exact
    model = engine.model
    draft = open_checkpoint(str(FIXTURES / name))
    rounded = trained.load(
        trained.kind_of(draft, target), draft, target, model.target, model.backend, 4
    )
    shared = []
    for end in range(5, 64, 5):
        seq = start(engine, TEXT[:end])
        ours, theirs = (fresh_guesses(engine, drafter, seq) for drafter in (rounded, exact))
        shared.append(sum(min(q, theirs.get(t, 0)) for t, q in ours.items()) / sum(theirs.values()))
        engine.cancel(seq)
    assert 0.5 < np.mean(shared) < 0.999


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


def test_eagle_reads_an_early_a_middle_and_a_late_layer():
    """The outputs of these are the inputs of layers 2, 18 and 33."""
    assert EagleConfig.read(stored("eagle3")[0], target_layers=36).aux_layers == (1, 17, 32)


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
        (
            {"target_layer_ids": None, "eagle_aux_hidden_state_layer_ids": [0, 4]},
            "aux_layers",
            (-1, 3),
        ),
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
        ("dflash", {"target_layer_ids": [0, 4]}, {}, "it reads layer 4, but the model has 0 to 3"),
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
