"""One loaded model under several engines."""

import gc

import mlx.core as mx
import pytest

from drafting import FIXTURES, write_target
from helpers import run
from quickset_engine import Engine, Options, Request
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.models.passes import Pass
from quickset_engine.seq import Status
from quickset_engine.speculation.planner import Planner
from quickset_server.config import Config
from servers import server_thread


def test_engines_share_the_weights_and_nothing_else(checkpoint, home):
    model = LoadedModel.load(checkpoint(), Options(home=home, rows=4))
    before = mx.get_active_memory()
    one, other = Engine(model), Engine(model)
    assert mx.get_active_memory() <= before
    first, second = (run(engine, range(40), max_tokens=9) for engine in (one, other))
    assert first[0] == second[0]
    assert second[2].cached_tokens == 0
    with pytest.raises(TypeError):
        Engine(model, Options())


def test_a_dropped_model_frees_its_weights_even_after_serving(checkpoint, home):
    gc.collect()
    before = mx.get_active_memory()
    config = Config(model=checkpoint(hidden_size=512), engine=Options(home=home, rows=4))
    with server_thread(config, scripted=False) as server:
        server.chat(max_tokens=3)
        weights = mx.get_active_memory() - before
    del server
    gc.collect()
    assert mx.get_active_memory() - before < weights / 20


def test_no_hidden_state_is_kept_for_an_engine_whose_drafters_read_none(home, tmp_path):
    options = Options(home=home, drafter=str(FIXTURES / "dflash"), rows=4)
    drafting = Engine(LoadedModel.load(write_target(tmp_path, "qwen3"), options))
    plain = Engine(drafting.model, planner=Planner([], drafting.planner.budget, 1, False))
    kept, finish = [], Pass.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pass, "finish", lambda p, x: kept.append(len(p._hidden)) or finish(p, x))
        for engine, reads in (drafting, True), (plain, False):
            kept.clear()
            run(engine, [1, 2, 3], max_tokens=5, ignore_eos=True)
            assert {bool(count) for count in kept} == {reads}


def test_the_status_follows_a_sequence(checkpoint, make_engine):
    engine = make_engine(checkpoint(), drafter="none", max_batch=2)
    seqs = [engine.submit(Request([n, 2], max_tokens=2, ignore_eos=True)) for n in range(3)]
    engine.step()
    assert [seq.status for seq in seqs] == [Status.RUNNING, Status.ADMITTED, Status.WAITING]
    engine.step()
    engine.cancel(seqs[0])
    assert (seqs[0].status, seqs[0].finish_reason) == (Status.FINISHED, "length")
