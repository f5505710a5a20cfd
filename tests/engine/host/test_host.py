"""The host, driven by hand: with no thread and no HTTP."""

import gc
import io
import random
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest

import seeing
import tiny
from helpers import find_models
from quickset_engine import Image, LoadError, Options, Request
from quickset_engine.backends import machine
from quickset_engine.host import Host, Job, language
from quickset_engine.loading import plan
from quickset_engine.loading.plan import plan_load

CONTEXT = 2048


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    root = tmp_path_factory.mktemp("shelf")
    for seed, name in enumerate(["ant", "bee"]):
        tiny.write_model(root / name, seed=seed, intermediate_size=1024, head_dim=128)
    (root / "eye").mkdir()
    seeing.write_model(root / "eye", "qwen3_vl")
    return root


@pytest.fixture
def options(home):
    return Options(home=home, drafter="none", context=CONTEXT)


def host_of(shelf, options, default="ant", limit=None):
    """`limit` leaves out MLX's cache of freed buffers."""
    options = replace(options, memory=limit and limit * 32 // 31)
    return Host(find_models(str(shelf / default), options, folders=[shelf]))


def submit(host, name, prompt, n=1, max_tokens=4, **fields):
    request = Request(prompt, max_tokens=max_tokens, ignore_eos=True, **fields)
    jobs = [Job(host.find(name).name, replace(request, choice=i)) for i in range(n)]
    host.submit(jobs)
    return jobs


def step(host, endings):
    """One step, after which what the models hold is within the limit."""
    for job, update in [*host.admit(), *host.step()]:
        assert job not in endings
        if update.finish_reason:
            endings[job] = update.error or update.finish_reason
    loaded = [model for model in host.models.values() if model.state == "loaded"]
    working = max((model.working for model in loaded if model.is_busy), default=0)
    schedulers = [model.engine.scheduler for model in loaded]
    caches = sum(s.limit - s.room + s.prefix_cache.nbytes for s in schedulers)
    assert working + caches + sum(model.weights for model in loaded) <= host.limit


def finish(host, jobs, endings=None):
    endings = {} if endings is None else endings
    while not endings.keys() >= set(jobs):
        step(host, endings)
    return [endings[job] for job in jobs]


def test_a_long_prompt_beside_choices_that_fill_the_batch(shelf, options):
    """The limit holds one whole context, or both models' weights and a short one."""
    memory = plan_load(str(shelf / "ant"), options).memory
    gc.collect()
    before = mx.get_active_memory()
    host = host_of(shelf, options, limit=memory.peak(CONTEXT) + memory.weights // 8)
    finish(host, submit(host, "bee", [5] * 9))
    submit(host, "ant", [6] * 9, n=9, max_tokens=30)
    step(host, endings := {})
    assert host.find("bee").state == "loaded"
    mx.reset_peak_memory()
    assert finish(host, submit(host, "ant", [7] * (CONTEXT - 9)), endings) == ["length"]
    assert host.find("bee").state == "unloaded"
    assert mx.get_peak_memory() - before <= host.limit


def test_an_image_waits_beside_choices_that_fill_the_batch(shelf, options):
    planned = plan_load(str(shelf / "eye"), options)
    family, image = (
        plan.describe(planned.checkpoint, options).vision,
        Image(seeing.saved(seeing.noise(0))),
    )
    tower = family.tower_bytes(family.grids(image.measure()), planned.traits)
    host = host_of(shelf, options, "eye", planned.memory.peak(CONTEXT) + tower + (1 << 16))
    finish(host, submit(host, "bee", [5] * 9))
    submit(host, "eye", [6] * 9, n=9, max_tokens=30)
    step(host, endings := {})
    prompt = planned.checkpoint.tokenizer.encode("x" * 1900 + family.text(image))
    assert finish(host, submit(host, "eye", prompt, images=[image]), endings) == ["length"]


@pytest.mark.parametrize("seed", range(2))
def test_the_limit_holds_and_every_job_ends_once(shelf, options, seed):
    rng, memory = random.Random(seed), plan_load(str(shelf / "ant"), options).memory
    host = host_of(shelf, options, limit=memory.peak(CONTEXT) + memory.weights)
    jobs, endings = [], {}
    for _ in range(14):
        prompt = [rng.randrange(5, 99)] * rng.choice([9, 300, 1200])
        name, n = rng.choice(["ant", "bee"]), rng.choice([1, 4, 6])
        jobs += (request := submit(host, name, prompt, n, max_tokens=rng.randrange(1, 9)))
        for _ in range(rng.randrange(12)):
            step(host, endings)
        if rng.random() < 0.2:
            for job in request:
                job.abandoned = True
    assert set(finish(host, jobs, endings)) <= {"length", "abort"}
    assert not host.has_work


def test_busy_models_take_turns(shelf, options):
    host = host_of(shelf, options)
    for name in "ant", "bee":
        submit(host, name, [5] * 9, max_tokens=3)
    assert not host.admit()
    turns = [job.model[-3:] for _ in range(6) for job, _ in host.step()]
    assert turns == ["ant", "bee"] * 3


def test_a_load_walks_the_ladder_once(shelf, options, monkeypatch):
    host, walks = host_of(shelf, replace(options, drafter="auto", rows=4)), []
    monkeypatch.setattr(plan, "candidates", lambda name, *_: walks.append(name) or [])
    assert finish(host, submit(host, "bee", [5] * 9)) == ["length"]
    assert walks == [str(shelf / "bee")]


def test_a_model_that_cannot_fit_unloads_no_other(shelf, options):
    small = plan_load(str(shelf / "eye"), options).memory
    host = host_of(shelf, options, "eye", small.peak(64))
    (error,) = finish(host, submit(host, "bee", [5] * 9))
    assert isinstance(error, LoadError)
    assert "too little" in str(error)
    assert [host.find(name).state for name in ("eye", "bee")] == ["loaded", "failed"]


def test_a_model_that_was_planned_leaves_no_graph_behind(shelf, options):
    plan_load(str(shelf / "bee"), options)
    machine.free_memory()
    mx.export_to_dot(graph := io.StringIO(), *mx.random.state)
    assert "->" not in graph.getvalue()


def test_cached_prefixes_give_way_when_the_machine_is_short_of_memory(shelf, options, monkeypatch):
    host, memory = host_of(shelf, options), SimpleNamespace(total=16 << 30, available=9 << 30)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(language, "TEND_EVERY_S", 0)
    submit(host, "ant", list(range(200)))
    while host.has_work:
        step(host, {})
    host.admit()
    assert (host.default.kept > 0, host.patience) == (True, 0)
    monkeypatch.setattr(machine, "on_cpu", lambda: False)
    assert machine.room_for_prefixes(0, is_limited=False) == 2 << 30
    memory.available = 1 << 30
    host.admit()
    assert not host.default.kept
