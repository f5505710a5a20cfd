"""All settings of a server, parsed once at start."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quickset_engine.api import ModelSettings, Offers, Options


@dataclass(frozen=True, kw_only=True)
class Config:
    model: str
    engine: Options = field(default_factory=Options)
    host: str = "127.0.0.1"
    port: int = 8000
    max_queue: int = 64
    api_key: str | None = field(default=None, repr=False)
    allow_origins: Sequence[str] = ()
    allow_hosts: Sequence[str] = ()
    allow_unauthenticated: bool = False
    stall_s: float = 120.0  # a step that takes longer counts as stuck
    drain_s: float = 20.0  # how long running requests may go on after SIGTERM
    send_timeout_s: float = 120.0  # a client that takes no bytes for so long is dropped
    keep_alive_s: float = 5.0
    receive_timeout_s: float = 20.0  # for a request's headers, and for a pause in its body
    max_connections: int = 1024  # importing mlx-lm sets the limit on open files to 2,048
    offer: Sequence[str] = ()  # further models, which load when a request names them
    models_dirs: Sequence[Path] = ()
    settings: Sequence[ModelSettings] = ()  # of single models, from the settings file
    idle_unload_s: float | None = None
    truncate: bool = False  # what an encoder does with too long an input, unless the request says

    @property
    def offers(self) -> Offers:
        return Offers(self.model, self.offer, self.models_dirs, self.settings)

    @property
    def is_local_only(self) -> bool:
        """Without a key, only this machine may come in, unless the user has accepted anyone."""
        return not (self.api_key or self.allow_unauthenticated)
