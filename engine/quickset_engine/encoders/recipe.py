"""Reads an encoder's prompts and pooling from the files that sentence-transformers saves."""

import json
from pathlib import Path
from typing import Any, Literal

Kind = Literal["embedding", "rerank"]

QWEN3_EMBEDDER, QWEN3_RERANKER = "qwen3-embedding", "qwen3-reranker"
# The older form of a pooling config has a flag for each mode. Vectors are joined in this order.
POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class MissingFile(ValueError):
    """A file is absent without which the vectors would be a guess."""


class Recipe:
    def __init__(self, folder: Path, kind: Kind, is_causal: bool) -> None:
        inputs = read_json(min(folder.glob("sentence_*_config.json"), default=folder))
        self.max_tokens: int | None = inputs.get("max_seq_length")
        self.lowers = bool(inputs.get("do_lower_case"))
        settings = read_json(folder / "config_sentence_transformers.json")
        self.prompts: dict[str, str] = settings.get("prompts") or {}
        self.default_prompt = self.prompts.get(settings.get("default_prompt_name"), "")

        # An embedder's files must state its pooling, unless its name does.
        is_known = kind == "rerank" or (is_causal and QWEN3_EMBEDDER in title_of(folder))
        self.pooling = ["lasttoken" if is_causal else "cls"] if is_known else []
        self.pools_prompt = True
        self.answers: list[int] = []  # a causal reranker's tokens for yes, and for no
        # What follows the pooling: "Dense" or "Normalize", with its folder and its config.
        self.stages: list[tuple[str, Path, dict[str, Any]]] = []
        for name, path in modules_in(folder):
            config = read_json(path / "config.json")
            if name == "Pooling" and config:  # a converted model may have lost its subfolders
                self.pooling = _pooling(config)
                self.pools_prompt = config.get("include_prompt", True)
            elif name == "Dense" and not config:
                raise MissingFile(f"{path.name}/config.json, which describes a layer, is missing")
            elif name == "LogitScore":
                answers = config.get("true_token_id"), config.get("false_token_id")
                self.answers = [token for token in answers if token is not None]
            elif name in ("Dense", "Normalize"):
                self.stages.append((name, path, config))
            elif name not in ("Transformer", "Pooling"):
                raise ValueError(f"its {name} module is not supported")
        if not self.pooling:
            listed = [path.name for name, path in modules_in(folder) if name == "Pooling"]
            file = f"{listed[0]}/config.json" if listed else "modules.json"
            raise MissingFile(f"{file}, which says how to pool, is missing")
        if is_causal and self.pooling != ["lasttoken"]:
            raise ValueError("a causal model must pool its last token")


def _pooling(config: dict[str, Any]) -> list[str]:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def title_of(folder: Path) -> str:
    """Return the name of the model's folder, or of its repository in the cache, in lower case."""
    folder = folder.absolute()
    return (folder.parent.parent if folder.parent.name == "snapshots" else folder).name.lower()


def modules_in(folder: Path) -> list[tuple[str, Path]]:
    """Return the class name and the folder of each module, in the order in which they run."""
    listed = read_json(folder / "modules.json")
    return [(module["type"].rpartition(".")[2], folder / module["path"]) for module in listed]


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
