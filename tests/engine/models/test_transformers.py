"""Replies and logprobs against those that transformers gave. tests/sweep/ recorded them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tiny
from helpers import run
from quickset_engine import Engine, Options, Request
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.models.build import lazy_module
from sweep.compare import TOLERANCE, judge
from sweep.recording import FIXTURE, PROMPT, read

RECORDINGS = {recording.name: recording for recording in read(FIXTURE)}
WITHOUT_TREES = "deepseek_v32", "glm_moe_dsa", "jamba"


@pytest.mark.parametrize("name", RECORDINGS)
def test_the_answer_is_that_of_transformers(tmp_path, best_backend, home, name):
    verdict = judge(RECORDINGS[name], tmp_path, best_backend, home)
    assert not verdict.refusal
    assert verdict.error < TOLERANCE
    assert verdict.trees != (RECORDINGS[name].family in WITHOUT_TREES)


def test_a_stored_head_is_used_when_the_config_is_silent(tmp_path, best_backend, home):
    recording = RECORDINGS["qwen3: stored head"]
    config = {k: v for k, v in recording.config.items() if k != "tie_word_embeddings"}
    verdict = judge(replace(recording, config=config), tmp_path, best_backend, home)
    assert not verdict.refusal and verdict.error < TOLERANCE


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_head_that_copies_the_embedding_is_not_loaded(tmp_path, is_copy):
    RECORDINGS["qwen3: stored head"].write_checkpoint(tmp_path)
    tiny.write_tokenizer(tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["lm_head.weight"][-1, -1] += 0 if is_copy else 1
    save_file(weights, file)
    assert ("lm_head" in lazy_module(open_checkpoint(str(tmp_path)))) != is_copy


def test_a_model_with_long_rope_drafts_across_the_switch(tmp_path, best_backend, home):
    recording = RECORDINGS["phi3: LongRoPE across its original length"]
    recording.write_checkpoint(tmp_path)
    tiny.write_tokenizer(tmp_path)
    options = Options(drafter=str(tmp_path), rows=6, home=home)
    engine = Engine(LoadedModel.load(str(tmp_path), options, best_backend))
    tokens, _, last = run(engine, PROMPT, max_tokens=len(recording.reply), ignore_eos=True)
    assert tokens == recording.reply
    assert last.timings.tokens_per_round > 1


def test_a_context_that_the_config_leaves_out_is_that_of_transformers(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert open_checkpoint(str(tmp_path), config_only=True).context == 131072


@pytest.mark.parametrize(("window", "kv_bits"), [(None, None), (9, None), (None, 8)])
def test_long_rope_is_the_same_from_any_prefix_and_in_any_batch(
    tmp_path, best_backend, home, window, kv_bits
):
    """Texts on both sides of the switch, at 22 tokens, resume from each other's slots."""
    recording = RECORDINGS["phi3: LongRoPE across its original length"]
    config = recording.config | {"sliding_window": window}
    replace(recording, config=config).write_checkpoint(tmp_path)
    tiny.write_tokenizer(tmp_path)
    options = Options(drafter="lookup", rows=6, home=home, kv_bits=kv_bits)
    model = LoadedModel.load(str(tmp_path), options, best_backend)

    def replies(engine, prompts):
        requests = (Request(p, max_tokens=5, ignore_eos=True, logprobs=0) for p in prompts)
        logprobs = {engine.submit(request): [] for request in requests}
        while engine.num_running or engine.num_waiting:
            for seq, update in engine.step():
                assert not update.error
                logprobs[seq] += [entry.logprob for entry in update.logprobs]
        return list(logprobs.values()), [seq.cached_tokens for seq in logprobs]

    prompts = PROMPT[:8], PROMPT + PROMPT, PROMPT[:15], PROMPT, PROMPT + PROMPT + [5]
    alone = [replies(Engine(model), [prompt])[0][0] for prompt in prompts]
    shared = Engine(model)
    in_turn = [replies(shared, [prompt]) for prompt in prompts]
    np.testing.assert_allclose([logprobs[0] for logprobs, _ in in_turn], alone, atol=1e-4)
    np.testing.assert_allclose(replies(Engine(model), prompts)[0], alone, atol=1e-4)
    assert window or all(cached >= 8 for _, (cached,) in in_turn[1:])
