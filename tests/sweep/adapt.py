"""Has PEFT save and run LoRA adapters on tiny checkpoints, and records what it answers.

    cd tests && python -m sweep.adapt

It needs torch and peft.
"""

import gzip
import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from .record import EAGER, answer, record
from .recording import ADAPTATIONS, write_adapter

CASES = {
    "all layers": ("llama", {"target_modules": "all-linear", "r": 8, "lora_alpha": 4}),
    "rsLoRA": ("qwen3", {"r": 4, "lora_alpha": 2, "use_rslora": True}),
    "patterns": (
        "gemma3_text",
        {
            "target_modules": ["k_proj", "o_proj", "down_proj"],
            "layers_to_transform": [1],
            "rank_pattern": {"o_proj": 3},
            "alpha_pattern": {"layers.1.mlp.down_proj": 20},
        },
    ),
    "joined projections": ("phi3", {"target_modules": "all-linear"}),
    "recurrent layers": ("qwen3_5_text", {"target_modules": "all-linear", "lora_alpha": 4}),
}


def adapt(family, settings, folder):
    recording, saved = record(family, "as saved", {}, folder / "base"), folder / "adapter"

    def base():
        return AutoModelForCausalLM.from_pretrained(folder / "base", **EAGER)

    get_peft_model(base(), LoraConfig(task_type="CAUSAL_LM", **settings)).save_pretrained(saved)
    config = json.loads((saved / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = None
    tensors = load_file(saved / "adapter_model.safetensors")
    write_adapter(saved, config, shapes := {name: t.shape for name, t in tensors.items()})
    recording.reply = []
    answer(PeftModel.from_pretrained(base(), saved), recording)
    return {"recording": asdict(recording), "config": config, "shapes": shapes}


if __name__ == "__main__":
    adaptations = {}
    for name, case in CASES.items():
        with TemporaryDirectory() as folder:
            adaptations[name] = adapt(*case, Path(folder))
    ADAPTATIONS.write_bytes(gzip.compress(json.dumps(adaptations).encode(), mtime=0))
