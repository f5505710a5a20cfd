"""Which models to serve, and what is set for single ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ModelSettings:
    name: str
    source: str
    aliases: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # changes to the server's `Options`
    sampling: Mapping[str, Any] = field(default_factory=dict)  # changes to the makers' `Sampling`
    adapters: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Offers:
    default: str
    named: Sequence[str] = ()  # as --offer takes them
    folders: Sequence[Path] = ()
    settings: Sequence[ModelSettings] = ()
