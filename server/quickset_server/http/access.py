"""Who may talk to the server: the Host, the web origin, proxies and the API key."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import page
from ..config import Config
from .errors import ApiError, refuse

OPEN_PATHS = ("/health", "/metrics", *page.FILES)
DOCKER_HOST = "host.docker.internal"
APPS = (
    "app",
    "tauri",
    "vscode-webview",
    "vscode-file",
)  # origins that Ollama lets in, and no site has


def protect(app: FastAPI, config: Config) -> None:
    """A request meets these in the opposite order, so a page that is allowed can read a 401."""
    access = Access(config)
    app.add_middleware(Guard, check=access.check_key)
    app.add_middleware(
        CORSMiddleware,
        allow_origin_regex=".*",
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
    )
    app.add_middleware(Guard, check=access.check_proxy)
    app.add_middleware(Guard, check=access.check_source)


def require_owner(request: Request, config: Config) -> None:
    """Only the key or this machine may download or delete, and never through a web page."""
    if "origin" in request.headers:
        raise ApiError(403, "a web page may not download or delete", code="origin_not_allowed")
    senders = [request.client.host if request.client else "", *_visitors(request.headers)]
    is_named_so = is_local_name(request.headers.get("host", "localhost"))
    if not (config.api_key or (is_named_so and all(map(_is_this_machine, senders)))):
        raise ApiError(403, "without --api-key, only this machine may download or delete")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.split(".")[-1] == "localhost"


def is_local_name(host_and_port: str) -> bool:
    """Say whether this name can only mean the machine on which it is used."""
    name = _hostname(host_and_port)
    return is_loopback(name) or name == DOCKER_HOST


class Access:
    def __init__(self, config: Config) -> None:
        self._key, self._is_local_only = config.api_key, config.is_local_only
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
        scheme, _, site = origin.lower().partition("://")
        is_allowed = self._origins & {origin.lower(), f"{scheme}://*", "*"}
        is_app = scheme in APPS and request.scope["path"].startswith("/api/")
        if not (site == host or is_local_name(site) or is_allowed or is_app):
            message = f"the origin {origin!r:.100} is not allowed; see --allow-origin"
            raise ApiError(403, message, code="origin_not_allowed")

    def check_proxy(self, request: Request) -> None:
        """A proxy that rewrites the Host needs no --allow-host, but most name their visitor."""
        if self._is_local_only and not all(map(_is_this_machine, _visitors(request.headers))):
            message = (
                "a proxy's visitors are not served without a key: start the server with --api-key,"
                " or accept anyone with --allow-unauthenticated"
            )
            raise ApiError(403, message, code="proxy_not_allowed")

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


def _visitors(headers: Headers) -> list[str]:
    """Return the addresses for which proxies say that they have passed this request on."""
    listed = ",".join([*headers.getlist("x-forwarded-for"), *headers.getlist("x-real-ip")])
    forwarded = re.findall(r'(?i)\bfor="?([^";,]*)', ",".join(headers.getlist("forwarded")))
    return [*listed.replace(",", " ").split(), *forwarded]


def _is_this_machine(visitor: str) -> bool:
    """The address may have a port, and Node's proxies write IPv4 inside IPv6."""
    visitor = visitor.removeprefix("::ffff:")
    return is_loopback(visitor) or is_loopback(_hostname(visitor))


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
