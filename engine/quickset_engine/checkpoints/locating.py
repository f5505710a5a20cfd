"""Finds the folder that holds a model, and downloads it from the hub if need be."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ..errors import LoadError, one_line
from . import weights
from .hub import CACHE_ENTRY, MAIN, NotFound, Repository

log = logging.getLogger(__name__)

WEIGHTS = "model*.safetensors"
USE_SAFETENSORS = "Use a safetensors copy of the model, such as mlx-community's or the original"

Wanted = Literal["nothing", "missing", "newest"]  # what may be downloaded
_wanted = ContextVar[Wanted]("wanted", default="missing")


def offline() -> AbstractContextManager[None]:
    """Within this block, and on this thread, a missing file is an error and not a download."""
    return _downloading("nothing")


def updating() -> AbstractContextManager[None]:
    """Within this block, and on this thread, the hub is asked for each model's newest commit."""
    return _downloading("newest")


@contextmanager
def _downloading(wanted: Wanted) -> Iterator[None]:
    before = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(before)


def locate(name: str, config_only: bool = False) -> tuple[str, Path]:
    """Return a model's full name and its folder, downloading a repository that is not all here."""
    path = Path(name).expanduser()
    if name and path.is_dir() and not (path / "snapshots").is_dir():
        folder = path
    elif CACHE_ENTRY.fullmatch(path.name) and path.is_dir():
        repository = replace(Repository.parse(path.name), cache=path.parent)
        name = repository.id
        folder = _fetch(replace(repository, revision=_sole_revision(path)), config_only)
    elif name.lower().endswith(".gguf"):
        raise LoadError(f"{name} is a GGUF file, which MLX's models do not read. {USE_SAFETENSORS}")
    elif path.is_file():
        raise LoadError(f"{name} is not a folder. Give the folder that holds config.json")
    elif name.startswith(("/", ".", "~")):
        raise LoadError(f"{name} is not a folder")
    else:
        repository = Repository.parse(name)
        name, folder = str(repository), _fetch(repository, config_only)
    if config_only and (folder / "config.json").is_file():
        return name, folder
    if problem := _problem(folder, name):
        raise LoadError(f"{name} {problem}")
    return name, folder


def _fetch(repository: Repository, config_only: bool) -> Path:
    """Return a repository's folder. A copy that has all that is needed takes no network."""
    wanted, (cached, lacks_files) = _wanted.get(), repository.cached()
    whole = cached if cached and is_whole(cached) else None
    usable = cached if config_only and cached and (cached / "config.json").is_file() else whole
    if usable and wanted != "newest" and (config_only or wanted == "nothing" or not lacks_files):
        return usable
    if wanted == "nothing":
        raise LoadError(f"{repository} is not downloaded; `quickset pull {repository}` fetches it")
    try:
        if whole and wanted == "missing":
            return repository.fetch(whole.name)  # another tool chose its files
        commit = repository.newest_commit()
    except LoadError as error:
        if usable:
            log.warning("Using the copy in the cache as it is. %s", one_line(error))
            return usable
        if cached and isinstance(error, NotFound):
            problem = _problem(cached, repository.id)
            raise LoadError(f"{repository} {problem}. {error}") from error
        raise
    if not (config_only or (whole and whole.name == commit)):
        log.info("Fetching %s from Hugging Face", repository)
    folder = repository.fetch(commit, config_only)
    # An update takes effect when it is whole, so that one that stops leaves a model that works.
    if folder.is_dir() and (not cached or is_whole(folder)):
        repository.point_to(commit)
    if is_whole(folder):
        repository.discard_remains()
    return folder


def _sole_revision(entry: Path) -> str:
    """Return the commit of a cache entry that has only one, and no main branch."""
    snapshots = list(entry.glob("snapshots/*"))
    has_main = (entry / "refs" / MAIN).is_file()
    return snapshots[0].name if len(snapshots) == 1 and not has_main else MAIN


def is_whole(folder: Path) -> bool:
    return not _problem(folder, "")


def _problem(folder: Path, name: str) -> str | None:
    """Say why the folder cannot be served, in words that follow its name."""
    has_config = (folder / "config.json").is_file()
    if has_config and weights.weight_files(folder):
        return weights.problem(folder)
    if (folder / "adapter_config.json").is_file():
        return (
            "is a LoRA adapter, not a whole model. Merge it into its base model, with"
            " `mlx_lm.fuse` or PEFT's `merge_and_unload`, and serve the result"
        )
    if any(folder.glob("*.gguf")) or "gguf" in Path(name).name.lower():
        return f"is in GGUF, which MLX's models do not read. {USE_SAFETENSORS}"
    if has_config:
        return weights.problem(folder)
    inner = sorted([*folder.glob("*/config.json"), *folder.glob("*/*/config.json")])
    hint = f". Did you mean {inner[0].parent}?" if inner else ""
    return f"is not a model: it has no config.json{hint}"
