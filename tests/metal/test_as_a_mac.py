"""The whole engine on the Metal back end: on a Mac's GPU, or on Linux through the shim."""

import gc
import json
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import narrow
import pytest

import quickset_metal
from engine.scheduling import test_scheduling as scheduling
from engine.speculation import test_same_reply as same_reply
from helpers import SMALL, run
from quickset_engine import Options, Request, Sampling
from quickset_engine.backends import autotune, machine, metal
from quickset_engine.backends.autotune import Size
from quickset_engine.backends.metal.variants import Fold
from quickset_engine.loading import loaded
from quickset_engine.measure.benchmark import Benchmark
from quickset_engine.measure.stock import Stock
from quickset_engine.speculation.drafters.trained import frequent
from quickset_server.cli.bench import bench
from quickset_server.config import Config
from servers import server_thread

pytestmark = pytest.mark.usefixtures("as_on_a_mac")

PROMPT = [(7 * n) % 250 for n in range(90)]
QWEN_PRESET = Sampling(temperature=0.7, top_k=20, top_p=0.8, seed=5)


@pytest.fixture
def pair(tmp_path):
    def write(dtype):
        target = narrow.write_target(tmp_path / "target", dtype)
        return target, narrow.write_drafter(tmp_path / "drafter", dtype)

    return write


@pytest.fixture
def branches(monkeypatch):
    """How often each kernel ran, and each of the GPU's ways through attention."""
    counts = Counter()

    def counted(name, kernel):
        def call(*args):
            counts["two-way" if name == "attention" and args[3].layout.two_way else name] += 1
            return kernel(*args)

        return call

    for name in metal.MATCHERS:
        monkeypatch.setattr(quickset_metal, name, counted(name, getattr(quickset_metal, name)))
    monkeypatch.setattr(metal, "fused_attention", counted("fused", metal.fused_attention))
    return counts


def test_the_qwen_pair_writes_the_plain_reply(pair, make_engine, branches):
    target, drafter = pair(mx.float32)
    engine = make_engine(target, drafter=drafter, quantize=4, rows=4)
    plain = make_engine(target, drafter="none", quantize=4, kernels="reference")
    branches.clear()
    for sampling in Sampling(), QWEN_PRESET:
        fields = {"sampling": sampling, "max_tokens": 6, "ignore_eos": True}
        tokens, _, last = run(engine, PROMPT, **fields)
        assert tokens == run(plain, PROMPT, **fields)[0]
        assert last.timings.mean_rows > 3
    assert branches.keys() >= {*metal.MATCHERS, "two-way", "fused"}
    assert not engine.info.fallbacks


def test_8_bit_caches_take_the_kernel_and_the_fused_prefill(pair, make_engine, branches):
    target, _ = pair(mx.float32)
    engine = make_engine(target, drafter="lookup", kv_bits=8, rows=4)
    plain = make_engine(target, drafter="none", kv_bits=8, kernels="reference")
    branches.clear()
    fields = {"max_tokens": 4, "ignore_eos": True}
    assert run(engine, PROMPT, **fields)[0] == run(plain, PROMPT, **fields)[0]
    assert branches["attention"] and branches["fused"]
    assert not engine.info.fallbacks


def test_the_qwen_pair_in_16_bits_stays_within_rounding(pair, make_engine):
    target, drafter = pair(mx.bfloat16)
    engine = make_engine(target, drafter=drafter, rows=4)
    tokens, _, last = run(engine, PROMPT[:20], sampling=QWEN_PRESET, max_tokens=4, ignore_eos=True)
    assert last.timings.mean_rows > 2
    assert not engine.info.fallbacks
    engine.model.time_pass = float  # which rows are cheap does not matter here
    assert Benchmark(engine.model).logit_difference(PROMPT[:20], tokens) < 0.2


