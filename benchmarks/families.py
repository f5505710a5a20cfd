"""Each family's plain decoding and prefill on the CPU kernels, as a ratio to Llama's.

Every model has a few layers of its real shape, with random 4-bit weights. Decoding goes by the
bytes of weights that a token reads in a second, and prefill by those times its tokens.
Usage: python benchmarks/families.py [NAME ...]
"""

import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import mlx.core as mx
import numpy as np
import qwen_pair
from mlx.utils import tree_flatten

from quickset_engine.backends import Backend, load_backend
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import Segment, seam
from quickset_engine.models.attention import attend
from quickset_engine.models.build import blank_module
from quickset_engine.models.tree_model import TreeModel
from quickset_engine.options import default_home
from quickset_engine.tree import Tree

VOCAB, PROMPT, STEPS, PREFILLS = 2048, 384, 48, 3
Config = dict[str, Any]


def shape(kind: str, layers: int, width: int, inner: int, heads: tuple[int, ...], **more: Any):
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    config = {"model_type": kind, "num_hidden_layers": layers, "hidden_size": width}
    config |= {"intermediate_size": inner, "vocab_size": VOCAB, "tie_word_embeddings": True}
    return config | dict(zip(names, heads, strict=True)) | qwen_pair.COMMON | more


def experts(count: int, inner: int) -> Config:
    config = {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": inner}
    return config | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}


SPARSE_HYBRID = experts(256, 512) | {"hidden_size": 2048, "shared_expert_intermediate_size": 512}
OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
CONFIGS = {
    "llama": shape("llama", 12, 2048, 8192, (32, 32, 64)),  # SmolLM2-1.7B
    "qwen3.5": qwen_pair.target(8, vocab_size=VOCAB),
    "gemma3": shape("gemma3_text", 6, 2560, 10240, (8, 4, 256), sliding_window=1024),
    "gpt-oss": shape("gpt_oss", 4, 2880, 2880, (64, 8, 64), **OSS),
    "qwen3-moe": shape("qwen3_moe", 8, 2048, 6144, (32, 4, 128), rope_theta=1e6)
    | experts(128, 768),
    "qwen3.5-moe": qwen_pair.target(8, vocab_size=VOCAB, num_key_value_heads=2, **SPARSE_HYBRID)
    | {"model_type": "qwen3_5_moe"},
}


def random_model(config: Config, backend: Backend) -> tuple[TreeModel, float]:
    """Return the model, and the bytes of weights that a token reads."""
    with tempfile.TemporaryDirectory() as folder:
        stored = config | {"quantization": {"bits": 4, "group_size": 64}}
        Path(folder, "config.json").write_text(json.dumps(stored))
        checkpoint = open_checkpoint(folder, config_only=True)
        module = blank_module(checkpoint)
    rng = np.random.default_rng(0)
    pool = rng.integers(2**32, size=1_000_003, dtype=np.uint32)

    for _, part in module.named_modules():
        if "scales" in part:
            part.weight = mx.array(np.resize(np.roll(pool, rng.integers(999)), part.weight.shape))
            part.scales = mx.contiguous(mx.full(part.scales.shape, 0.002, part.scales.dtype))
            part.biases = -7.5 * part.scales

    chosen, nbytes = checkpoint.text_config.get("num_experts_per_tok"), 0.0
    for _, array in tree_flatten(module.parameters()):
        is_by_expert = array.ndim == 3 and array.shape[2] > 1
        nbytes += array.nbytes * (chosen / len(array) if is_by_expert else 1)
    seam.install_ops(module, backend, attend)
    return TreeModel(module, backend), nbytes


def jobs(model: TreeModel, backend: Backend) -> tuple[Callable[[], None], Callable[[], None]]:
    rng, cache = np.random.default_rng(0), model.new_cache()

    def decode() -> None:
        (logits,) = model.forward([Segment(cache, Tree.chain([int(rng.integers(VOCAB))]), 1)])
        backend.top(logits, 1)[0].item()
        cache.commit([0])

    def prefill() -> None:
        own, rows = model.new_cache(), backend.traits.prefill_rows
        for _ in range(PROMPT // rows):
            chunk = Tree.chain(rng.integers(VOCAB, size=rows).tolist())
            mx.eval(model.forward([Segment(own, chunk, 1, is_prefill=True)]))
            own.commit(range(rows))
            own.flush()

    return decode, prefill


def main(*names: str) -> None:
    backend = load_backend("auto", default_home())
    mx.set_cache_limit(backend.traits.buffer_cache)
    chosen = ("llama", *names) if names else CONFIGS
    models = {name: random_model(CONFIGS[name], backend) for name in chosen}
    work = {name: jobs(model, backend) for name, (model, _) in models.items()}
    times: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    for phase, turns in enumerate([STEPS, PREFILLS]):
        for _ in range(turns):
            for name, pair in work.items():
                start = time.perf_counter()
                pair[phase]()
                times[name, phase].append(time.perf_counter() - start)
    rates = {key: models[key[0]][1] / median(seconds) for key, seconds in times.items()}
    for name, (_, nbytes) in models.items():
        decoding, prefill = (rates[name, phase] / rates["llama", phase] for phase in (0, 1))
        print(
            f"{name}: {nbytes / 1e6:.0f} MB a token, {rates[name, 0] / 1e9:.1f} GB/s,"
            f" decoding {decoding:.2f} and prefill {prefill:.2f} of Llama's"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
