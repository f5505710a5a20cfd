"""Who may reuse a request's text, and whether it may be kept on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from quickset_engine.api import Request

OnDisk = Literal["all", "opening", "nothing"]


@dataclass(frozen=True)
class Privacy:
    scope: str = ""
    shares_opening: bool = True  # with other scopes, whose opening is the same
    on_disk: OnDisk = "all"

    def apply(self, request: Request, opening: Callable[[], int]) -> Request:
        """`opening` counts the prompt's tokens of system text and tools."""
        length = opening() if self.shares_opening or self.on_disk == "opening" else 0
        return replace(
            request,
            scope=self.scope,
            opening=length if self.shares_opening else 0,
            disk_tokens={"all": None, "opening": length, "nothing": 0}[self.on_disk],
        )
