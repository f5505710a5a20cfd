"""All settings of a server, parsed once at start."""

from dataclasses import dataclass, field

from quickset_engine import Options


@dataclass(frozen=True, kw_only=True)
class Config:
    model: str
    engine: Options = field(default_factory=Options)
    host: str = "127.0.0.1"
    port: int = 8000
    max_queue: int = 64
    drain_s: float = 20.0  # how long running requests may go on after SIGTERM
    keep_alive_s: float = 5.0
