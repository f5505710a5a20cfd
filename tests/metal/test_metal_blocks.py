"""GGUF's blocks on the Metal kernels."""

import mlx.core as mx
import pytest

from ggufs import write_gguf
from helpers import run
from quickset_engine import Engine, Options
from quickset_engine.backends import checks
from quickset_engine.backends.ops import blocks
from quickset_metal import blocks as kernels
from sweep.recording import PROMPT


@pytest.mark.parametrize("kind", blocks.BLOCKS)
def test_blocks_keep_their_values(kind):
    for case in checks.block_cases(blocks.number_of(kind), mx.float32):
        checks.compare(case(kernels.BlockMatrix), case(blocks.block_matrix), 1e-5)


def test_prefill_expands_them(monkeypatch):
    monkeypatch.setattr(kernels, "MOST_ROWS", 1)
    monkeypatch.setattr(kernels, "MOST_PAIRS", 1)
    for case in checks.block_cases(blocks.number_of("Q6_K"), mx.float32):
        checks.compare(case(kernels.BlockMatrix), case(blocks.block_matrix), 1e-5)


def test_a_file_is_served_with_trees_and_the_same_bits(tmp_path, as_on_a_mac):
    path = write_gguf(tmp_path / "model.gguf", "llama: tied", "Q4_0")
    engine = Engine(path, Options(drafter="lookup", rows=4, home=tmp_path))
    reply, *_ = run(engine, PROMPT[:6], max_tokens=5, ignore_eos=True)
    assert run(engine, PROMPT[:6], max_tokens=5, ignore_eos=True, prediction=reply)[0] == reply
    assert engine.info.same_bits and not engine.info.fallbacks
