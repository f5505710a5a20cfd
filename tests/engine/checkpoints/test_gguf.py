"""GGUF files: their answers against transformers', their blocks, their names and their faults."""

import json
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
import pytest

from ggufs import CONVERTED, add_to_store, write_gguf
from helpers import run
from quickset_engine import Engine, LoadError, Options
from quickset_engine.backends import checks
from quickset_engine.backends.ops import blocks
from quickset_engine.checkpoints import library, open_checkpoint
from quickset_engine.checkpoints.gguf import names
from quickset_engine.checkpoints.gguf.tokenizer import load_tokenizer
from quickset_engine.loading.loaded import LoadedModel
from sweep.compare import TOLERANCE, judge_written
from sweep.recording import PROMPT, Recording

LIBRARY = "registry.ollama.ai/library"


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_model_answers_as_transformers_does(tmp_path, best_backend, home, name):
    recording, path = Recording(**CONVERTED[name]["recording"]), tmp_path / "model.gguf"
    verdict = judge_written(recording, write_gguf(path, name), best_backend, home)
    assert not verdict.refusal
    assert verdict.error < TOLERANCE and verdict.trees


@pytest.mark.parametrize("kind", blocks.BLOCKS)
def test_blocks_keep_their_values_on_the_kernels(best_backend, kind):
    for case in checks.block_cases(blocks.number_of(kind), mx.float32):
        checks.compare(case(best_backend.block_matrix), case(blocks.block_matrix), 1e-4)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama: Llama 3", "Q8_0"),
        ("llama: tied", "F16"),
        ("qwen3_5_moe_text: as saved", "Q5_1"),
        ("gemma3_text: as published", "BF16"),
        ("gpt_oss: as saved", "MXFP4"),
        ("granitemoe: as saved", "Q4_0"),
    ],
)
def test_a_quantised_file_takes_trees_and_what_its_plan_says(tmp_path, home, name, kind):
    path = write_gguf(tmp_path / "model.gguf", name, kind)
    model = LoadedModel.load(path, Options(drafter="lookup", rows=5, home=home))
    plain = Engine(path, Options(drafter="none", home=home))
    reply, *_ = run(plain, PROMPT, max_tokens=12, ignore_eos=True)
    drafted, *_ = run(Engine(model), PROMPT, max_tokens=12, ignore_eos=True, prediction=reply)
    assert drafted == reply and not (model.target.no_trees or model.info.slow_layers)
    assert model.memory.weights < 1.2 * Path(path).stat().st_size


def test_quantize_takes_a_file_of_floats_and_no_other(tmp_path, home):
    options = Options(drafter="none", quantize=8, home=home)
    path = write_gguf(tmp_path / "a.gguf", "qwen3: wide heads", "F16")
    assert LoadedModel.load(path, options).memory.weights < 0.8 * Path(path).stat().st_size
    with pytest.raises(LoadError, match="quantised to 4 bits already"):
        LoadedModel.load(write_gguf(tmp_path / "b.gguf", kind="Q4_0"), options)


def test_any_part_of_a_split_model_names_all(tmp_path):
    write_gguf(tmp_path / "split/model.gguf", split_max_tensors=12)
    first, *_, last = sorted((tmp_path / "split").iterdir())
    whole = open_checkpoint(write_gguf(tmp_path / "whole.gguf"))
    for name in first, last, first.parent:
        assert open_checkpoint(str(name)).tensors.keys() == whole.tensors.keys()
    last.unlink()
    with pytest.raises(LoadError, match=f"{last.name}.* is missing"):
        open_checkpoint(str(first))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"changes": {"architecture": "rwkv7"}}, "architecture rwkv7"),
        ({"changes": {"tokenizer.ggml.pre": "falcon"}}, r"gpt2 \(falcon\)"),
        ({"changes": {"llama.pooling_type": 1}}, "embedder"),
        ({"changes": {"llama.feed_forward_length": 64}}, r"ffn_gate.weight as \(96, 64\)"),
        ({"changes": {"llama.block_count": 3}}, "lacks the tensor blk.2"),
        ({"extra": {"odd.weight": (np.zeros((1, 66), np.uint8), "IQ2_XXS")}}, "type IQ2_XXS"),
        ({"extra": {"blk.0.odd.weight": (np.zeros(4, np.float32), "F32")}}, "blk.0.odd"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, home, fields, cause):
    with pytest.raises(LoadError, match=cause):
        LoadedModel.load(write_gguf(tmp_path / "model.gguf", **fields), Options(home=home))


@pytest.mark.parametrize("length", [0, 6, 30, 900, 5000, -40])
def test_a_cut_file_is_refused(tmp_path, length):
    path = Path(write_gguf(tmp_path / "model.gguf"))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(LoadError, match="cut short" if abs(length) > 8 else "no GGUF file"):
        open_checkpoint(str(path))


def test_a_tag_means_one_model_of_a_repository():
    files = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf"]
    files += ["m-UD-Q2_K_XL.gguf", *names.parts("Q8_0/m-Q8_0-00002-of-00002.gguf")]
    for tag, meant in [("", 0), ("q4_k_s", 1), ("F16", 2), ("Q2_K_XL", 5), ("Q8_0", 6)]:
        assert names.choices(tag, files) == [files[meant]]
    assert not names.choices("Q4_K", files)
    assert names.tag(files[0], files) == "Q4_K_M"
    assert names.tag(files[0], ["other-Q4_K_M.gguf"]) == files[0]


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256))]
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    own = {"model": "llama", "tokens": [*tokens, *pieces], "bos_token_id": 1, "eos_token_id": 2}
    own["scores"] = np.array([0] * len(tokens) + [*pieces.values()], np.float32)
    own["token_type"] = [2, 3, 3] + [gguf.TokenType.BYTE] * 256 + [1] * len(pieces)
    tokenizer = load_tokenizer({f"tokenizer.ggml.{key}": value for key, value in own.items()})
    ids = tokenizer.encode("abcé</s>ab")
    spelled = ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>", "</s>", "▁", "ab"]
    assert tokenizer.convert_ids_to_tokens(ids) == spelled
    assert tokenizer.decode(ids[1:5]) == "abcé"


def test_a_model_of_ollamas_keeps_its_name_system_text_and_sampling(tmp_path, monkeypatch):
    weights, store = write_gguf(tmp_path / "model.gguf"), tmp_path / "store"
    system, stated = 'You are "Mario" {{ 6 * 7 }} \\n 🍄\n', {"temperature": 0.3, "stop": ["Q:"]}
    add_to_store(
        store, f"{LIBRARY}/mario/latest", weights, system=system, params=json.dumps(stated)
    )
    add_to_store(store, "hf.co/maker/model/Q4_0", weights)
    add_to_store(store, f"{LIBRARY}/tuned/1b", weights, adapter="")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    assert [*library.models_under(store)] == ["hf.co/maker/model:Q4_0", "mario:latest", "tuned:1b"]
    mario = open_checkpoint("mario")
    assert (mario.name, mario.stops) == ("mario:latest", ("Q:",))
    assert mario.generation_config["temperature"] == 0.3
    for role, count in ("user", 1), ("system", 0):
        chat = [{"role": role, "content": "Hi"}]
        assert mario.tokenizer.apply_chat_template(chat, tokenize=False).count(system) == count
    with pytest.raises(LoadError, match="Modelfile's adapter"):
        open_checkpoint("tuned:1b")
