"""How an engine is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

from .errors import LoadError
from .tree import MAX_ROWS


def default_home() -> Path:
    return user_cache_path("quickset")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields mean what the flags of `quickset serve` with the same names mean."""

    drafter: str = "auto"
    rows: int | None = None  # None lets the budget choose
    chain: bool = False
    quantize: int | None = None  # bits
    kernels: Literal["auto", "reference"] = "auto"
    context: int | None = None  # None takes the model's own
    max_batch: int = 4
    memory: int | None = None  # bytes; None takes a safe share of the machine's
    wire: bool = False
    home: Path = field(default_factory=default_home)
    disk_cache: int = 0  # bytes, for all models together; 0 is off
    kv_bits: int | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)  # each one's source, by its name

    def __post_init__(self) -> None:
        for name, value in ("rows", self.rows), ("max_batch", self.max_batch):
            if value is not None and not 1 <= value <= MAX_ROWS:
                raise LoadError(f"{name} must be between 1 and {MAX_ROWS}, not {value}")
        if self.quantize not in (None, 2, 3, 4, 5, 6, 8):
            raise LoadError(f"quantize must be 2 to 6, or 8, not {self.quantize}")
        if self.kv_bits not in (None, 8):
            raise LoadError(f"kv_bits must be 8, not {self.kv_bits}")
        if self.disk_cache < 0:
            raise LoadError(f"disk_cache must be 0 or more, not {self.disk_cache}")
        if self.kernels not in ("auto", "reference"):
            raise LoadError(f"kernels must be auto or reference, not {self.kernels}")
        if self.memory is not None and self.memory <= 0:
            raise LoadError(f"memory must be more than 0, not {self.memory}")
        if self.context is not None and self.context < 2:
            raise LoadError(f"context must be 2 or more, not {self.context}")
