import re
import signal
import subprocess
from contextlib import nullcontext

import openai
import pytest
import typer
from starlette.requests import Request

from quickset_engine import Options
from quickset_server import serving
from quickset_server.cli.options import one_key
from quickset_server.config import Config
from quickset_server.http.access import Access
from quickset_server.http.errors import ApiError
from servers import HELLO, QUICKSET, server_process, server_thread

KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(checkpoint, home, best_backend, tmp_path_factory):
    flags = "--model", checkpoint(), "--allow-host", "Proxy.example", "--memory", "300MB"
    origins = "https://chat.example/ app://. vscode-webview://*"
    env = {"QUICKSET_API_KEY": "sesame", "QUICKSET_ALLOW_ORIGIN": origins}
    with server_process(tmp_path_factory.mktemp("log") / "log", home, *flags, env=env) as client:
        yield client


def post(server, **headers):
    body = {"messages": HELLO, "max_tokens": 1, "model": "any"}
    return server.http.post("/v1/chat/completions", json=body, headers=headers)


def test_the_key_guards_all_but_health_and_metrics(server, checkpoint):
    for given in "Bearer sesam", "sesame", "Basic sesame", "Bearer", "Bearer sésame".encode():
        assert post(server, authorization=given).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        server.chat()
    for path, status in ("/v1/models", 401), ("/health/../v1/models", 401), ("/health", 200):
        assert server.http.get(path).status_code == status
    assert server.metric("requests_refused_total", status="401") >= 8
    assert server.metric("memory_limit_bytes") == 300e6
    assert post(server, **KEY).json()["model"] == checkpoint()
    assert not any(text in server.log.read_text() for text in ("sesam", "Hello"))


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("origin", "https://site.example", 403),
        ("origin", "http://localhost.site.example", 403),
        ("origin", "http://chat.example", 403),
        ("origin", "null", 403),
        ("origin", "http://[", 403),
        ("origin", "https://chat.example", 200),
        ("origin", "app://.", 200),
        ("origin", "vscode-webview://0a1b2c", 200),
        ("origin", "x-vscode-webview://0a1b2c", 403),
        ("origin", "https://vscode-webview", 403),
        ("origin", "http://localhost:3000", 200),
        ("origin", "http://[::1]:3000", 200),
        ("host", "site.example", 403),
        ("host", "127.0.0.1.site.example", 403),
        ("host", "localhost:8000", 200),
        ("host", "host.docker.internal:8000", 200),
        ("host", "proxy.example", 200),
    ],
)
def test_foreign_origins_and_hosts_are_refused(server, header, value, status):
    reply = post(server, **KEY, **{header: value})
    assert reply.status_code == status
    if status == 403:
        assert f"--allow-{header}" in reply.json()["error"]["message"]
    readable = header == "origin" and status == 200
    assert reply.headers.get("access-control-allow-origin") == (value if readable else None)


def test_an_allowed_page_passes_the_preflight_and_can_read_a_refusal(server):
    page = {"origin": "http://localhost:3000"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-any"}
    assert server.http.options("/v1/chat/completions", headers=page | asks).status_code == 200
    asks["access-control-request-private-network"] = "true"
    for origin, status, answer in ("https://chat.example", 200, "true"), ("https://a.b", 403, None):
        reply = server.http.options("/v1/chat/completions", headers=asks | {"origin": origin})
        assert reply.status_code == status
        assert reply.headers.get("access-control-allow-private-network") == answer
    refusal = post(server, **page)
    assert refusal.status_code == 401
    assert refusal.headers["access-control-allow-origin"] == page["origin"]


def test_without_a_key_foreign_pages_are_still_refused(checkpoint, home):
    config = Config(model=checkpoint(), engine=Options(home=home, drafter="none"))
    with server_thread(config, scripted=False) as server:
        assert post(server, origin="https://site.example").status_code == 403
        assert post(server, **{"x-forwarded-for": "192.0.2.7"}).status_code == 403
        assert server.metric("generation_tokens_total") == 0
        assert post(server).status_code == 200


def test_a_public_server_answers_to_its_addresses():
    request = Request({"type": "http", "headers": [(b"host", b"192.0.2.7:8000")]})
    Access(Config(model="", host="0.0.0.0")).check_source(request)
    with pytest.raises(ApiError, match="allow-host"):
        Access(Config(model="")).check_source(request)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "set --api-key"),
        (["--api-key", ""], "--api-key"),
        (["--allow-origin", "chat.example"], "not an origin"),
        (["--memory", "12"], "not a size"),
    ],
)
def test_unsafe_or_unclear_flags_stop_the_start(flags, cause):
    command = [*QUICKSET, "serve", "--model", "./absent", "--port", "0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode != 0
    assert cause in done.stderr


def test_a_proxys_name_needs_a_key_even_on_loopback(monkeypatch):
    def start(*names, **settings):
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(serving.gc, "freeze", lambda: pytest.fail("it starts"))
        serving.serve(Config(model="", port=0, allow_hosts=names, **settings))

    for name in "llm.example", "*", "192.0.2.7:443":
        with pytest.raises(serving.StartError, match=f"{re.escape(name)} .*set --api-key"):
            start("app.localhost", name)
    for settings in {"api_key": "sesame"}, {"allow_unauthenticated": True}:
        with pytest.raises(pytest.fail.Exception, match="it starts"):
            start("llm.example", **settings)
    with pytest.raises(pytest.fail.Exception, match="it starts"):
        start("app.localhost:8000", "host.docker.internal")


@pytest.mark.parametrize(
    ("header", "value", "is_local"),
    [
        ("x-forwarded-for", "192.0.2.7", False),
        ("x-forwarded-for", "127.0.0.1, 2001:db8::7", False),
        ("x-real-ip", "192.0.2.7", False),
        ("forwarded", 'for=127.0.0.1, proto=https;For="[2001:db8::7]:4711"', False),
        ("forwarded", "for=_hidden", False),
        ("x-forwarded-for", "::ffff:127.0.0.1,::1, 127.0.0.1:4711", True),
        ("forwarded", 'for="[::1]:4711";proto=http', True),
    ],
)
def test_a_proxy_that_rewrites_the_host_brings_no_visitor_without_a_key(header, value, is_local):
    request = Request({"type": "http", "headers": [(header.encode(), value.encode())]})
    Access(Config(model="", api_key="sesame")).check_proxy(request)
    Access(Config(model="", allow_unauthenticated=True)).check_proxy(request)
    with nullcontext() if is_local else pytest.raises(ApiError, match="--api-key"):
        Access(Config(model="")).check_proxy(request)


def test_the_log_has_no_whole_id(server):
    body = {"input": "Hello", "max_output_tokens": 16}
    name = server.http.post("/v1/responses", json=body, headers=KEY).json()["id"]
    serial = name.removeprefix("resp_")
    assert server.http.get(f"/v1/responses/{name}").status_code == 401
    for path in f"{name}/absent", serial.upper(), f"{'x' * 150}{name}", f"msg_{serial}0":
        assert server.http.get(f"/v1/responses/{path}", headers=KEY).status_code == 404
    log = server.log.read_text().lower()
    assert f"resp_{serial[:8]}... finish=" in log
    assert serial[:12] not in log


def test_a_key_file_is_read_as_editors_save_it(tmp_path):
    (file := tmp_path / "key").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    assert one_key(None, file) == one_key("sesame", file) == "sesame"
    (empty := tmp_path / "empty").touch()
    for key, wrong in ("other", file), (None, empty), (None, tmp_path / "absent"):
        with pytest.raises(typer.BadParameter):
            one_key(key, wrong)
