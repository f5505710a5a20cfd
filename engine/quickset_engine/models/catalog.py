"""Models with a short name, and the drafters that were published for them."""

import platform
import re
import sys
from typing import NamedTuple

# By base model, so that any copy or quantisation that keeps the name finds its drafter.
PAIRS = {
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen3-4B": "deepseek-ai/dspark_qwen3_4b_block7",
    "Qwen3-8B": "deepseek-ai/dspark_qwen3_8b_block7",
    "Qwen3.5-4B": "z-lab/Qwen3.5-4B-DFlash",
    "Qwen3.6-35B-A3B": "incoai/Qwen3.6-35B-A3B-DFlash2",
    "Qwen3.8-27B": "incoai/Qwen3.8-27B-DFlash2",
    "Nemotron-3.5-Lightning": "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4-DSpark",
    "Nemotron-3.5-Bolt": "nvidia/NVIDIA-Nemotron-3.5-Bolt-74B-A9B-24GB-LiLiCorr",
    "Nemotron-3.5-Super": "nvidia/NVIDIA-Nemotron-3.5-Super-VL-120B-A12B-NVFP4-LiLiCorr",
}

MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "qwen3-4b": "mlx-community/Qwen3-4B-4bit",
    "qwen3-8b": "mlx-community/Qwen3-8B-4bit",
    "qwen3.5-4b": "mlx-community/Qwen3.5-4B-4bit",
    "qwen3.6-35b-a3b": "mlx-community/Qwen3.6-35B-A3B-4bit",
    "qwen3.8-27b": "mlx-community/Qwen3.8-27B-4bit",
    "nemotron-3.5-lightning": "mlx-community/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-4bit",
}


class Size(NamedTuple):
    """Of a repository's weights."""

    nbytes: float
    is_measured: bool = False


def _four_bit(billions: float) -> Size:
    """From the parameters in the model's name, at 4 bits each and 32 more for each 64."""
    return Size(billions * 1e9 * 4.5 / 8)


def _sixteen_bit(billions: float) -> Size:
    """From the parameters that the drafter's config implies."""
    return Size(billions * 1e9 * 2)


SIZES = {
    MODELS["smollm2-135m"]: Size(269_060_552, is_measured=True),
    MODELS["smollm2-360m"]: Size(723_674_912, is_measured=True),
    MODELS["smollm2-1.7b"]: Size(3_422_777_952, is_measured=True),
    MODELS["qwen3-4b"]: _four_bit(4),
    MODELS["qwen3-8b"]: _four_bit(8),
    MODELS["qwen3.5-4b"]: _four_bit(4),
    MODELS["qwen3.6-35b-a3b"]: _four_bit(35),
    MODELS["qwen3.8-27b"]: _four_bit(27),
    MODELS["nemotron-3.5-lightning"]: _four_bit(30),
    PAIRS["Qwen3-4B"]: _sixteen_bit(1.39),
    PAIRS["Qwen3-8B"]: _sixteen_bit(2.37),
    PAIRS["Qwen3.5-4B"]: _sixteen_bit(0.63),
    PAIRS["Qwen3.6-35B-A3B"]: _sixteen_bit(0.53),
}


def default_model(system: str, machine: str) -> str:
    return MODELS["qwen3.5-4b" if (system, machine) == ("darwin", "arm64") else "smollm2-1.7b"]


DEFAULT_MODEL = default_model(sys.platform, platform.machine())


def repository(name: str) -> str:
    """What a short name stands for. Any other name stands for itself."""
    return MODELS.get(name.lower(), name)


def drafter_for(model: str) -> str | None:
    for base, drafter in PAIRS.items():
        if re.search(rf"{re.escape(base)}(?![a-z0-9])", repository(model), re.IGNORECASE):
            return drafter
    return None