def test_the_real_server_with_a_real_model(home, branches, monkeypatch, request):
    backend = loaded.load_backend("auto", home)
    if not mx.metal.is_available():  # MLX's own matmul would take minutes on a CPU
        matrix = request.getfixturevalue("best_backend").matrix
        backend = replace(
            backend, matrix=matrix, traits=replace(backend.traits, packs_weights=True)
        )
    monkeypatch.setattr(loaded, "load_backend", lambda *_: backend)
    text = "The quick brown fox jumps over the lazy dog near the old stone bridge at dawn."
    task = "You copy text. " * 3 + f"Repeat this sentence exactly, and write nothing else: {text}"
    schema = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    schema |= {"type": "object", "additionalProperties": False}
    config = Config(model=SMALL, engine=Options(home=home, drafter="lookup", rows=6))
    with server_thread(config, scripted=False) as server:
        branches.clear()
        reply = server.chat([{"role": "user", "content": task}], temperature=0, max_tokens=16)
        assert "quick brown fox jumps over the lazy dog" in reply.choices[0].message.content
        assert branches["top"] < 16, "no guess was accepted"
        reply = server.chat(
            [{"role": "user", "content": "Which city is the capital of France?"}],
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            temperature=0.3,
            top_p=0.9,
            seed=1,
        )
        assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}
        health = server.http.get("/health").json()
    assert (health["kernels"], health["kernel_fallbacks"]) == ("metal", {})
    assert branches.keys() == {"attention", "fused", "perturb", "top"}


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_off_chain_tree_and_budget_agree(checkpoint, make_engine, family):
    same_reply.test_off_chain_tree_and_budget_agree(checkpoint, make_engine, family, "auto")


test_a_reply_is_the_same_in_a_batch = same_reply.test_a_reply_is_the_same_in_a_batch
test_flush_between_rounds_changes_nothing = same_reply.test_flush_between_rounds_changes_nothing
cold, ask = scheduling.cold, scheduling.ask  # fixtures


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_conversations_resume(ask):
    scheduling.test_a_conversation_goes_on_from_its_last_turn(ask)
    scheduling.test_a_template_may_drop_the_last_turns_thinking(ask)


def test_scheduling_under_pressure(checkpoint, make_engine, cold, shim, monkeypatch):
    if shim:  # thousands of passes, which are too many for it: here every kernel loses its race
        monkeypatch.setattr(autotune, "race", lambda *_: autotune.Timing(2.0, 1.0))
    scheduling.test_random_interleavings(checkpoint, make_engine, cold, 0, "llama")
    scheduling.test_a_long_prompt_holds_up_neither_streams_nor_short_prompts(
        checkpoint, make_engine
    )


def test_the_bench_races_stock_mlx_lm_and_sums_up(checkpoint, home, tmp_path, capsys):
    (prompts := tmp_path / "private.txt").write_text("one two one two\nthree\n")
    for concurrency in 1, 2:
        flags = {"drafter": "lookup", "prompts": prompts, "tokens": 5, "concurrency": concurrency}
        bench(checkpoint(), **flags, output=tmp_path / "out", home=home)
        modes = json.loads((tmp_path / "out.json").read_text())["modes"]
        assert [mode["name"] for mode in modes] == ["off", "chain", "tree", "mlx-lm"]
        assert [reply["tokens"] for reply in modes[-1]["replies"]] == [5, 5]
        summary = capsys.readouterr().out.partition("paste this:")[2]
        assert re.search(r"\| mlx-lm \| [\d.]+ \| 1.00 \|", summary)
        assert re.search(r"Races won by kernels: .*top 12/12", summary)
        assert str(tmp_path.parent) not in summary


def test_the_stock_rival_writes_the_same_reply_on_borrowed_weights(checkpoint, make_engine):
    engine = make_engine(checkpoint("qwen3_5"), drafter="none", quantize=4)
    request = Request(PROMPT[:9], max_tokens=6, ignore_eos=True)
    gc.collect()
    before = mx.get_active_memory()
    stock = Stock(engine.model)
    assert mx.get_active_memory() - before < engine.stats().weights / 20
    tokens = [token for update in engine.generate(request) for token in update.tokens]
    assert [reply.tokens for reply in stock.run([request])] == [tokens]


