"""What rounding the activations or the caches costs, beside what quantising the weights does.

Every run keeps its activations in float32, since bfloat16's own rounding would hide both.
Usage: python benchmarks/quantisation.py [MODEL]
"""

import sys
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from quickset_engine import Engine, Request
from quickset_engine.backends import Backend, load_backend
from quickset_engine.checkpoints import Checkpoint
from quickset_engine.loading import catalog
from quickset_engine.loading.catalog import DEFAULT_MODEL
from quickset_engine.models import Segment, load_model
from quickset_engine.models.build import lazy_module
from quickset_engine.options import default_home
from quickset_engine.tree import Tree
from quickset_server.bench.prompts import BUILT_IN, read_prompts

REPLY = 64


def in_float32(checkpoint: Checkpoint) -> Any:
    module = lazy_module(checkpoint)
    module.set_dtype(mx.float32)
    return module


def conversations(name: str) -> list[list[int]]:
    """The built-in prompts, each with the unquantised model's reply."""
    engine, texts = Engine(name), []
    for prompt in read_prompts(BUILT_IN):
        ids = prompt.encode(engine.tokenizer)
        updates = engine.generate(Request(ids, max_tokens=REPLY, ignore_eos=True))
        texts.append(ids + [token for update in updates for token in update.tokens])
    return texts


def log_probabilities(
    name: str, bits: int, backend: Backend, texts: list[list[int]], kv_bits: int = 0
) -> np.ndarray:
    checkpoint = catalog.find(name)
    if bits:
        checkpoint.quantize(bits)
    model, rows = load_model(checkpoint, backend, in_float32), []
    if kv_bits:
        model.quantize_caches()
    for text in texts:
        (logits,) = model.forward([Segment(model.new_cache(), Tree.chain(text[:-1]), REPLY)])
        rows.append(np.array(logits).astype(np.float64))
    stacked = np.concatenate(rows)
    return stacked - np.log(np.exp(stacked).sum(axis=-1, keepdims=True))


def divergence(p: np.ndarray, q: np.ndarray) -> float:
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def main(name: str = DEFAULT_MODEL) -> None:
    kernels, texts = load_backend("auto", default_home()), conversations(name)

    def dequantised(weight: mx.array, affine: tuple[mx.array, ...], bits: int, _: str) -> Any:
        return kernels.matrix(mx.dequantize(weight, *affine, bits=bits) if bits else weight)

    whole = log_probabilities(name, 0, kernels, texts)
    caches = divergence(whole, log_probabilities(name, 0, kernels, texts, kv_bits=8))
    print(f"--kv-bits 8, {len(whole)} tokens: KL {caches:.2e}", flush=True)
    for bits in 8, 6, 5, 4:
        exact = log_probabilities(name, bits, replace(kernels, matrix=dequantised), texts)
        weights = divergence(whole, exact)
        activations = divergence(exact, log_probabilities(name, bits, kernels, texts))
        print(
            f"{bits} bits, {len(whole)} tokens: KL of the weights {weights:.2e},"
            f" of the rounding {activations:.2e}, ratio {activations / weights:.2g} (target: 1/4)"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
