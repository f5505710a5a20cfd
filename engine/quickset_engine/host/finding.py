"""Finds the models to serve. The list is made at the start, so a request never names a path."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .. import encoders
from ..checkpoints import Checkpoint, library
from ..errors import LoadError
from ..loading import catalog
from ..loading.plan import download
from ..options import Options
from .encoder import EncoderModel
from .language import LanguageModel
from .served import Kind
from .sharing import Model

log = logging.getLogger(__name__)

ALL = "all"


def kind_of(folder: Path) -> Kind | None:
    return encoders.kind_of(folder) or ("language" if library.is_language_model(folder) else None)


def find_models(
    default: str, options: Options, offer: Sequence[str] = (), folders: Sequence[Path] = ()
) -> list[Model]:
    """Return the default model and then the others, downloading those that are named."""
    others = find_offered(options, offer, folders)
    is_encoder = encoders.kind_of(catalog.find(default, config_only=True).folder)
    found = catalog.find(default) if is_encoder else download(default, options)
    kind: Kind = encoders.kind_of(found.folder) or "language"  # its other files may yet say so
    served = LanguageModel if kind == "language" else EncoderModel
    return _distinct([served(found.name, default, found.folder, kind, options), *others])


def find_offered(options: Options, offer: Sequence[str], folders: Sequence[Path]) -> list[Model]:
    """Return the models of `--offer` and `--models-dir`."""
    models = [_named(name, options) for name in offer if name != ALL]
    for root in folders:
        if not root.is_dir():
            raise LoadError(f"{root} is not a folder; see --models-dir")
        if not (found := list(_under(root.resolve(), options))):
            log.warning("%s holds no model that can be served. GGUF files are left out", root)
        models += found
    for name in [repo.repo_id for repo in library.cached_repositories()] if ALL in offer else ():
        if (folder := library.downloaded(name)) and (kind := kind_of(folder)):
            models.append(_offered(name, name, folder, kind, options))
    return models


def _named(source: str, options: Options) -> Model:
    found = catalog.find(source)
    if not (kind := kind_of(found.folder)):
        raise LoadError(f"{source} is neither a language model nor an encoder that can be served")
    is_folder = found.folder == Path(source).expanduser()
    name = found.folder.absolute().name if is_folder else found.name
    return _offered(name, source, found.folder, kind, options)


def _under(root: Path, options: Options) -> Iterator[Model]:
    for folder in library.folders_under(root):
        if kind := kind_of(folder):
            name = root.name if folder == root else folder.relative_to(root).as_posix()
            yield _offered(name, str(folder), folder, kind, options)


def _offered(name: str, source: str, folder: Path, kind: Kind, options: Options) -> Model:
    """Options that were chosen for the default model hold for this one as far as they can."""
    if kind != "language":
        return EncoderModel(name, source, folder, kind, options)
    drafter = options.drafter if options.drafter in ("none", "lookup") else "auto"
    model = LanguageModel(name, source, folder, kind, replace(options, drafter=drafter))
    with suppress(LoadError, AttributeError, TypeError, ValueError):  # a load names the fault
        stored = Checkpoint(str(folder))
        model.context = min(stored.context, options.context or stored.context)
        quantize = None if stored.bits else options.quantize
        context = options.context and model.context
        model.options = replace(model.options, context=context, quantize=quantize)
    return model


def _distinct(models: Iterable[Model]) -> list[Model]:
    """Keep one model for each folder, and give no two the same name. Earlier ones win."""
    kept: dict[Path, Model] = {}
    for model in models:
        if any(model.name.lower() == other.name.lower() for other in kept.values()):
            model.name = str(model.folder)
        if (first := kept.setdefault(model.folder.resolve(), model)) is not model:
            first.aliases += model.aliases
    return list(kept.values())
