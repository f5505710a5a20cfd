"""LoRA adapters: against PEFT and mlx-lm, in one batch, and in memory."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from adapted import ADAPTED, together, write_base, write_peft
from ggufs import write_gguf
from helpers import run
from quickset_engine import Engine, LoadError, Options, Request, RequestError
from quickset_engine.loading.loaded import LoadedModel
from sweep.compare import TOLERANCE, judge_written
from sweep.recording import PROMPT, Recording

ASKED = Request(PROMPT, max_tokens=8, ignore_eos=True, logprobs=0)
CHOICES = [{}, {"a": 1}, {"b": 1}, {"c": 1}, {"a": 0.5, "b": -1, "c": 1}]
LAYER = "base_model.model.model.layers.0"


@pytest.fixture
def adapters(tmp_path):
    """Two of one form, and one of another."""
    found = {name: write_peft(tmp_path / name) for name in "ab"}
    return found | {"c": write_peft(tmp_path / "c", keep="v_proj")}


@pytest.mark.parametrize("case", ADAPTED)
def test_the_answer_is_that_of_peft(tmp_path, backend, home, case):
    base, adapter = write_base(tmp_path / "base", case), write_peft(tmp_path / "adapter", case)
    verdict = judge_written(Recording(**ADAPTED[case]["recording"]), base, backend, home, a=adapter)
    assert not verdict.refusal
    assert verdict.error < TOLERANCE and verdict.trees


def test_the_answer_is_that_of_mlx_lm(tmp_path, checkpoint, home):
    settings = {"rank": 4, "scale": 3.0, "dropout": 0.0}
    model, _ = mlx_lm.load(checkpoint("qwen3"))
    model.freeze()
    linear_to_lora_layers(model, 1, settings)
    trained = dict(tree_flatten(model.trainable_parameters()))
    trained = {
        k: 0.1 * mx.random.normal(v.shape, key=mx.random.key(len(k))) for k, v in trained.items()
    }
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), trained)
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": settings}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    engine = Engine(checkpoint("qwen3"), Options(home=home, adapters={"a": str(tmp_path)}))
    plain, reply = together(engine, [ASKED, replace(ASKED, adapters={"a": 1})])
    tokens, logprobs = zip(*reply, strict=True)
    model, _ = mlx_lm.load(checkpoint("qwen3"), adapter_path=str(tmp_path))
    logits = model(mx.array([[*PROMPT, *tokens[:-1]]]))[0, -len(tokens) :]
    expected = (logits - logits.logsumexp(-1, keepdims=True)).max(-1)
    assert np.allclose(logprobs, expected, atol=TOLERANCE) and reply != plain


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("weights", ["16 bits", "4 bits", "GGUF"])
def test_a_reply_has_the_same_bits_beside_other_adapters(
    tmp_path, checkpoint, home, adapters, weights
):
    base = checkpoint(dtype="bfloat16", bits=4 if weights == "4 bits" else None)
    base = write_gguf(tmp_path / "base.gguf", kind="Q8_0") if weights == "GGUF" else base
    options, requests = (
        Options(home=home, max_batch=8),
        [replace(ASKED, adapters=c) for c in CHOICES],
    )

    def alone(request):
        own = {name: adapters[name] for name in request.adapters}
        return together(Engine(base, replace(options, drafter="none", adapters=own)), [request])[0]

    expected = [*map(alone, requests)]
    assert len({str(reply) for reply in expected}) == len(CHOICES)
    engine = Engine(base, replace(options, drafter="lookup", rows=5, adapters=adapters))
    hinted = [
        replace(r, prediction=[t for t, _ in e]) for r, e in zip(requests, expected, strict=True)
    ]
    assert together(engine, hinted) == expected
    sites = engine.model.target.replayer.sites
    assert all(r.can_chain and not r.on_mlx for site in sites for r in site.recordings.values())


def test_prefixes_and_calibration_stay_with_their_adapter(
    tmp_path, checkpoint, best_backend, adapters
):
    base = checkpoint()
    options = Options(
        home=tmp_path / "home", disk_cache=1 << 30, drafter="lookup", adapters=adapters
    )
    prompt = list(range(40, 240)) * 3

    def cached(engine, **scales):
        return run(engine, prompt, max_tokens=2, adapters=scales, opening=100)[2].cached_tokens

    engine = Engine(LoadedModel.load(base, options, best_backend))
    assert [cached(engine, a=1), cached(engine), cached(engine, b=1), cached(engine, a=0.5)] == [
        0
    ] * 4
    assert set(engine.planner.budget.calibrations) == {"greedy", "greedy with a", "greedy with b"}
    engine.save()
    shutil.copy(Path(adapters["a"], "adapter_model.safetensors"), adapters["b"])  # trained again
    engine = Engine(LoadedModel.load(base, options, best_backend))
    assert cached(engine, a=1) > 500 and cached(engine, b=1) == cached(engine, c=1) == 0


def test_adapters_take_their_room_from_the_caches_and_give_it_back(tmp_path, home, adapters):
    engine = Engine(write_base(tmp_path / "base"), Options(home=home, adapters=adapters))
    held, scheduler = engine.model.adapters, engine.scheduler
    requests = [replace(ASKED, adapters={name: 1}) for name in "ab"]
    expected = together(engine, requests)
    assert scheduler.kept >= held.bytes_of("ab") > 0
    scheduler.limit = engine.model.memory.needed(len(PROMPT) + 8) + held.bytes_of("a")
    scheduler.shrink()
    assert together(engine, requests) == expected and list(held.used_at) == ["b"]
    with pytest.raises(RequestError, match="no adapter 'd'"):
        engine.submit(replace(ASKED, adapters={"d": 1}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora = true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"base_model_name_or_path": "maker/Tiny-2B"}, "made for maker/Tiny-2B"),
        ({"shapes": {f"{LAYER}.mlp.up_proj.lora_B.weight": [128, 8]}}, "for another model"),
        ({"shapes": {f"{LAYER}.mlp.up_proj.lora_B.weight": [96, 4]}}, "no matching pair"),
        ({"shapes": {f"lm_head.lora_{half}.weight": [8, 8] for half in "AB"}}, "changes lm_head"),
        ({"shapes": {"model.embed_tokens.lora_embedding_A": [8, 288]}}, "lora_embedding_A"),
    ],
)
def test_what_cannot_be_applied_whole_is_refused_at_load(tmp_path, home, changes, cause):
    options = Options(home=home, adapters={"a": write_peft(tmp_path / "a", **changes)})
    with pytest.raises(LoadError, match=cause):
        Engine(write_base(tmp_path / "Tiny-1B"), options)
