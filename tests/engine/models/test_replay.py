"""Every family's layers run from recordings, and a recording gives what the layer itself does."""

from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest

import tiny
from quickset_engine.backends import checks
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import Segment, load_model
from quickset_engine.tree import Tree

pytestmark = pytest.mark.cpu_kernels

ONE_NODE = ["llama", "qwen3", "ministral3", "gemma3_text", "gpt_oss", "qwen3_moe"]


def spying(backend, calls):
    def chain(tapes, *rest):
        calls.append(len(tapes))
        return backend.tapes.chain(tapes, *rest)

    return replace(backend, tapes=SimpleNamespace(**vars(backend.tapes) | {"chain": chain}))


def passes(model):
    one, other, tree = model.new_cache(), model.new_cache(), Tree.branching(9)
    rows = model.forward([Segment(one, tree, 9), Segment(other, Tree.chain(range(70)), 1)])
    one.commit(tree.path(5))
    other.commit(range(70))
    for _ in range(2):  # the second time, the layers are known to follow each other
        rows += model.forward([Segment(other, tree, 9), Segment(one, tree, 9)])
        one.commit(tree.path(8))
        other.commit(tree.path(4))
    return rows


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_layers_are_recorded_whole_and_agree_with_their_own_code(checkpoint, best_backend, family):
    model = load_model(open_checkpoint(checkpoint(family)), best_backend)
    replayed = passes(model)
    assert model.replayer.is_on
    assert all(site.recordings for site in model.replayer.sites)
    assert not [
        kind for s in model.replayer.sites for r in s.recordings.values() for kind in r.on_mlx
    ]
    model.replayer.is_on = False
    checks.compare(replayed, passes(model), 1e-4)


@pytest.mark.parametrize("family", ONE_NODE)
def test_all_layers_are_one_node_also_when_hidden_states_are_read(checkpoint, best_backend, family):
    calls = []
    model = load_model(open_checkpoint(checkpoint(family)), spying(best_backend, calls))

    def hidden_states():
        cache = model.new_cache()
        cache.subscribers = [
            reader := SimpleNamespace(aux_layers=[0], reads_prompt=True, queued=[])
        ]
        calls.clear()
        model.forward([Segment(cache, Tree.branching(3), 3)])
        cache.commit([0, 2])
        return reader.queued[0]

    layer_by_layer = hidden_states()
    assert not calls
    assert mx.array_equal(hidden_states(), layer_by_layer)
    assert calls == [model.num_layers]


def test_a_wrong_recording_is_found_at_load_and_left_out(checkpoint, best_backend):
    tapes = best_backend.tapes
    wrong = vars(tapes) | {"record": lambda inputs, output: tapes.record(inputs, -output)}
    backend = replace(best_backend, tapes=SimpleNamespace(**wrong))
    model = load_model(open_checkpoint(checkpoint("gemma3_text")), backend)
    assert (model.no_trees, model.replayer.is_on) == (None, False)
