"""From what a user calls a model to a folder that holds all of it."""

import difflib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from .. import progress
from ..errors import LoadError, one_line
from .catalog import MODELS, repository

log = logging.getLogger(__name__)

WEIGHTS = "model*.safetensors"
FILES = ["*.json", WEIGHTS, f"*_Dense/{WEIGHTS}", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
OTHER_FORMATS = ["original/*", "onnx/*", "openvino/*"]
CACHE_ENTRY = re.compile(r"models--(.+?)--(.+)")
PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([^/]+/[^/?#]+).*")
SHARD = re.compile(r"(model.*-)(\d+)(-of-(\d+)\.safetensors)")
USE_SAFETENSORS = "Use a safetensors copy of the model, such as mlx-community's or the original"

_is_offline = ContextVar("is_offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Meanwhile, on this thread, what is not all here is an error and not a download."""
    before = _is_offline.set(True)
    try:
        yield
    finally:
        _is_offline.reset(before)


def locate(name: str, config_only: bool = False) -> tuple[str, Path]:
    """A model's full name and its folder. A repository that is not all here is downloaded."""
    path = Path(name).expanduser()
    entry = CACHE_ENTRY.fullmatch(path.name)
    if name and path.is_dir() and not (path / "snapshots").is_dir():
        folder = path
    elif entry and path.is_dir():
        name = "/".join(entry.groups())
        folder = _fetch(name, path.parent, _only_snapshot(path))
    elif name.lower().endswith(".gguf"):
        raise LoadError(f"{name} is a GGUF file, which MLX's models do not read. {USE_SAFETENSORS}")
    elif path.is_file():
        raise LoadError(f"{name} is not a folder. Give the folder that holds config.json")
    elif name.startswith(("/", ".", "~")):
        raise LoadError(f"{name} is not a folder")
    else:
        page = PAGE.fullmatch(name)
        name = "/".join(entry.groups()) if entry else page[1] if page else repository(name)
        folder = _fetch_config(name) if config_only and not _is_offline.get() else _fetch(name)
    if config_only and (folder / "config.json").is_file():
        return name, folder
    if problem := _problem(folder, name):
        raise LoadError(f"{name} {problem}")
    return name, folder


def _fetch(name: str, cache: Path | None = None, revision: str | None = None) -> Path:
    def snapshot(ignored: list[str], offline: bool, bars: Any = None) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=cache,
                allow_patterns=FILES,
                ignore_patterns=ignored,
                local_files_only=offline,
                tqdm_class=bars,
            )
        )

    partial = None
    with suppress(Exception):  # a complete copy in the cache needs no network
        try:
            if not _problem(folder := snapshot(["*/*"], offline=True), name):
                return folder
        except IncompleteSnapshotError as error:
            partial = Path(error.snapshot_path)
    if _is_offline.get():
        if partial and not _problem(partial, name):
            return partial
        raise LoadError(f"{name} is not downloaded; `quickset pull {name}` fetches it")
    log.info("Fetching %s from Hugging Face", name)
    try:
        with progress.downloading(name) as bars:
            return snapshot(OTHER_FORMATS, offline=False, bars=bars)
    except Exception as error:
        if not partial:
            raise LoadError(_cannot_fetch(name, error)) from error
        if problem := _problem(partial, name):
            raise LoadError(f"{name} {problem}, and Hugging Face cannot be reached") from error
        log.warning("Using the copy in the cache as it is. %s", one_line(error))
        return partial  # another tool chose its files


def cached_config(name: str) -> Path | None:
    """The folder in the Hugging Face cache that has a repository's config, if any has."""
    with suppress(HFValidationError):
        if isinstance(path := try_to_load_from_cache(name, "config.json"), str):
            return Path(path).parent
    return None


def _fetch_config(name: str) -> Path:
    try:
        return cached_config(name) or Path(hf_hub_download(name, "config.json")).parent
    except EntryNotFoundError as error:
        if isinstance(error, LocalEntryNotFoundError):
            raise LoadError(_cannot_fetch(name, error)) from error
        return _fetch(name)  # it is no model, and its other files say what it is
    except Exception as error:
        raise LoadError(_cannot_fetch(name, error)) from error


def _only_snapshot(entry: Path) -> str | None:
    """An entry that was fetched by its commit has no branch to go by."""
    snapshots = list(entry.glob("snapshots/*"))
    return snapshots[0].name if len(snapshots) == 1 else None


def _cannot_fetch(name: str, error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return f"{name} is gated: accept its terms at Hugging Face, and run `hf auth login`"
    hint = f". Did you mean {meant}?" if (meant := _misspelt(name)) else ""
    if "/" not in name or isinstance(error, HFValidationError | RepositoryNotFoundError):
        return f"{name!r} is neither a folder nor a Hugging Face repository that you can read{hint}"
    return f"{name} is not a folder, and cannot be downloaded: {one_line(error)}{hint}"


def _misspelt(name: str) -> str | None:
    """The catalog's name that this one nearly is."""
    known = {spelling.lower(): spelling for spelling in (*MODELS, *MODELS.values())}
    close = difflib.get_close_matches(name.lower(), known, 1, 0.9 if "/" in name else 0.6)
    return known[close[0]] if close and name.lower() not in known else None


def _problem(folder: Path, name: str) -> str | None:
    """Why the folder cannot be served, as words that follow its name."""
    weights = {path.name for path in folder.glob("*.safetensors") if path.is_file()}
    if (folder / "config.json").is_file() and weights:
        return f"lacks {missing[0]}" if (missing := _missing_shards(weights)) else None
    if (folder / "adapter_config.json").is_file():
        return (
            "is a LoRA adapter, not a whole model. Merge it into its base model, with"
            " `mlx_lm.fuse` or PEFT's `merge_and_unload`, and serve the result"
        )
    if any(folder.glob("*.gguf")) or "gguf" in Path(name).name.lower():
        return f"is in GGUF, which MLX's models do not read. {USE_SAFETENSORS}"
    if (folder / "config.json").is_file():
        return "has no weights that MLX can read. No safetensors file is in it"
    inner = sorted([*folder.glob("*/config.json"), *folder.glob("*/*/config.json")])
    hint = f". Did you mean {inner[0].parent}?" if inner else ""
    return f"is not a model: it has no config.json{hint}"


def _missing_shards(weights: set[str]) -> list[str]:
    """By their names, since a converted model often keeps the index of its original."""
    shards = [shard for name in weights if (shard := SHARD.fullmatch(name))]
    expected = {
        f"{shard[1]}{number:0{len(shard[2])}d}{shard[3]}"
        for shard in shards
        for number in range(1, int(shard[4]) + 1)
    }
    return sorted(expected - weights)