def test_a_restart_keeps_the_outcome_of_each_race(tmp_path, monkeypatch, branches):
    args = Fold((2, 4, 32), 1, mx.float32).sample(Size(3))

    def runs_the_kernel(home, timing):
        monkeypatch.setattr(autotune, "race", lambda *_: autotune.Timing(*timing))
        (backend := metal.metal_backend(home)).fold(*args)
        branches.clear()
        backend.fold(*args)
        return bool(branches)

    assert runs_the_kernel(tmp_path / "a", (1.0, 1.01))
    assert runs_the_kernel(tmp_path / "a", (1.01, 1.0))
    assert not runs_the_kernel(tmp_path / "b", (1.01, 1.0))
    assert not runs_the_kernel(tmp_path / "b", (1.0, 1.01))
    (file,) = (tmp_path / "b" / "races").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    assert runs_the_kernel(tmp_path / "b", (1.0, 1.01))

    # A change to the kernels has them raced again, and leaves nothing of the old outcome.
    monkeypatch.setattr(machine, "build", lambda: "changed")
    assert not runs_the_kernel(tmp_path / "a", (1.01, 1.0))
    assert len(list((tmp_path / "a" / "races").iterdir())) == 1


def test_a_refused_fused_kernel_leaves_prefill_to_mlx(checkpoint, make_engine, monkeypatch):
    def refuse(*_):
        raise ValueError("force_fused=True but no fused kernel is available")

    monkeypatch.setattr(metal, "tune", autotune.tune)
    monkeypatch.setattr(metal, "fused_attention", refuse)
    engine = make_engine(checkpoint(head_dim=64), drafter="none")
    assert "no fused kernel" in engine.info.fallbacks["prefill"]
    assert len(run(engine, PROMPT, max_tokens=2, ignore_eos=True)[0]) == 2


@pytest.mark.parametrize("sampling", [Sampling(), QWEN_PRESET], ids=["greedy", "sampled"])
def test_drafting_ahead_guesses_what_drafting_afterwards_does(pair, make_engine, sampling):
    target, drafter = pair(mx.float32)
    engine = make_engine(target, drafter=drafter, rows=5)
    fields = {"sampling": sampling, "max_tokens": 14, "ignore_eos": True}
    reply = run(engine, PROMPT[:9], **fields)[0]
    block, steps = engine.model.drafters[-1], []
    step = block.step

    def noting(asks):
        step(asks)
        ((seq, (root,)),) = asks
        guesses = [guess[:2] for guess in root.offers[-1][1]()]
        steps.append((block.is_queued(seq), len(seq.reply), guesses))

    def guessed():
        """A partly right prediction makes paths long, and not the tree's first rows."""
        steps.clear()
        run(engine, PROMPT[:9], prediction=[*reply[:6], 7, *reply[7:]], **fields)
        return steps[:]

    block.step = noting
    ahead = guessed()
    engine.planner.draft_ahead = lambda *_: None
    afterwards = {length: guesses for _, length, guesses in guessed()}
    assert [is_queued for is_queued, *_ in ahead] == [False, *[True] * (len(ahead) - 1)]
    shared = [(guesses, afterwards[length]) for _, length, guesses in ahead if length in afterwards]
    assert 2 < len(shared) < 10
    for ours, expected in shared:
        assert dict(ours) == pytest.approx(dict(expected), abs=1e-4)


def test_a_drafter_has_the_whole_head_only_for_text_with_rare_tokens(
    pair, make_engine, monkeypatch
):
    monkeypatch.setattr(frequent, "LEAST_VOCAB", 0)
    monkeypatch.setattr(frequent, "KEPT", 100)
    target, drafter = pair(mx.float32)
    model = make_engine(target, drafter=drafter, quantize=4, rows=4).model
    hidden = mx.random.normal((1, 2, 64))
    cut, whole = (model.drafters[-1]._head(hidden, [SimpleNamespace(tokens=[t])]) for t in (5, 200))
    assert mx.array_equal(whole, model.target.head(hidden))
    assert mx.allclose(cut, whole[..., :100], atol=1e-5)
