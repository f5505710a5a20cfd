"""The Metal kernels in an engine: whole replies, and the choice between kernel and reference."""

import itertools
import shutil
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import pytest

import quickset_metal
import tiny
from adapted import together, write_base, write_peft
from helpers import run
from quickset_engine import Engine, Options, Request, Sampling
from quickset_engine.backends import GPU, Backend, Layout, autotune, checks
from quickset_engine.backends.autotune import Size, race, tune
from quickset_engine.backends.metal import MATCHERS, metal_backend
from quickset_engine.backends.metal.sampling_variants import Perturb, Top
from quickset_engine.backends.metal.variants import Attention, Convolution, Fold, Recurrence
from quickset_engine.loading import loaded
from quickset_engine.measure import diagnostics, kernels
from quickset_engine.tree import Tree
from quickset_metal import launch
from quickset_server.config import Config
from servers import server_thread

pytestmark = pytest.mark.usefixtures("as_on_a_mac")

BF16 = mx.bfloat16
PROMPT = list(range(40, 60))
ATTENTION = Attention(4, 2, 16, mx.float32)


@pytest.fixture
def launches(monkeypatch):
    """How often each op's launcher has run."""
    counts = Counter()

    def counted(name, kernel):
        return lambda *args: counts.update([name]) or kernel(*args)

    for name in MATCHERS:
        monkeypatch.setattr(quickset_metal, name, counted(name, getattr(quickset_metal, name)))
    return counts


@pytest.fixture
def edit_kernel(monkeypatch, tmp_path):
    def edit(name, old, new):
        file = shutil.copytree(launch.SOURCES, tmp_path / "msl") / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        monkeypatch.setattr(launch, "SOURCES", file.parent)
        launch._kernel.cache_clear()

    yield edit
    launch._kernel.cache_clear()


def reply(engine):
    sampling = Sampling(temperature=0.7, top_k=20, top_p=0.9, seed=1)
    return run(engine, PROMPT, sampling=sampling, max_tokens=16, ignore_eos=True)


def plain_tokens(make_engine, model):
    return reply(make_engine(model, drafter="none", kernels="reference"))[0]


@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_a_whole_reply_through_the_kernels(make_engine, checkpoint, launches, shim, family):
    engine = make_engine(checkpoint(family), drafter=checkpoint(family, noise=0.05), rows=8)
    launches.clear()
    builds = shim and len(shim.builds)
    tokens, _, last = reply(engine)
    assert launches.keys() == MATCHERS.keys()
    assert not engine.info.fallbacks
    assert builds == (shim and len(shim.builds)), "a kernel was compiled during the request"
    assert last.timings.tokens_per_round > 1
    assert tokens == plain_tokens(make_engine, checkpoint(family))


def test_a_whole_reply_with_windows_and_sinks(make_engine, checkpoint, launches):
    model, drafter = (checkpoint("gpt_oss", sliding_window=9, noise=noise) for noise in (0, 0.05))
    engine = make_engine(model, drafter=drafter, rows=8)
    launches.clear()
    assert reply(engine)[0] == plain_tokens(make_engine, model)
    assert launches["attention"]
    assert not engine.info.fallbacks


def test_a_wrong_kernel_falls_back(make_engine, checkpoint, launches, edit_kernel, caplog):
    edit_kernel("recur.metal", "if (parent_slot >= 0)", "if (false)")  # right for chains only
    model = checkpoint("qwen3_5")
    engine = make_engine(model, drafter=checkpoint("qwen3_5", noise=0.05), rows=8)
    assert engine.info.fallbacks.keys() == {"recur"}
    assert "The recur kernel failed its check" in caplog.text
    launches.clear()
    assert reply(engine)[0] == plain_tokens(make_engine, model)
    assert launches["convolve"]
    assert not launches["recur"]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("attend_span.metal", "is_shared || turn == row", "true"),
        ("attend_span.metal", "- i < window", "- i <= window"),
        ("merge_spans.metal", "sinks[query / rows]", "sinks[0]"),
        ("convolve.metal", "ancestor = parents[ancestor]", "ancestor--"),
        ("recur.metal", "path[taken]", "taken"),
        ("merge_tops.metal", "shrink * totals", "totals"),
        ("perturb.metal", "!ranks_before(cut, own)", "own.value >= cut.value"),
        ("nucleus.metal", "before = mass;", ""),
    ],
)
def test_the_trial_notices(edit_kernel, file, old, new):
    edit_kernel(file, old, new)
    name, variant = {
        "convolve.metal": ("convolve", Convolution(16, 4, BF16, BF16)),
        "merge_tops.metal": ("top", Top(BF16)),
        "perturb.metal": ("perturb", Perturb(BF16)),
        "nucleus.metal": ("perturb", Perturb(BF16)),
        "recur.metal": ("fold", Fold((2, 4, 32), 1, BF16)),
    }.get(file, ("attention", Attention(4, 2, 16, BF16, sinks=BF16)))
    trial = tune(name, variant, getattr(quickset_metal, name), getattr(Backend, name))
    assert "differs" in trial.failure


