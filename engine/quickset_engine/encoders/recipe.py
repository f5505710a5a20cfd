"""Reads an encoder's prompts and pooling from the files that sentence-transformers saves."""

import json
from pathlib import Path
from typing import Any, Literal

Kind = Literal["embedding", "rerank"]

ROBERTAS = "xlm-roberta", "roberta", "camembert"
BERTS = "bert", *ROBERTAS
# The older form of a pooling config has a flag for each mode. Vectors are joined in this order.
POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def kind_of(folder: Path) -> Kind | None:
    """Tell an encoder's kind from its files. Anything else has none."""
    try:
        config = _read(folder / "config.json")
        family, modules = config["model_type"], dict(_modules(folder))
        is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if family in BERTS:
        return "rerank" if is_classifier else "embedding"
    if family != "qwen3":
        return None
    # A converted Qwen3 encoder has the very files of a chat model. Only its name tells.
    name = (folder.parent.parent if folder.parent.name == "snapshots" else folder).name.lower()
    if is_classifier or "LogitScore" in modules or "qwen3-reranker" in name:
        return "rerank"
    return "embedding" if "Pooling" in modules or "qwen3-embedding" in name else None


class Recipe:
    def __init__(self, folder: Path, kind: Kind, is_causal: bool) -> None:
        inputs = _read(folder / "sentence_bert_config.json")
        self.max_tokens: int | None = inputs.get("max_seq_length")
        self.lowers = bool(inputs.get("do_lower_case"))
        settings = _read(folder / "config_sentence_transformers.json")
        self.prompts: dict[str, str] = settings.get("prompts") or {}
        self.default_prompt = self.prompts.get(settings.get("default_prompt_name"), "")

        self.pooling = ["lasttoken" if is_causal else "cls" if kind == "rerank" else "mean"]
        self.pools_prompt = True
        self.answers: list[int] = []  # a causal reranker's tokens for yes, and for no
        # What follows the pooling: "Dense" or "Normalize", with its folder and its config.
        self.stages: list[tuple[str, Path, dict[str, Any]]] = []
        for name, path in _modules(folder):
            config = _read(path / "config.json")
            if name == "Pooling" and config:  # a converted model may have lost its subfolders
                self.pooling = _pooling(config)
                self.pools_prompt = config.get("include_prompt", True)
            elif name == "Pooling" and not is_causal:
                raise ValueError(f"{path.name}/config.json, which says how to pool, is missing")
            elif name == "LogitScore":
                answers = config.get("true_token_id"), config.get("false_token_id")
                self.answers = [token for token in answers if token is not None]
            elif name in ("Dense", "Normalize"):
                self.stages.append((name, path, config))
            elif name not in ("Transformer", "Pooling"):
                raise ValueError(f"its {name} module is not supported")
        if is_causal and self.pooling != ["lasttoken"]:
            raise ValueError("a causal model must pool its last token")


def _pooling(config: dict[str, Any]) -> list[str]:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _modules(folder: Path) -> list[tuple[str, Path]]:
    listed = _read(folder / "modules.json")
    return [(module["type"].rpartition(".")[2], folder / module["path"]) for module in listed]


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
