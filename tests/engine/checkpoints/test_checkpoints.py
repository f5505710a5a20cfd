"""Checkpoints as people have them: in caches, edited by hand, half downloaded, or no model."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

import tiny
from quickset_engine import LoadError
from quickset_engine.checkpoints import locating, open_checkpoint
from quickset_engine.loading import catalog
from quickset_engine.models import load_model
from quickset_engine.models.build import lazy_module
from quickset_engine.models.tree_model import TreeModel

COMMIT = "a" * 40
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def copy(checkpoint, tmp_path):
    def make(name="model", **changes):
        folder = Path(shutil.copytree(checkpoint("qwen2"), tmp_path / name))
        config = json.loads((folder / "config.json").read_text()) | changes
        config = {key: value for key, value in config.items() if value is not None}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


def cached(copy, *unfetched):
    """The repository `org/name` in the cache, which knows of more files than it has."""
    folder = copy(f"hub/models--org--name/snapshots/{COMMIT}")
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs/main").write_text(COMMIT)
    tree = dict.fromkeys(unfetched, TreeCacheEntry(size=1, blob_id=COMMIT))
    write_tree_cache(str(folder.parents[1]), COMMIT, tree)
    return folder


def test_every_end_of_sequence_counts(copy):
    folder = copy(eos_token_id=0, text_config={"eos_token_id": [5, 6]})
    (folder / "generation_config.json").write_text('{"eos_token_id": [7]}', encoding="utf-8-sig")
    tokenizer = open_checkpoint(str(folder)).tokenizer
    assert tokenizer.eos_token_ids == {0, 5, 6, 7, tokenizer.eos_token_id}


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"rope_scaling": YARN}, 4096),
        ({"rope_scaling": {"type": "yarn", "factor": 1.5}}, 3072),
        ({"rope_scaling": YARN | {"factor": 1.5}}, 2048),
        ({"text_config": {"rope_parameters": YARN}}, 4096),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8}}, 2048),
    ],
)
def test_yarn_lengthens_the_context(copy, changes, context):
    assert open_checkpoint(str(copy(**changes))).context == context


def test_both_spellings_of_rope_give_one_model(copy):
    old = copy("old", rope_scaling=YARN)
    new = copy("new", rope_theta=None, rope_parameters=YARN | {"rope_theta": 1000.0})
    assert mx.array_equal(logits(old), logits(new))


@pytest.mark.parametrize("name", ["model [8 bit]", "modèle *?"])
def test_a_path_may_hold_any_character(copy, best_backend, name):
    checkpoint = open_checkpoint(str(copy(name)))
    assert not load_model(checkpoint, best_backend).no_trees
    assert checkpoint.tokenizer.encode("a")


@pytest.mark.parametrize("unfetched", ["original/tokenizer.model", "eval_results.json"])
def test_a_cache_that_another_tool_filled_is_served_offline(copy, unfetched):
    folder = cached(copy, unfetched)
    entry = folder.parents[1]
    for name in "org/name", entry.name, str(entry), "https://huggingface.co/org/name/tree/main":
        assert locating.locate(name) == ("org/name", folder)


@pytest.mark.parametrize("listed", [[], ["model-00002-of-00002.safetensors"]])
def test_a_missing_shard_is_named(copy, listed):
    folder = cached(copy, *listed)
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    for name in "org/name", str(folder):
        with pytest.raises(LoadError, match="lacks model-00002-of-00002"):
            open_checkpoint(name)


def shard(source, folder, count, index=True, pattern="model-{:05d}-of-{:05d}.safetensors"):
    """Save the weights of `source` in shards, as a later save into `folder` does."""
    tensors, places = mx.load(f"{source}/model.safetensors"), {}
    for number in range(count):
        names, file = sorted(tensors)[number::count], pattern.format(number + 1, count)
        mx.save_safetensors(str(folder / file), {name: tensors[name] for name in names})
        places |= dict.fromkeys(names, file)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def logits(folder):
    return lazy_module(open_checkpoint(str(folder)))(mx.arange(9)[None])


@pytest.mark.parametrize(("earlier", "later"), [(2, 3), (3, 2)])
def test_the_index_decides_among_shards(copy, checkpoint, earlier, later):
    folder, new = copy(), checkpoint("qwen2", noise=0.1)
    size = open_checkpoint(new).weight_bytes
    shard(folder, folder, earlier)
    (folder / "model.safetensors").rename(folder / "model copy.safetensors")
    shard(new, folder, later)
    next(folder.glob(f"*-of-0000{earlier}.*")).unlink()
    assert mx.array_equal(logits(folder), logits(new))
    assert open_checkpoint(str(folder)).weight_bytes == pytest.approx(size, rel=0.01)


def test_an_earlier_save_never_stands_in(copy, checkpoint):
    folder = copy()
    shard(folder, folder, 2)
    (folder / "model.safetensors").unlink()
    shard(checkpoint("qwen2", noise=0.1), folder, 3)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(LoadError, match="lacks model-00002-of-00003"):
        open_checkpoint(str(folder))
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(LoadError, match="several saves"):
        open_checkpoint(str(folder))


@pytest.mark.parametrize("layout", ["stale index", "own names", "single", "extra"])
def test_other_layouts_of_weights(copy, checkpoint, layout):
    folder, source = copy(), checkpoint("qwen2")
    if layout == "single":  # it outranks an index, as in transformers
        shard(checkpoint("qwen2", noise=0.1), folder, 2)
    elif layout == "extra":
        tensors = mx.load(f"{source}/model.safetensors")
        mx.save_safetensors(str(folder / "model-tower.safetensors"), dict([tensors.popitem()]))
        mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    else:
        (folder / "model.safetensors").unlink()
        shard(source, folder, 3, pattern="layers-{}.safetensors")
    if layout == "stale index":
        for path in folder.glob("layers-*"):
            path.unlink()
        shard(source, folder, 2, index=False)
    assert mx.array_equal(logits(folder), logits(source))


def test_a_clone_without_git_lfs_is_told_the_cure(copy):
    (weights := copy() / "model.safetensors").write_text("version https://git-lfs.github.com/spec")
    with pytest.raises(LoadError, match="git lfs pull"):
        open_checkpoint(str(weights.parent))


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_serves_where_the_tokenizer_has_none(copy, file):
    folder, chat = copy(), [{"role": "user", "content": "a"}]

    def rendered():
        return open_checkpoint(str(folder)).tokenizer.apply_chat_template(chat, tokenize=False)

    own = rendered()
    (folder / file).write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    assert rendered() == own
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": None}))
    assert rendered() == "Q: a"
    assert open_checkpoint(str(folder)).tokenizer.has_chat_template


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved_read_the_same(copy, checkpoint, encoding):
    folder, chat = copy(), [{"role": "user", "content": "a"}]
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    for path in *folder.glob("*.json"), *folder.glob("*.jinja"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    saved, clean = open_checkpoint(str(folder)), open_checkpoint(checkpoint("qwen2"))
    assert saved.tokenizer.apply_chat_template(chat) == clean.tokenizer.apply_chat_template(chat)
    assert mx.array_equal(logits(folder), logits(clean.path))


@pytest.mark.parametrize(
    ("file", "name", "advice"),
    [
        ("a/m.gguf", "a/m.gguf", "is no GGUF file"),
        ("a/m.gguf", "a", "is no GGUF file"),
        ("a/adapter_config.json", "a", "LoRA.*--adapter"),
        ("a/config.json", "a", "No safetensors"),
        ("a/config.json", "a/config.json", "Give the folder"),
        ("a/b/config.json", "a", "Did you mean a/b"),
        ("a/b", "smollm2-360", "Did you mean smollm2-360m"),
        ("a/b", "qwen3:8b", "Did you mean qwen3-8b"),
        ("a/b", "HuggingFaceTB/SmolLM3-3", "Did you mean HuggingFaceTB/SmolLM3-3B"),
    ],
)
def test_a_refusal_says_what_to_do(tmp_path, monkeypatch, file, name, advice):
    monkeypatch.chdir(tmp_path)
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("{}")
    with pytest.raises(LoadError, match=advice):
        catalog.find(name)


@pytest.mark.parametrize(
    "name", ["smollm3-3b", "HuggingFaceTB/SmolLM3-3B", "huggingfacetb/smollm3-3b"]
)
def test_a_failed_download_does_not_suggest_the_name_that_was_given(name):
    with pytest.raises(LoadError, match="cannot be downloaded") as caught:
        catalog.find(name)
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    "fault", [RuntimeError("[metal::malloc] Unable to allocate 9 bytes"), MemoryError("bad_alloc")]
)
def test_a_fault_is_not_taken_for_a_limit(checkpoint, best_backend, monkeypatch, fault):
    def fail(*_):
        raise fault

    monkeypatch.setattr(TreeModel, "forward", fail)
    with pytest.raises(LoadError, match="alloc") as caught:
        load_model(open_checkpoint(checkpoint()), best_backend)
    assert "positions" not in str(caught.value)
