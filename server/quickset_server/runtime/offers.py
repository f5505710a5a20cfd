"""Which models a request may name. The list is made at the start, so a name is never a path."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from quickset_engine import LoadError, Options
from quickset_engine.models import catalog, encoders, library, metadata
from quickset_engine.models.locating import locate
from quickset_engine.outline import refuse_before_download

from ..config import Config

log = logging.getLogger(__name__)

Kind = Literal["language", "embedding", "rerank"]
ALL = "all"


@dataclass(frozen=True)
class Offer:
    name: str  # in /v1/models, replies and metrics
    source: str  # what it is loaded from: a repository or a folder
    folder: Path
    kind: Kind = "language"

    @property
    def context(self) -> int | None:
        """As its config states it. A broken one shows when the model is loaded."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            return metadata.context(json.loads((self.folder / "config.json").read_bytes()))
        return None


def kind_of(folder: Path) -> Kind | None:
    return encoders.kind_of(folder) or ("language" if library.is_language_model(folder) else None)


def as_encoder(name: str, options: Options) -> Offer | None:
    if not encoders.kind_of(locate(name, config_only=True)[1]):  # its other files may yet say so
        refuse_before_download(name, options)
    source, folder = locate(name)
    kind = kind_of(folder)
    return Offer(source, source, folder, kind) if kind and kind != "language" else None


def find_offers(config: Config) -> list[Offer]:
    """Those besides the default. A repository that `--offer` names is downloaded now."""
    offers = [_named(name) for name in config.offer if name != ALL]
    for root in config.models_dirs:
        if not root.is_dir():
            raise LoadError(f"{root} is not a folder; see --models-dir")
        if not (found := list(_servable(_under(root)))):
            log.warning("%s holds no model that can be served. GGUF files are left out", root)
        offers += found
    return [*offers, *(_servable(_downloaded()) if ALL in config.offer else ())]


def distinct(offers: Iterable[Offer]) -> list[Offer]:
    """One for each folder, and no two with the same name. Earlier ones win."""
    kept: dict[Path, Offer] = {}
    for offer in offers:
        is_taken = any(offer.name.lower() == other.name.lower() for other in kept.values())
        name = str(offer.folder) if is_taken else offer.name
        kept.setdefault(offer.folder.resolve(), replace(offer, name=name))
    return list(kept.values())


def spellings(offers: Sequence[Offer], models: Sequence[Offer]) -> dict[str, str]:
    """The model for each name that a request may use, in lower case.

    Those are its name, with or without its owner, the catalog's short name and its source.
    """
    by_folder = {model.folder.resolve(): model.name for model in models}
    short = {repository: name for name, repository in catalog.MODELS.items()}
    names = {model.name.lower(): model.name for model in models}
    for offer in offers:
        for name in offer.name, offer.source, Path(offer.name).name, short.get(offer.name):
            if name:
                names.setdefault(name.lower(), by_folder[offer.folder.resolve()])
    return names


def _named(name: str) -> Offer:
    source, folder = locate(name)
    if not (kind := kind_of(folder)):
        raise LoadError(f"{name} is neither a language model nor an encoder that can be served")
    is_folder = folder == Path(source).expanduser()
    return Offer(folder.absolute().name if is_folder else source, source, folder, kind)


def _under(root: Path) -> Iterator[Offer]:
    for folder in library.folders_under(root := root.resolve()):
        name = root.name if folder == root else folder.relative_to(root).as_posix()
        yield Offer(name, str(folder), folder)


def _downloaded() -> Iterator[Offer]:
    for repo in library.cached_repositories():
        if folder := library.downloaded(repo.repo_id):
            yield Offer(repo.repo_id, repo.repo_id, folder)


def _servable(offers: Iterable[Offer]) -> Iterator[Offer]:
    return (replace(offer, kind=kind) for offer in offers if (kind := kind_of(offer.folder)))
