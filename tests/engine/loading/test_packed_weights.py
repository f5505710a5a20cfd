"""A second start reads packed weights from the disk cache, and trusts no damaged file."""

import shutil
from dataclasses import replace

import mlx.core as mx
import pytest

from quickset_engine import Options
from quickset_engine.cache import usage
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.loading import packed_weights
from quickset_engine.models import Segment, audit
from quickset_engine.tree import Tree

pytestmark = pytest.mark.cpu_kernels


@pytest.fixture
def start(checkpoint, best_backend, tmp_path, monkeypatch):
    """Load a model, and return its logits and how many matrices were packed for it."""
    monkeypatch.setattr(packed_weights, "LEAST_BYTES", 0)
    shutil.copytree(checkpoint("qwen3_moe", dtype="bfloat16"), tmp_path / "model")

    def load(bits=4, size=10**9):
        packed, stored = [], open_checkpoint(str(tmp_path / "model"))
        if bits:
            stored.quantize(bits)
        backend = replace(
            best_backend, matrix=lambda *a: packed.append(a) or best_backend.matrix(*a)
        )
        model = packed_weights.load_packed(stored, backend, Options(home=tmp_path, disk_cache=size))
        (logits,) = model.forward([Segment(model.new_cache(), Tree.branching(5), 5)])
        return logits.astype(mx.float32).tolist(), len(packed)

    return load


@pytest.mark.parametrize("bits", [None, 4])
def test_a_second_start_packs_nothing_and_has_the_same_bits(start, bits):
    logits, packed = start(bits)
    assert packed
    assert start(bits) == (logits, 0)
    assert start(8)[1] == packed


def test_only_a_model_that_passed_its_audit_is_spared_the_next(start, monkeypatch):
    errors = []
    monkeypatch.setattr(audit, "tree_error", lambda *_: errors.pop())
    errors += [0.0, 1.0]  # it passes only without its recordings
    start()
    errors += [0.0]
    assert start()[1]
    assert not errors
    assert start()[1] == 0


@pytest.mark.parametrize("damage", ["size", "header", "weight", "cut", "empty"])
def test_a_damaged_file_is_made_again(start, tmp_path, damage, caplog):
    first = start()
    (path,) = tmp_path.rglob("weights")
    content = bytearray(path.read_bytes())
    if damage in ("cut", "empty"):
        del content[-1 if damage == "cut" else 0 :]
    else:
        content[{"size": 0, "header": 50, "weight": len(content) // 2}[damage]] ^= 1
    path.write_bytes(content)
    assert start() == first
    assert "Packing the weights again" in caplog.text
    assert start() == (first[0], 0)


def test_other_weights_under_the_same_name_are_packed_anew(start, tmp_path):
    logits, packed = start()
    path = tmp_path / "model/model.safetensors"
    doubled = {name: 2 * tensor for name, tensor in mx.load(str(path)).items()}
    mx.eval(doubled)
    mx.save_safetensors(str(path), doubled)
    again = start()
    assert again[0] != logits
    assert again[1] == packed


def test_they_count_in_the_disk_cache(start, tmp_path):
    start(size=1000)
    assert not usage.usage(tmp_path)
    start()
    (model,) = usage.usage(tmp_path)
    assert model.weights == model.nbytes > 1000
    usage.clear(tmp_path)
    assert start()[1]
