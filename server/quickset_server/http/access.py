"""Who may talk to the server: the Host, the web origin and the API key."""

import ipaddress
import secrets
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import page
from ..config import Config
from .errors import ApiError, refuse

OPEN_PATHS = ("/health", "/metrics", *page.FILES)
DOCKER_HOST = "host.docker.internal"


def protect(app: FastAPI, config: Config) -> None:
    """A request meets these in the opposite order, so a page that is allowed can read a 401."""
    access = Access(config)
    app.add_middleware(Guard, check=access.check_key)
    app.add_middleware(
        CORSMiddleware, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"]
    )
    app.add_middleware(Guard, check=access.check_source)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.split(".")[-1] == "localhost"


class Access:
    def __init__(self, config: Config) -> None:
        self._key = config.api_key
        self._origins = {origin.lower().rstrip("/") for origin in config.allow_origins}
        self._hosts = {DOCKER_HOST, *map(_hostname, (config.host, *config.allow_hosts))}
        self._is_public = not is_loopback(config.host)
        if self._is_public:
            name = socket.gethostname().lower()
            self._hosts |= {name, f"{name}.local"}

    def check_source(self, request: Request) -> None:
        """Any web page can send requests to localhost, or point a name of its own at it."""
        host = request.headers.get("host", "localhost").lower()
        name = _hostname(host)
        is_ours = is_loopback(name) or (self._is_public and _address(name))
        if not (is_ours or self._hosts & {name, "*"}):
            message = f"the Host {host!r:.100} is not allowed; see --allow-host"
            raise ApiError(403, message, code="host_not_allowed")
        if (origin := request.headers.get("origin")) is None:
            return
        site = origin.lower().partition("://")[2]
        is_ours = site == host or is_loopback(_hostname(site)) or _hostname(site) == DOCKER_HOST
        if not (is_ours or self._origins & {origin.lower(), "*"}):
            message = f"the origin {origin!r:.100} is not allowed; see --allow-origin"
            raise ApiError(403, message, code="origin_not_allowed")

    def check_key(self, request: Request) -> None:
        if self._key is None or request.scope["path"] in OPEN_PATHS:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        given = [key.encode("latin-1") for key in (bearer, request.headers.get("x-api-key")) if key]
        if not any(secrets.compare_digest(key, self._key.encode()) for key in given):
            missing = "send the API key as a Bearer token, or in x-api-key"
            message = "the API key is wrong" if given else missing
            headers = {"WWW-Authenticate": "Bearer"}
            raise ApiError(401, message, code="invalid_api_key", headers=headers)


class Guard:
    """Middleware that refuses a request, before its body is read, if `check` raises."""

    def __init__(self, app: ASGIApp, check: Callable[[Request], None]) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http":
            try:
                self._check(Request(scope))
            except ApiError as error:
                answer = await refuse(Request(scope), error)
        await answer(scope, receive, send)


def _hostname(host_and_port: str) -> str:
    try:
        return (urlsplit(f"//{host_and_port}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
