"""Finds the folder or the GGUF file that holds a model, and downloads it if need be."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ..errors import LoadError, one_line
from . import weights
from .gguf import names, ollama
from .hub import CACHE_ENTRY, MAIN, NotFound, Repository, is_header_only

log = logging.getLogger(__name__)

WEIGHTS = "model*.safetensors"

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
    """Return a model's full name and its place, downloading a repository that is not all here."""
    path = Path(name).expanduser()
    if name and path.is_dir() and not (path / "snapshots").is_dir():
        found = path if (path / "config.json").is_file() else _sole_gguf(path) or path
    elif CACHE_ENTRY.fullmatch(path.name) and path.is_dir():
        repository = replace(Repository.parse(path.name), cache=path.parent)
        name = repository.id
        found = _fetch(replace(repository, revision=_sole_revision(path)), config_only)
    elif manifest := path if ollama.is_manifest(path) else ollama.find(name):
        return ollama.name_of(manifest), manifest
    elif path.is_file():
        if not names.is_gguf(name) and path.suffix:  # a blob of a store has no suffix
            raise LoadError(f"{name} is not a folder. Give the folder that holds config.json")
        return name, path.with_name(names.parts(path.name)[0])
    elif name.startswith(("/", ".", "~")) or (names.is_gguf(name) and ":" not in name):
        raise LoadError(f"{name} is not a {'file' if names.is_gguf(name) else 'folder'}")
    else:
        repository = Repository.parse(name)
        found = _fetch(repository, config_only)
        if found.is_file():
            repository = replace(repository, tag=repository.tag or names.tag(found.name))
        name = str(repository)
    if (
        found.is_file()
        or weights.is_adapter(found)
        or (config_only and (found / "config.json").is_file())
    ):
        return name, found
    if problem := _problem(found):
        raise LoadError(f"{name} {problem}")
    return name, found


def _sole_gguf(folder: Path) -> Path | None:
    found = names.models(path.name for path in folder.iterdir())
    if found[1:]:
        raise LoadError(f"{folder} holds several GGUF files. Name one, such as {folder / found[0]}")
    return folder / found[0] if found else None


def _fetch(repository: Repository, config_only: bool) -> Path:
    """Return a repository's folder or file. A copy that has all that is needed takes no network."""
    wanted, (cached, lacks_files) = _wanted.get(), repository.cached()
    whole = cached if cached and _has_all(cached) else None
    usable = cached if config_only and cached and (cached / "config.json").is_file() else whole
    if (file := repository.cached_gguf()) or repository.tag:
        usable, whole, lacks_files = file, None, False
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
        if cached and isinstance(error, NotFound) and not repository.tag:
            raise LoadError(f"{repository} {_problem(cached)}. {error}") from error
        raise
    if not (config_only or (whole and whole.name == commit)):
        log.info("Fetching %s from Hugging Face", repository)
    found = repository.fetch(commit, config_only)
    # An update takes effect when it is whole, so that one that stops leaves a model that works.
    if found.is_file():
        if not is_header_only(found) and not (cached and is_whole(cached)):
            repository.point_to(commit)
    elif found.is_dir() and (not cached or _has_all(found)):
        repository.point_to(commit)
    if found.is_dir() and is_whole(found):
        repository.discard_remains()
    return found


def _sole_revision(entry: Path) -> str:
    """Return the commit of a cache entry that has only one, and no main branch."""
    snapshots = list(entry.glob("snapshots/*"))
    has_main = (entry / "refs" / MAIN).is_file()
    return snapshots[0].name if len(snapshots) == 1 and not has_main else MAIN


def _has_all(folder: Path) -> bool:
    has_pairs = any((folder / name).is_file() for name in weights.ADAPTER_FILES)
    return is_whole(folder) or (has_pairs and weights.is_adapter(folder))


def is_whole(folder: Path) -> bool:
    return not _problem(folder)


def _problem(folder: Path) -> str | None:
    """Say why the folder cannot be served, in words that follow its name."""
    has_config = (folder / "config.json").is_file()
    if has_config and weights.weight_files(folder):
        return weights.problem(folder)
    if has_config:
        return weights.problem(folder)
    inner = sorted([*folder.glob("*/config.json"), *folder.glob("*/*/config.json")])
    hint = f". Did you mean {inner[0].parent}?" if inner else ""
    return f"is not a model: it has no config.json{hint}"
