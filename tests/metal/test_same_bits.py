"""On Metal, a row's logits depend on neither the tree nor the batch."""

import mlx.core as mx
import numpy as np
import pytest
from shim.few_rows import quantized_matmul_as_on_a_gpu

import quickset_metal
from helpers import random_tree
from quickset_engine import Options, Request
from quickset_engine.backends import AttentionMetadata, Layout
from quickset_engine.loading import loaded
from quickset_engine.measure import diagnostics
from quickset_engine.models import Segment, audit, pinning
from quickset_engine.tree import Tree

pytestmark = pytest.mark.usefixtures("as_on_a_mac")

SHAPES = {"hidden_size": 128, "intermediate_size": 128}


@pytest.fixture(autouse=True)
def gpu_matmul(shim, monkeypatch):
    if shim:
        monkeypatch.setattr(mx, "quantized_matmul", quantized_matmul_as_on_a_gpu(shim))
        monkeypatch.setattr(pinning, "NARROW", 64)  # float32 shows a difference in few outputs


def prefilled(model, length):
    cache = model.new_cache()
    model.forward([Segment(cache, Tree.chain(range(length)), 0, is_prefill=True)])
    cache.commit(range(length))
    cache.flush()
    return cache


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5"])
def test_rows_have_the_bits_of_plain_decoding(checkpoint, make_engine, family):
    engine = make_engine(checkpoint(family, **SHAPES), drafter="lookup", quantize=4, rows=4)
    model, rng = engine.model.target, np.random.default_rng(0)
    assert engine.info.same_bits
    assert pinning.Counts(4, 16) in model.pinned.counts.values()
    ours, plain, other = (prefilled(model, length) for length in (59, 59, 5))
    for rows, beside in (1, 0), (2, 0), (3, 9), (4, 1), (9, 0), (16, 0), (17, 3), (32, 0), (1, 31):
        tree = random_tree(rng, rows)
        segments = [Segment(other, Tree.branching(beside), beside)] if beside else []
        *_, logits = model.forward([*segments, Segment(ours, tree, rows)])
        ours.commit(path := tree.path(rows - 1)[:3])
        other.commit([0])
        for row in path:
            (alone,) = model.forward([Segment(plain, Tree.chain([tree.tokens[row]]), 1)])
            plain.commit([0])
            assert mx.array_equal(alone[0], logits[row]), (rows, beside, row)


def test_without_a_drafter_nothing_is_padded_and_the_bits_differ(checkpoint, make_engine):
    engine = make_engine(checkpoint(**SHAPES), drafter="none", quantize=4)
    assert not engine.info.same_bits
    assert mx.metal.is_available() or not audit.has_same_bits(engine.model.target)


def test_a_machine_on_which_it_fails_says_so(checkpoint, make_engine, monkeypatch, home, caplog):
    stock = mx.quantized_matmul
    monkeypatch.setattr(
        mx, "quantized_matmul", lambda x, *a, **k: stock(x, *a, **k) + x.sum() / 1e6
    )
    engine = make_engine(checkpoint(**SHAPES), drafter="lookup", quantize=4, rows=4)
    assert (engine.info.same_bits, engine.model.target.pinned) == (False, None)
    assert "a near-tie in a reply can depend" in caplog.text
    found = diagnostics.Findings(engine.model.backend, engine.model, same_bits=False)
    assert [line.is_fault for line in diagnostics._verdict(found)] == [False, True]


def test_a_prompt_has_the_same_chunks_beside_others_and_passes_of_its_own(checkpoint, make_engine):
    engine = make_engine(checkpoint(**SHAPES), drafter="lookup", quantize=4, rows=4)
    rows = engine.model.memory.prefill_rows
    assert rows(0, 5000, hurried=False) == rows(0, 5000, hurried=True)
    assert rows(200_000, 5000, hurried=False) * 200_000 < 1 << 25  # for the GPU's watchdog
    passes, forward = [], engine.model.target.forward
    engine.model.target.forward = lambda own: passes.append(own) or forward(own)
    for prompt in [1, 2, 3], [4, 5, 6]:
        engine.submit(Request(prompt, max_tokens=3, ignore_eos=True))
        engine.step()
    assert [[segment.is_prefill for segment in own] for own in passes] == [[True], [False], [True]]


@pytest.mark.parametrize("window", [None, 70])
def test_attention_goes_by_position_across_blocks_spans_and_dropped_slots(window):
    tree = Tree(tuple(range(9)), (-1, 0, 0, 2, 1, 3, 5, 4, 6))
    path, rng = tree.path(8), np.random.default_rng(0)
    q, k, v = (mx.array(rng.normal(size=(1, n, 150, 16)), mx.float32) for n in (3, 1, 1))
    for past in 13, 61, 126:
        meta = AttentionMetadata(Layout(tree), past, 0.3, window)
        together = quickset_metal.attention(q[:, :, :9], k, v, meta)
        for depth, row in enumerate(path):
            dropped = max(0, past + depth + 1 - window) if window else 0
            slots = mx.array([*range(past), *(past + own for own in path)][dropped:])
            lone = meta._replace(layout=Layout(Tree.chain([0])), past=past + depth - dropped)
            alone = quickset_metal.attention(
                q[:, :, row : row + 1],
                k[:, :, slots],
                v[:, :, slots],
                lone._replace(dropped=dropped),
            )
            assert mx.array_equal(alone[:, :, 0], together[:, :, row])


def test_doctor_ends_with_a_verdict(checkpoint, home, monkeypatch):
    for name, value in {"ROW_COUNTS": (1,), "REPLY_TOKENS": 3, "RACE_TOKENS": 3}.items():
        monkeypatch.setattr(diagnostics, name, value)
    monkeypatch.setattr(diagnostics, "try_kernels", lambda _: ())
    monkeypatch.setattr(diagnostics, "load_backend", loaded.load_backend)
    monkeypatch.setattr(diagnostics, "_at_hand", lambda: checkpoint(**SHAPES))
    options = Options(home=home, quantize=4, rows=2)
    report = {title: [*lines] for title, lines in diagnostics.examine(None, options)}
    assert not [line for lines in report.values() for line in lines if line.is_fault]
    kernels, bits, speed = (line.text for line in report["Verdict"])
    assert (kernels, bits) == ("kernels right: yes", "same bits in any tree and batch: yes")
    assert speed.startswith("speed against mlx-lm: ")
