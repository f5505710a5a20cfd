"""Finds the folder that holds a model, and downloads it from the hub if need be."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, parse_hf_uri, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfUriError,
    HFValidationError,
    IncompleteSnapshotError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from .. import progress
from ..errors import LoadError, one_line

log = logging.getLogger(__name__)

WEIGHTS = "model*.safetensors"
FILES = ["*.json", WEIGHTS, f"*_Dense/{WEIGHTS}", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
OTHER_FORMATS = ["original/*", "onnx/*", "openvino/*"]
CACHE_ENTRY = re.compile(r"models--(.+?)--(.+)")
SHARD = re.compile(r"(model.*-)(\d+)(-of-(\d+)\.safetensors)")
USE_SAFETENSORS = "Use a safetensors copy of the model, such as mlx-community's or the original"

_is_offline = ContextVar("is_offline", default=False)


class NotFound(LoadError):
    """A name is no folder, and no repository that can be downloaded."""


@contextmanager
def offline() -> Iterator[None]:
    """Within this block, and on this thread, a missing file is an error and not a download."""
    before = _is_offline.set(True)
    try:
        yield
    finally:
        _is_offline.reset(before)


def locate(name: str, config_only: bool = False) -> tuple[str, Path]:
    """Return a model's full name and its folder, downloading a repository that is not all here."""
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
        name = "/".join(entry.groups()) if entry else name
        with suppress(HfUriError):
            name = parse_hf_uri(name).id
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
    with suppress(OSError, HFValidationError):  # a complete copy in the cache needs no network
        try:
            if is_whole(folder := snapshot(["*/*"], offline=True)):
                return folder
        except IncompleteSnapshotError as error:
            partial = Path(error.snapshot_path)
    if _is_offline.get():
        if partial and is_whole(partial):
            return partial
        raise LoadError(f"{name} is not downloaded; `quickset pull {name}` fetches it")
    log.info("Fetching %s from Hugging Face", name)
    try:
        with _downloading(name), progress.downloading(name) as bars:
            return snapshot(OTHER_FORMATS, offline=False, bars=bars)
    except LoadError as error:
        if not partial:
            raise
        if problem := _problem(partial, name):
            raise LoadError(f"{name} {problem}, and Hugging Face cannot be reached") from error
        log.warning("Using the copy in the cache as it is. %s", one_line(error))
        return partial  # another tool chose its files


def cached_config(name: str) -> Path | None:
    """Return the folder in the Hugging Face cache that has a repository's config, if any has."""
    with suppress(HFValidationError):
        if isinstance(path := try_to_load_from_cache(name, "config.json"), str):
            return Path(path).parent
    return None


def _fetch_config(name: str) -> Path:
    with _downloading(name), suppress(RemoteEntryNotFoundError):
        return cached_config(name) or Path(hf_hub_download(name, "config.json")).parent
    return _fetch(name)  # it is no model, and its other files say what it is


def _only_snapshot(entry: Path) -> str | None:
    """Return the revision of a cache entry that was fetched by its commit, and has no branch."""
    snapshots = list(entry.glob("snapshots/*"))
    return snapshots[0].name if len(snapshots) == 1 else None


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        advice = "accept its terms at Hugging Face, and run `hf auth login`"
        raise LoadError(f"{name} is gated: {advice}") from error
    except LoadError:
        raise
    except Exception as error:  # the hub passes on those of its HTTP and Xet clients
        if "/" not in name or isinstance(error, HFValidationError | RepositoryNotFoundError):
            problem = f"{name!r} is neither a folder nor a Hugging Face repository you can read"
        else:
            problem = f"{name} is not a folder, and cannot be downloaded: {one_line(error)}"
        raise NotFound(problem) from error


def is_whole(folder: Path) -> bool:
    return not _problem(folder, "")


def _problem(folder: Path, name: str) -> str | None:
    """Say why the folder cannot be served, in words that follow its name."""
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
    """Go by the files' names, since a converted model often keeps the index of its original."""
    shards = [shard for name in weights if (shard := SHARD.fullmatch(name))]
    expected = {
        f"{shard[1]}{number:0{len(shard[2])}d}{shard[3]}"
        for shard in shards
        for number in range(1, int(shard[4]) + 1)
    }
    return sorted(expected - weights)
