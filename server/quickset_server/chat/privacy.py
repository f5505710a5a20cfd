"""Who may reuse a request's text, and whether it may be kept on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from quickset_engine.api import Request


@dataclass(frozen=True)
class Privacy:
    scope: str = ""

    def apply(self, request: Request, opening: Callable[[], int]) -> Request:
        """`opening` counts the prompt's tokens of system text and tools."""
        return replace(request, scope=self.scope)
