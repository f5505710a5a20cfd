"""Has llama.cpp's converter turn tiny checkpoints into GGUF, and records what it does to them.

    cd tests && PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python -m sweep.convert

It needs torch. A large tensor is recorded as the places of its values among the checkpoint's.
"""

import gzip
import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from conversion import get_model_class

from .cases import FULL, SCALINGS, SLIDING
from .record import record
from .recording import CONVERSIONS, VOCAB, all_weights

SMALL = 1024  # elements of a tensor that is recorded as it is
THETA = {"rope_theta": 1000.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 3.0] * 4}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
MULTIPLIERS |= {"attention_multiplier": 0.125}
CASES = [
    ("llama", "tied", {"tie_word_embeddings": True, "attention_bias": True}),
    ("llama", "Llama 3", {"rope_parameters": SCALINGS["llama3 RoPE"] | THETA}),
    ("mistral", "wide heads", {"sliding_window": None, "head_dim": 32}),
    ("mixtral", "as saved", {}),
    ("ministral3", "as saved", {}),
    ("qwen2", "YaRN", {"rope_parameters": SCALINGS["YaRN"] | THETA}),
    ("qwen3", "wide heads", {"head_dim": 32}),
    ("qwen3_moe", "as published", {"norm_topk_prob": True}),
    ("qwen3_5_text", "as saved", {}),
    ("qwen3_5_moe_text", "as saved", {}),
    (
        "gemma3_text",
        "as published",
        {
            "num_hidden_layers": 6,
            "layer_types": [SLIDING] * 5 + [FULL],
            "query_pre_attn_scalar": 16,
            "rope_parameters": {
                FULL: SCALINGS["linear RoPE"] | THETA,
                SLIDING: {"rope_type": "default", "rope_theta": 10000.0},
            },
        },
    ),
    ("phi3", "window", {"sliding_window": 7}),
    ("phi3", "LongRoPE", {"original_max_position_embeddings": 22, "rope_parameters": LONG | THETA}),
    ("granite", "scalars", MULTIPLIERS),
    ("granitemoe", "as saved", {}),
    ("smollm3", "as saved", {}),
    ("gpt_oss", "as saved", {}),
]


def convert(recording, folder):
    vocab = {"model": {"vocab": [*range(VOCAB)]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocab))  # Gemma's converter counts them
    kind = get_model_class(recording.config["architectures"][0])
    kind.no_mtp = True
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True)
    getattr(converter, "impl", converter).set_vocab = lambda: None
    converter.write()
    reader, pool = gguf.GGUFReader(folder / "model.gguf"), all_weights(recording)
    order, tensors = np.argsort(pool), {}
    for tensor in reader.tensors:
        values = tensor.data.ravel()
        tensors[tensor.name] = entry = {"shape": tensor.data.shape}
        if len(values) <= SMALL:
            entry["values"] = values.tolist()
        else:
            places = order[np.searchsorted(pool, values, sorter=order)]
            assert np.array_equal(pool[places], values), tensor.name
            entry["steps"] = np.diff(places, prepend=0).tolist()
    own = reader.fields["general.architecture"].contents()
    metadata = {k: f.contents() for k, f in reader.fields.items() if k.startswith(f"{own}.")}
    return {
        "recording": asdict(recording),
        "architecture": own,
        "metadata": metadata,
        "tensors": tensors,
    }


if __name__ == "__main__":
    conversions = []
    for case in CASES:
        with TemporaryDirectory() as folder:
            conversions.append(convert(record(*case, Path(folder)), Path(folder)))
    CONVERSIONS.write_bytes(gzip.compress(json.dumps(conversions).encode(), mtime=0))
