"""The memory plan against the peak that MLX measures."""

import gc
from dataclasses import replace

import mlx.core as mx
import pytest

from helpers import run
from quickset_engine import Engine, Options, Sampling
from quickset_engine.backends import planned_traits
from quickset_engine.loading.loaded import LoadedModel

CONTEXT = 2048
WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "head_dim": 64}
WIDE |= {"dtype": "bfloat16", "vocab_size": 4096}


@pytest.mark.parametrize(
    ("kind", "family", "dtype", "kv_bits"),
    [
        ("cpu", "llama", "bfloat16", None),
        ("cpu", "qwen3_5", "float16", 8),
        ("metal", "llama", "bfloat16", None),
    ],
)
def test_the_plan_covers_the_peak_closely(
    checkpoint, home, best_backend, kind, family, dtype, kv_bits
):
    """The longest prompt, the widest trees, and all that a request can ask of the logits.

    On Linux the CPU kernels stand in for a GPU's matmul and fused attention, under its traits.
    """
    backend = best_backend
    if kind == "metal" and not mx.metal.is_available():
        traits = replace(planned_traits("metal"), packs_weights=True, prefill_rows=1024)
        backend = replace(backend, traits=traits)
    elif (kind == "metal") != mx.metal.is_available():
        pytest.skip("the CPU kernels are for Linux")
    folder = checkpoint(family, **WIDE | {"dtype": dtype})
    options = Options(home=home, context=CONTEXT, rows=64, max_batch=1, kv_bits=kv_bits)
    gc.collect()
    others = mx.get_active_memory()
    engine = Engine(LoadedModel.load(folder, options, backend))
    memory = engine.model.memory
    engine.scheduler.limit = memory.needed(CONTEXT)  # as if the limit held just this
    mx.reset_peak_memory()
    sampling = Sampling(temperature=1, seed=1, presence_penalty=1)
    prompt = [5 + n % 7 for n in range(CONTEXT - 90)]
    for _ in range(2):  # the second is put together from the blocks of the first
        prompt += run(engine, prompt, sampling=sampling, max_tokens=40, ignore_eos=True)[0]
    peak = mx.get_peak_memory() - others
    # A GPU's plan also allows for a chunk beside a round, which one sequence never has.
    assert peak <= memory.peak(CONTEXT) <= (1.6 if kind == "metal" else 1.35) * peak


def test_a_gpu_prefills_a_long_prompt_in_few_even_chunks(checkpoint, best_backend):
    backend = replace(best_backend, traits=planned_traits("metal"))
    folder = checkpoint(head_dim=64, max_position_embeddings=40_000)
    memory = LoadedModel.load(folder, Options(drafter="none"), backend).memory
    rows = {
        past: memory.prefill_rows(past, 30_000 - past, False) for past in range(0, 30_000, 2000)
    }
    assert {rows[past] for past in range(0, 14_000, 2000)} == {2000}
    assert all(count >= 1000 and count * (past + count) <= 1 << 25 for past, count in rows.items())
