"""Tiny GGUF files: as llama.cpp's converter makes them, by `sweep.convert`, and Ollama's store."""

import gzip
import hashlib
import json
from pathlib import Path

import gguf
import numpy as np
from tokenizers import pre_tokenizers

import tiny
from sweep.recording import CONVERSIONS, VOCAB, Recording, all_weights

CONVERTED = {
    Recording(**entry["recording"]).name: entry
    for entry in json.loads(gzip.decompress(CONVERSIONS.read_bytes()))
}
Kind = gguf.GGMLQuantizationType


def tokenizer_keys():
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *tiny.WORDS]
    unused = [f"[PAD{index}]" for index in range(len(pieces) + 2, VOCAB)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*pieces, *tiny.SPECIALS, *unused],
        "tokenizer.ggml.token_type": [1] * len(pieces) + [3, 3] + [5] * len(unused),
        "tokenizer.ggml.merges": ["o k"],
        "tokenizer.ggml.eos_token_id": len(pieces) + 1,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def write_gguf(path, name="llama: tied", kind="F32", changes=None, extra=None, **splitting):
    """Matrices whose rows hold whole blocks get the type `kind`. A change to None drops a key."""
    entry, path = CONVERTED[name], Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pool = all_weights(Recording(**entry["recording"]))
    keys = entry["metadata"] | tokenizer_keys() | (changes or {})
    writer = gguf.GGUFWriter(path, keys.pop("architecture", entry["architecture"]), **splitting)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for own, stored in entry["tensors"].items():
        values = stored["values"] if "values" in stored else pool[np.cumsum(stored["steps"])]
        values = np.array(values, np.float32).reshape(stored["shape"])
        is_matrix = own.endswith(".weight") and values.ndim > 1 and not values.shape[-1] % 32
        form = Kind[kind if is_matrix and "gate_inp" not in own else "F32"]
        writer.add_tensor(own, gguf.quantize(values, form), raw_dtype=form)
    for own, (data, form) in (extra or {}).items():
        writer.add_tensor(own, data, raw_dtype=Kind[form])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def add_to_store(store, name, weights, **layers):
    """Lay a model out as Ollama does. `name` is the manifest's path, and a layer is its text."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, data in {"model": Path(weights).read_bytes(), **layers}.items():
        data = data.encode() if isinstance(data, str) else data
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
