"""A checkpoint in a few kilobytes, with the answer that transformers gave for it."""

import gzip
import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCAB = 288
PROMPT = np.random.default_rng(0).integers(8, 256, 20).tolist()
REPLY_LENGTH = 6
FIXTURE = Path(__file__).parents[1] / "fixtures/transformers.json.gz"
CONVERSIONS = FIXTURE.with_name("gguf.json.gz")
ADAPTATIONS = FIXTURE.with_name("peft.json.gz")


@dataclass
class Recording:
    family: str
    setting: str
    config: dict
    shapes: dict[str, list[int]]  # of the tensors, under the names that transformers saves
    reply: list[int] = field(default_factory=list)  # greedy
    logprobs: list[float] = field(
        default_factory=list
    )  # of the prompt but its first, and the reply

    @property
    def name(self):
        return f"{self.family}: {self.setting}"

    def write_checkpoint(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        weights = {name: weight(name, shape) for name, shape in self.shapes.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write(path, recordings):
    Path(path).write_bytes(
        gzip.compress(json.dumps(list(map(asdict, recordings))).encode(), mtime=0)
    )


def read(path):
    return [Recording(**fields) for fields in json.loads(gzip.decompress(Path(path).read_bytes()))]


def write_adapter(folder, config, shapes, salt=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {name: 0.5 * weight(salt + name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def all_weights(recording):
    return np.concatenate([weight(*tensor).ravel() for tensor in recording.shapes.items()])


def weight(name, shape):
    """Make a tensor from its name, large enough that a wrong setting moves the logits.

    `RandomState` gives the same numbers in every release of numpy.
    """
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if "A_log" in name:
        values = -2 + 0.3 * values  # a slow decay, since a state that forgets hides faults
    elif "bias" in name:
        values = 0.2 * values
    elif len(shape) < 2:
        values = 1 + 0.2 * values
    else:
        values = values / np.sqrt(shape[-1])
    return np.asarray(values, np.float32)
