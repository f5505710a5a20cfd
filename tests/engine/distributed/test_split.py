"""Who takes which layers, and what is refused."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest
from typer.testing import CliRunner

from quickset_engine import LoadError, Options
from quickset_engine.backends import planned_traits
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.distributed import is_launched
from quickset_engine.distributed.agreement import facts_of, require_agreement
from quickset_engine.distributed.plan import PipelinePlan
from quickset_engine.loading.plan import LoadPlan
from quickset_server.cli import app

MB = 1 << 20
TRAITS = planned_traits("cpu")


def plan(model, *limits):
    return PipelinePlan.of(LoadPlan.alone(open_checkpoint(model), Options(), TRAITS), limits).memory


def test_fit_gives_more_layers_to_more_memory(checkpoint):
    model = checkpoint(num_hidden_layers=12)

    def fit(*flags):
        arguments = ["fit", model, "--backend", "cpu", "--json", *flags]
        return json.loads(CliRunner().invoke(app, arguments).stdout)

    whole, split = fit("--memory", "8MB"), fit("--ranks", "8MB,14MB")
    first, second = (rank["layers"] for rank in split["ranks"])
    assert first + second == list(range(12))
    assert len(first) < len(second)
    assert split["weights"] == whole["weights"]
    assert split["context"] > whole["context"]
    first, second = (rank["layers"] for rank in fit("--ranks", "14MB,8MB")["ranks"])
    assert len(first) > len(second)


def test_what_fits_into_rank_0_fits_into_all(checkpoint):
    """Rank 0 has only a recurrent layer, whose state does not grow."""
    memory = plan(checkpoint("qwen3_5", num_hidden_layers=2), 900 * MB, 5 * MB)
    first, second = memory.ranks
    assert memory.capacity == second.capacity
    assert memory.needed(900) / first.for_caches == pytest.approx(
        second.needed(900) / second.for_caches
    )
    slots = 256 * 2 * 2 * 16 * 4
    assert memory.block_cost(256) / first.for_caches == pytest.approx(slots / second.for_caches)


@pytest.mark.parametrize(
    ("family", "ranks", "cause"),
    [
        ("gemma4_text", 2, "layer 0 reads embeddings, or keys and values, from outside itself"),
        ("llama", 3, "has 2 layers, too few for 3 ranks"),
    ],
)
def test_a_model_that_cannot_be_parted_is_refused(checkpoint, family, ranks, cause):
    with pytest.raises(LoadError, match=cause):
        plan(checkpoint(family), *[900 * MB] * ranks)


def test_a_rank_without_room_is_named(checkpoint):
    with pytest.raises(LoadError, match=r"on rank 1, 1\.0 MB of memory is too little"):
        plan(checkpoint(), 900 * MB, MB).require_room()


def test_ranks_must_agree(checkpoint, tmp_path):
    original, options = Path(checkpoint()), Options()
    copy = shutil.copytree(original, tmp_path / "copy")
    first = facts_of(original, options, TRAITS)
    own = replace(options, memory=MB, home=tmp_path, disk_cache=MB)
    require_agreement([first, facts_of(copy, own, TRAITS)])

    tensors = mx.load(str(original / "model.safetensors"))
    tensors["model.layers.1.mlp.up_proj.weight"] *= 1.001
    mx.save_safetensors(str(copy / "model.safetensors"), tensors)
    for other, named in (
        (facts_of(copy, options, TRAITS), "weights"),
        (facts_of(original, replace(options, kv_bits=8), TRAITS), r"--kv-bits \(8, not unset\)"),
        (first | {"mlx version": "0.1"}, r"mlx version \(0.1, not"),
    ):
        with pytest.raises(LoadError, match=f"^rank 2 differs from rank 0 in its {named}"):
            require_agreement([first, first, other])


def test_one_host_is_no_ring(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_HOSTFILE", str(hostfile := tmp_path / "hosts"))
    with pytest.raises(LoadError, match="cannot read MLX_HOSTFILE"):
        is_launched()
    hostfile.write_text("\n")
    assert not is_launched()
