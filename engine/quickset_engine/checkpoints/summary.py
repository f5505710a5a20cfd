"""The few facts about a checkpoint that a list of models shows."""

import math
from dataclasses import dataclass

from gguf import LlamaFileType

from . import metadata
from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint

FLOATS = {"float32": "F32", "float16": "F16"}


@dataclass(frozen=True)
class Summary:
    format: str
    family: str
    quantisation: str
    parameters: int  # of safetensors, an estimate from their size
    nbytes: int
    context: int
    width: int

    @staticmethod
    def of(stored: Checkpoint) -> "Summary":
        config, nbytes = stored.text_config, stored.weight_bytes
        sizes = nbytes, stored.context, metadata.size(config, "width")
        if isinstance(stored, GgufCheckpoint):
            kinds = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
            kind = kinds.get(stored.metadata.get("general.file_type", -1), stored.main_type)
            count = sum(math.prod(tensor.shape) for tensor in stored.tensors.values())
            return Summary("gguf", stored.metadata["general.architecture"], kind, count, *sizes)
        kind = FLOATS.get(config.get("dtype") or config.get("torch_dtype", ""), "BF16")
        bits = stored.bits + 0.5 if stored.bits else int(kind[-2:])
        kind = f"Q{stored.bits}" if stored.bits else kind
        return Summary(
            "safetensors", stored.config["model_type"], kind, int(8 * nbytes / bits), *sizes
        )
