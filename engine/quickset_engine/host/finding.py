"""Finds the models to serve, in places that the user has named. A request never names a path."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from .. import encoders
from ..checkpoints import Checkpoint, IsAdapter, library, open_adapter, open_checkpoint
from ..checkpoints.hub import Repository
from ..checkpoints.locating import offline
from ..errors import LoadError
from ..loading import catalog
from ..loading.plan import LoadPlan, download
from ..options import Options
from .encoder import EncoderModel
from .language import LanguageModel
from .served import Kind
from .settings import ModelSettings, Offers
from .sharing import Model, with_caches

log = logging.getLogger(__name__)

ALL = "all"

Sighting = tuple[Path, float]  # a model or a repository, and when it last changed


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


class Finder:
    """Finds the models at the start, and later those that have been pulled or added since."""

    def __init__(self, offers: Offers, options: Options) -> None:
        self._offers, self._adapters = offers, options.adapters
        self._options = replace(options, adapters={})
        self._folders = [*offers.folders, *(library.stores() if ALL in offers.named else ())]
        self._seen: set[Sighting] = set()
        self._since = 0.0 if ALL in offers.named else time.time()

    def at_start(self) -> list[Model]:
        """Return the default model and then the others, downloading those that are named."""
        for root in self._offers.folders:
            if not root.is_dir():
                raise LoadError(f"{root} is not a folder; see --models-dir")
            if not library.models_under(root):
                log.warning("%s holds no model", root)
        wanted, tables = self._offers.default, self._offers.settings
        own = next((t for t in tables if wanted in (t.name, t.source, *t.aliases)), None)
        others = [_with(t, _named(t.source, self._options)) for t in tables if t is not own]
        others += [_named(name, self._options) for name in self._offers.named if name != ALL]
        default = (
            _with(own, _default(own.source, self._options, own))
            if own
            else _default(wanted, self._options)
        )
        self.has_loaded()
        # Two tables may give one source different settings, so those stay apart.
        count = len(tables) - bool(own)
        first, *rest = _distinct([default, *others[count:], *self._found()])
        apart = {model.path.resolve() for model in others[:count]}
        models = [first, *others[:count], *(m for m in rest if m.path.resolve() not in apart)]
        for name, source in self._adapters.items():
            _attach(name, source, models)
        _check_adapters(models)
        return models

    def has_loaded(self) -> None:
        """What the start has downloaded, such as a drafter, was not pulled to be served."""
        self._since = self._since and time.time()

    def has_news(self) -> bool:
        """This only looks at folders, so any thread may ask."""
        return not self._seen.issuperset(self._sightings())

    def news(self, known: Sequence[Model]) -> list[Model]:
        """Return the models that are new. One that was only updated keeps its place."""
        taken = {alias.lower() for model in known for alias in (model.name, *model.aliases)}
        paths = {model.path.resolve() for model in known}
        with offline():
            found = _distinct(self._found())
        return [m for m in found if m.name.lower() not in taken and m.path.resolve() not in paths]

    def _sightings(self) -> dict[Sighting, str]:
        """A repository in the cache has no name here, since it may hold several models."""
        found = {}
        for root in self._folders:
            for name, path in library.models_under(root.resolve()).items():
                with suppress(FileNotFoundError):
                    found[path, path.stat().st_mtime] = name
        changes = ((entry.path, entry.changed_at) for entry in library.entries())
        return found | {change: "" for change in changes if change[1] >= self._since}

    def _found(self) -> Iterator[Model]:
        for sighting, name in self._sightings().items():
            if sighting in self._seen:
                continue
            self._seen.add(sighting)
            path, _ = sighting
            for cached in () if name else library.Entry(path).models():
                with _left_out_if_refused():
                    yield _offered(cached.name, cached.name, cached, self._options)
            with _left_out_if_refused():
                if name:
                    yield _offered(name, str(path), open_checkpoint(str(path)), self._options)


def _default(source: str, options: Options, table: ModelSettings | None = None) -> Model:
    """An adapter brings its base, and answers the requests that name no model."""
    try:
        is_encoder = encoders.kind_of(_described(source))
    except IsAdapter:
        return _base_of(source, options)
    options = replace(options, **table.options) if table else options
    found = catalog.find(source) if is_encoder else download(source, options)
    kind: Kind = encoders.kind_of(found) or "language"  # its other files may yet say so
    served = LanguageModel if kind == "language" else EncoderModel
    return _with_aliases(served(found.name, source, found.path, kind, options))


def _base_of(source: str, options: Options) -> Model:
    adapter = open_adapter(source)
    advice = f"Give its base to --model, and it to --adapter NAME={source}"
    try:
        if not adapter.base:
            raise LoadError("its config names none")
        base = download(adapter.base, options)
    except LoadError as error:
        raise LoadError(f"cannot load the base of {adapter.name}: {error}. {advice}") from error
    name = adapter.path.absolute().name if Path(source).expanduser().is_dir() else adapter.name
    options = replace(options, adapters={name: source})
    model = LanguageModel(base.name, adapter.base, base.path, "language", options)
    model.default_adapter = name
    return model


def _with(table: ModelSettings, model: Model) -> Model:
    model.aliases = [table.name, *table.aliases, *model.aliases]
    model.name = table.name
    model.options = replace(model.options, **table.options)
    model.context = table.options.get("context", model.context)
    if isinstance(model, LanguageModel):
        model.sampling = table.sampling
        model.options = replace(
            model.options, adapters={**model.options.adapters, **table.adapters}
        )
    elif table.adapters or table.sampling or table.options:
        raise LoadError(f"{table.name} is an encoder, so its settings can only have names")
    return model


def _attach(name: str, source: str, models: Sequence[Model]) -> None:
    """Give an adapter to the model that it names as its base, or else to the first."""
    wanted = catalog.words_of(open_adapter(source).base)
    if not (bases := with_caches(models)):
        raise LoadError(f"the adapter {name} needs a language model")
    base = next(
        (m for m in bases if catalog.words_of(catalog.repository(m.source)) == wanted), bases[0]
    )
    base.options = replace(base.options, adapters={**base.options.adapters, name: source})


def _check_adapters(models: Sequence[Model]) -> None:
    """A model may load much later, but a fault in its adapters shows at the start."""
    taken = {alias.lower() for model in models for alias in (model.name, *model.aliases)}
    for model in with_caches(models):
        for name in model.options.adapters:
            if name.lower() in taken:
                raise LoadError(f"the name {name} is given twice; see --adapter")
            taken.add(name.lower())
        if model.options.adapters:
            model.adapters = LoadPlan.alone(model.checkpoint, model.options).adapters()
            for name in model.adapters:
                model.tokenizer_for(name)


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
    is_local = Path(source).expanduser().exists() and found.name == source
    name = library.short_name(found.path) if is_local else found.name
    return _offered(name, source, found, options)


@contextmanager
def _left_out_if_refused() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        log.info("Not offered: %s", error)


def _offered(name: str, source: str, found: Checkpoint, options: Options) -> Model:
    """Options that were chosen for the default model hold for this one as far as they can."""
    if (kind := kind_of(found)) != "language":
        return EncoderModel(name, source, found.path, kind, options)
    drafter = options.drafter if options.drafter in ("none", "lookup") else "auto"
    model = LanguageModel(name, source, found.path, kind, replace(options, drafter=drafter))
    with suppress(AttributeError, TypeError, ValueError):  # a load names the fault
        model.context = min(found.context, options.context or found.context)
        quantize = None if found.bits else options.quantize
        context = options.context and model.context
        model.options = replace(model.options, context=context, quantize=quantize)
    return _with_aliases(model)


def _with_aliases(model: Model) -> Model:
    """A GGUF model also goes by its name without the tag, where that means the same file."""
    if model.path.is_file():
        bare, _, tag = model.name.rpartition(":")
        with suppress(LoadError):
            if tag == "latest" or (bare and Repository.parse(bare).cached_gguf() == model.path):
                model.aliases.append(bare)
        model.aliases += [library.short_name(model.path)] * (model.path.suffix.lower() == ".gguf")
    return model


def _distinct(models: Iterable[Model]) -> list[Model]:
    """Keep one model for each folder or file, and give no two the same name. Earlier ones win."""
    kept: dict[Path, Model] = {}
    for model in models:
        if any(model.name.lower() == other.name.lower() for other in kept.values()):
            model.name = str(model.path)
        if (first := kept.setdefault(model.path.resolve(), model)) is not model:
            first.aliases = [*dict.fromkeys([*first.aliases, *model.aliases])]
    for model in kept.values():  # a revision is named only to tell it from another
        repository = model.name.partition("@")[0]
        is_alone = sum(m.name.partition("@")[0] == repository for m in kept.values()) == 1
        if is_alone and repository != model.name and not Path(model.source).expanduser().is_dir():
            model.name = repository
            model.aliases.insert(0, repository)
    return list(kept.values())
