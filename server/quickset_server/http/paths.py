"""Base URLs as people type them: without /v1, with it twice, or with a slash at the end."""

import difflib
import re
from collections.abc import Sequence

from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError


class Paths:
    """Middleware that gives a request the path of the route that it means."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            bare = re.sub(r"^(/+v1(?=/))*/*", "/", scope["path"]).rstrip("/")
            meant = ({**scope, "path": path} for path in (scope["path"], f"/v1{bare}", bare))
            scope = next(filter(self._is_route, meant), scope)
        await self._app(scope, receive, send)

    def _is_route(self, scope: Scope) -> bool:
        return any(route.matches(scope)[0] != Match.NONE for route in self._routes)


async def no_route(scope: Scope, receive: Receive, send: Send) -> None:
    asked = scope["path"][:100]
    paths = [route.path for route in scope["app"].routes if isinstance(route, Route)]
    hint = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(asked, paths, 1, 0.8))
    problem = f"there is no route {asked!r}{hint}"
    raise ApiError(404, problem, code="unknown_route")
