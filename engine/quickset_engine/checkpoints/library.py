"""Lists the models that are on this machine: in the Hugging Face cache, or under a folder."""

import importlib.util
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from huggingface_hub import CachedRepoInfo, HFCacheInfo, constants, scan_cache_dir
from huggingface_hub.errors import CacheNotFound
from mlx_lm.utils import MODEL_REMAPPING

from ..errors import LoadError
from .locating import cached_config, is_whole, locate, offline

DEPTH = 2  # LM Studio keeps a model in PUBLISHER/NAME
TOKENIZERS = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"


def cached_repositories() -> list[CachedRepoInfo]:
    """List the cached models, whole or not, whichever program fetched them."""
    try:
        found = [repo for repo in _scan().repos if repo.repo_type == "model"]
    except CacheNotFound:
        return []
    return sorted(found, key=lambda repo: repo.repo_id.lower())


def delete(repo: CachedRepoInfo) -> None:
    """Delete one repository. A copy under another name has the same commits, and must stay."""
    alone = replace(_scan(), repos=frozenset([repo]))
    alone.delete_revisions(*(revision.commit_hash for revision in repo.revisions)).execute()
    if repo.repo_path.exists():
        raise LoadError(f"{repo.repo_path} could not be deleted")


def _scan() -> HFCacheInfo:
    return scan_cache_dir(constants.HF_HUB_CACHE)  # its default is fixed at import


def downloaded(name: str) -> Path | None:
    """Return a repository's folder, if its config and weights are all here."""
    try:
        with offline():
            return locate(name)[1]
    except LoadError:
        return None


def has_config(name: str) -> bool:
    return cached_config(name) is not None


def folders_under(root: Path, depth: int = DEPTH) -> Iterator[Path]:
    """Yield the folders with a config and weights, the root included."""
    if (root / "config.json").is_file():
        yield from [root] if is_whole(root) else []
    elif depth:
        for inner in sorted(root.glob("[!.]*/")):
            yield from folders_under(inner, depth - 1)


def is_language_model(folder: Path) -> bool:
    """Say whether mlx-lm has code for it and it writes text alone, as a drafter cannot."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        kind = MODEL_REMAPPING.get(config["model_type"], config["model_type"])
        has_code = kind.isidentifier() and importlib.util.find_spec(f"mlx_lm.models.{kind}")
        names = " ".join(config.get("architectures") or ()).lower()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
    is_drafter = any(word in names for word in ("draft", "eagle", "assistant", "dspark"))
    has_tokenizer = any((folder / name).is_file() for name in TOKENIZERS)
    return bool(has_code) and has_tokenizer and not is_drafter
