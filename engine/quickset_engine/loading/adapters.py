"""Checks that an adapter is for a model, by its name and by the shapes of its layers."""

import re
from pathlib import Path

from ..checkpoints import AdapterCheckpoint, open_adapter
from ..errors import LoadError
from ..models.lora import Sizes, require_fit
from . import catalog

REPOSITORY = re.compile(r"\w[\w.-]*/[\w.@:-]+")


def adapter_for(base: str, sizes: Sizes, source: str) -> AdapterCheckpoint:
    """Open an adapter, unless it cannot be applied whole to the model of this name."""
    adapter = open_adapter(source)
    ours, its = catalog.words_of(base), catalog.words_of(adapter.base)
    # A folder may be called anything, so its name counts only if it begins like the other.
    are_telling = ours[:1] == its[:1] or all(map(_is_repository, (base, adapter.base)))
    if adapter.base and are_telling and ours != its:
        raise LoadError(f"the adapter {adapter.name} was made for {adapter.base}, not for {base}")
    require_fit(adapter, sizes, base)
    return adapter


def _is_repository(name: str) -> bool:
    return bool(REPOSITORY.fullmatch(name)) and not Path(name).exists()
