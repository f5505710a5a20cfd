"""Decides which of a checkpoint's files hold its weights, since earlier saves often lie beside."""

import json
import logging
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

log = logging.getLogger(__name__)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"(model.*-)(\d+)(-of-(\d+)\.safetensors)")
NOT_THE_MODEL = ".", "adapter", "consolidated"  # macOS's metadata, PEFT's, and Mistral's format
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = "adapter_model.safetensors", "adapters.safetensors"  # PEFT's, and mlx-lm's
LFS_POINTER = b"version https://git-lfs"


def weight_files(folder: Path) -> list[Path]:
    """Return the files to load. No tensor is in two of them."""
    present = _present(folder)
    files = [folder / name for name in wanted(present, folder) if name in present]
    if files == [folder / SINGLE] and set() < _indexed(folder) <= set(present) - {SINGLE}:
        _warn_of_two_saves(folder)
    for path in (folder / name for name in present if is_extra(name)):
        if path not in files:
            with suppress(SafetensorError):
                if _tensors(path).isdisjoint(name for file in files for name in _tensors(file)):
                    files.append(path)
    return files


def wanted(present: Collection[str], folder: Path) -> list[str]:
    """Name the files of the model's save, missing ones included, given those that are present.

    As in transformers, a single file comes first, and then the index in `folder`. An index that
    names none of the files is ignored, because a converted model often keeps that of its original.
    """
    indexed = _indexed(folder)
    if SINGLE in present and SINGLE not in indexed:
        return [SINGLE]
    if not indexed.isdisjoint(present):
        return sorted(indexed)
    shards = {
        f"{shard[1]}{number:0{len(shard[2])}d}{shard[3]}"
        for shard in filter(None, map(SHARD.fullmatch, present))
        for number in range(1, int(shard[4]) + 1)
    }
    return sorted(shards or (name for name in present if not name.startswith(NOT_THE_MODEL)))


def is_adapter(folder: Path) -> bool:
    """A folder that also holds the merged model counts as that."""
    return (folder / ADAPTER_CONFIG).is_file() and not weight_files(folder)


def is_extra(name: str) -> bool:
    """Say whether a file may hold a part that the index leaves out, such as a vision tower."""
    return name.startswith("model") and not SHARD.fullmatch(name)


def problem(folder: Path) -> str | None:
    """Say why the weights cannot be read, in words that follow the model's name."""
    present = _present(folder)
    if not (names := wanted(present, folder)):
        return "has no weights that MLX can read. No safetensors file is in it"
    counts = {shard[4] for shard in map(SHARD.fullmatch, names) if shard}
    if len(counts) > 1 and names != sorted(_indexed(folder)):
        return f"has shards of several saves, and no {INDEX} that says which. Remove the old ones"
    for name in names:
        if name not in present:
            return f"lacks {name}"
        with suppress(OSError), (folder / name).open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                return f"has a Git LFS pointer in place of {name}. Run `git lfs pull` in its folder"
    return None


@cache
def _warn_of_two_saves(folder: Path) -> None:
    log.warning("%s has two saves. Using %s, as transformers does, not the shards", folder, SINGLE)


def _present(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*.safetensors") if path.is_file())


def _indexed(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return set(map(str, json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    return set()


def _tensors(path: Path) -> set[str]:
    with safe_open(path, "numpy") as file:
        return set(file.keys())
