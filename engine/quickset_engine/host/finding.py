"""Finds the models to serve. The list is made at the start, so a request never names a path."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from .. import encoders
from ..checkpoints import Checkpoint, library, open_checkpoint
from ..errors import LoadError
from ..loading import catalog
from ..loading.plan import LoadPlan, download
from ..options import Options
from .encoder import EncoderModel
from .language import LanguageModel
from .served import Kind
from .sharing import Model

log = logging.getLogger(__name__)

ALL = "all"


def kind_of(checkpoint: Checkpoint) -> Kind:
    """Say what a checkpoint is served as, or raise a `LoadError` that says why it cannot be.

    The weights need not be here, and their size is no reason.
    """
    if kind := encoders.kind_of(checkpoint):
        return kind
    name = checkpoint.name
    if library.is_drafter(checkpoint):
        raise LoadError(f"{name} is a drafter: neither a language model nor an encoder")
    try:
        LoadPlan.alone(checkpoint.without_weights(), Options())
    except LoadError:
        LoadPlan.alone(checkpoint, Options())  # the weights' headers have the last word
    if checkpoint.is_whole and not library.has_tokenizer(checkpoint):
        raise LoadError(f"{name} has no tokenizer: it is neither a language model nor an encoder")
    return "language"


def find_models(
    default: str, options: Options, offer: Sequence[str] = (), folders: Sequence[Path] = ()
) -> list[Model]:
    """Return the default model and then the others, downloading those that are named."""
    others = find_offered(options, offer, folders)
    is_encoder = encoders.kind_of(_described(default))
    found = catalog.find(default) if is_encoder else download(default, options)
    kind: Kind = encoders.kind_of(found) or "language"  # its other files may yet say so
    served = LanguageModel if kind == "language" else EncoderModel
    return _distinct([served(found.name, default, found.path, kind, options), *others])


def find_offered(options: Options, offer: Sequence[str], folders: Sequence[Path]) -> list[Model]:
    """Return the models of `--offer` and `--models-dir`."""
    models = [_named(name, options) for name in offer if name != ALL]
    for root in folders:
        if not root.is_dir():
            raise LoadError(f"{root} is not a folder; see --models-dir")
        if not (found := list(_under(root.resolve(), options))):
            log.warning("%s holds no model that can be served. GGUF files are left out", root)
        models += found
    for entry in library.entries() if ALL in offer else ():
        for cached in entry.models():
            with _left_out_if_refused():
                kind = kind_of(cached)
                models.append(_offered(cached.name, cached.name, cached.path, kind, options))
    return models


def _described(source: str) -> Checkpoint:
    """Open a checkpoint with the files that tell its kind, and download no weights."""
    found = catalog.find(source, config_only=True)
    try:
        encoders.kind_of(found)
    except encoders.Incomplete:  # transformers alone does not download an embedder's pooling
        library.complete(found)
    return found


def _named(source: str, options: Options) -> Model:
    if not (found := _described(source)).is_whole:
        kind_of(found)  # a refusal comes before the download
    found = catalog.find(source)
    is_folder = found.path == Path(source).expanduser()
    name = found.path.absolute().name if is_folder else found.name
    return _offered(name, source, found.path, kind_of(found), options)


def _under(root: Path, options: Options) -> Iterator[Model]:
    for name, path in library.models_under(root).items():
        with _left_out_if_refused():
            yield _offered(name, str(path), path, kind_of(open_checkpoint(str(path))), options)


@contextmanager
def _left_out_if_refused() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        log.info("Not offered: %s", error)


def _offered(name: str, source: str, folder: Path, kind: Kind, options: Options) -> Model:
    """Options that were chosen for the default model hold for this one as far as they can."""
    if kind != "language":
        return EncoderModel(name, source, folder, kind, options)
    drafter = options.drafter if options.drafter in ("none", "lookup") else "auto"
    model = LanguageModel(name, source, folder, kind, replace(options, drafter=drafter))
    with suppress(LoadError, AttributeError, TypeError, ValueError):  # a load names the fault
        stored = open_checkpoint(str(folder))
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
            model.name = str(model.path)
        if (first := kept.setdefault(model.path.resolve(), model)) is not model:
            first.aliases += model.aliases
    for model in kept.values():  # a revision is named only to tell it from another
        repository = model.name.partition("@")[0]
        is_alone = sum(m.name.partition("@")[0] == repository for m in kept.values()) == 1
        if is_alone and repository != model.name and not Path(model.source).expanduser().is_dir():
            model.name = repository
            model.aliases.insert(0, repository)
    return list(kept.values())