def test_doctor_shows_each_variant_and_its_times(checkpoint, home, monkeypatch):
    monkeypatch.setattr(diagnostics, "load_backend", loaded.load_backend)
    monkeypatch.setattr(diagnostics, "ROW_COUNTS", (1,))
    monkeypatch.setattr(kernels, "METAL_VARIANTS", [("fold", Fold((2, 4, 32), 1, BF16))])
    monkeypatch.setattr(autotune, "race", lambda _, __, args: autotune.Timing(len(args), 3.0))
    sections = diagnostics.examine(checkpoint("qwen3_5"), Options(home=home))
    lines = [line for section in itertools.islice(sections, 3) for line in section.lines]
    text = "\n".join(" ".join(line.text.split()) for line in lines)
    assert "fold (2/1 heads of 4x32, bfloat16): ok\n3 rows 2.000 ms, reference 3.000 ms\n" in text
    assert "recur (Gated DeltaNet, 4/2 heads of 16x32, float32): ok" in text
    assert "8 rows 8.000 ms, reference 3.000 ms\n" in text  # pinned, so used although slower
    assert not any(line.is_fault for line in lines)


def test_a_kernel_that_does_not_compile_shows_in_health(checkpoint, home, edit_kernel):
    edit_kernel("convolve.metal", "recent--;", "undeclared--;")
    config = Config(model=checkpoint("nemotron_h"), engine=Options(home=home, rows=4))
    with server_thread(config, scripted=False) as server:
        assert server.chat(max_tokens=3).usage.completion_tokens > 0
        assert "undeclared" in server.http.get("/health").json()["kernel_fallbacks"]["convolve"]
        assert server.metric("kernel_fallbacks") == 1


def test_a_kernel_runs_only_at_the_sizes_where_it_was_faster(monkeypatch, launches):
    monkeypatch.setattr(
        autotune, "race", lambda _, __, args: autotune.Timing(8.0, args[3].layout.rows)
    )
    backend = metal_backend()
    backend.attention(*ATTENTION.sample(Size(1, 0)))
    for rows, keys, launched in (1, 20, 0), (7, 20, 0), (9, 20, 1), (9, 7, 0), (65, 20, 0):
        launches.clear()
        backend.attention(*ATTENTION.sample(Size(rows, keys)))
        assert launches["attention"] == launched
    assert not backend.fallbacks


def test_a_race_tells_the_quick_from_the_slow(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(autotune.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        def op(x):
            clock[0] += seconds
            return x + 1

        return op

    assert race(taking(0.002), taking(0.005), (mx.zeros(3),)) == pytest.approx((2, 5))


def test_a_variant_that_turns_up_after_loading_gets_the_reference(
    make_engine, checkpoint, launches
):
    backend = make_engine(checkpoint(), drafter="none").model.backend
    launches.clear()
    backend.attention(*Attention(2, 1, 32, mx.float32).sample(Size(8, 20)))
    assert not launches


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("recur", lambda: Recurrence(Fold((2, 4, 8), 1, mx.float32), True).sample(Size(255))),
        ("fold", lambda: Fold((2, 4, 300), 1, mx.float32).sample(Size(3))),
        ("convolve", lambda: Convolution(4, 2, mx.float32, mx.float32).sample(Size(8))),
        ("attention", lambda: Attention(2, 1, 512, mx.float32).sample(Size(8, 20))),
        ("attention", lambda: ATTENTION._args(Layout(Tree.branching(300), 290), 20, None)),
    ],
)
def test_what_no_kernel_fits_gets_the_reference(launches, name, args):
    checks.compare(getattr(metal_backend(), name)(*args()), getattr(Backend, name)(*args()), 1e-6)
    assert not launches


def test_adapters_share_a_pass_with_the_same_bits(tmp_path, as_on_a_mac):
    adapters = {name: write_peft(tmp_path / name) for name in "ab"}
    options = Options(home=tmp_path, drafter="lookup", rows=3, adapters=adapters)
    engine = Engine(write_base(tmp_path / "base"), options)
    engine.model.adapters._backend = replace(engine.model.backend, traits=GPU)  # `gather_mm`
    asked = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0}
    requests = [Request([1, 2, 3], adapters=own, **asked) for own in ({}, {"a": 1}, {"b": 1})]
    alone = [together(engine, [request])[0] for request in requests]
    assert together(engine, requests) == alone and len(set(map(str, alone))) == 3
