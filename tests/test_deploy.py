"""The files in deploy/, each given to the program that reads it, with only addresses changed."""

import json
import math
import re
import shlex
import ssl
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import typer

from programs import find, free_port, listening, output_of
from quickset_engine import Options
from quickset_server.cli import app
from quickset_server.config import Config
from quickset_server.http.limits import MAX_BODY_BYTES
from servers import HELLO, QUICKSET, Client, server_thread, wait_until

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"
NAME = "llm.example.com"
CHAT = "/v1/chat/completions"
FLAGS = [p for p in typer.main.get_command(app).commands["serve"].params if p.opts[0][0] == "-"]
NGINX_MAIN = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; include site.conf;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; scgi_temp_path temp; uwsgi_temp_path temp;
}
"""


def adapt(name, target, changes):
    text = (DEPLOY / name).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    target.write_text(text)
    return target


def address(server):
    return server.url.removeprefix("http://")


def scripted_server(stack, checkpoint, home, **settings):
    config = Config(model=checkpoint(), engine=Options(home=home, rows=4), **settings)
    server = stack.enter_context(server_thread(config))
    server.script.write("a", "b", "c")
    return server


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_promtool_accepts_the_config_and_each_alert_fires_when_it_should():
    assert "8 rules found" in output_of("promtool", "check", "config", DEPLOY / "prometheus.yml")
    output_of("promtool", "test", "rules", ROOT / "tests/alerts_test.yml")


@pytest.mark.parametrize("others", [0, 1])
def test_every_query_of_the_dashboard_and_the_manual_has_data(
    stack, checkpoint, home, tmp_path, others
):
    program, port = find("prometheus"), free_port()
    server = scripted_server(stack, checkpoint, home, offer=[checkpoint(seed=1)] * others)
    changes = {"127.0.0.1:8000": address(server), "scrape_interval: 5s": "scrape_interval: 200ms"}
    config = adapt("prometheus.yml", tmp_path / "prometheus.yml", changes)
    alerts = adapt("alerts.yml", tmp_path / "alerts.yml", {}).read_text()
    flags = f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data"
    command = [program, *flags, f"--web.listen-address=127.0.0.1:{port}"]
    stack.enter_context(listening(command, port, tmp_path / "log"))
    prometheus = Client(f"http://127.0.0.1:{port}").http
    wait_until(lambda: prometheus.get("/-/ready").is_success)

    def values(query):
        query = query.replace("$__rate_interval", "1m")
        query = re.sub(r"\$instance|\$model", ".*", query)
        answer = prometheus.get("/api/v1/query", params={"query": query}).json()
        assert answer["status"] == "success", answer
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    # A rate needs a sample from before the traffic.
    wait_until(lambda: values('up{job="quickset"} == 1'), 60)
    assert server.post(temperature="hot").status_code == 400
    for _ in range(2):
        server.chat(max_tokens=9)
    wait_until(lambda: values("sum(quickset_decode_ms_count)") == [2])

    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = {t["expr"]: panel["title"] for panel in panels for t in panel["targets"]}
    manual = re.findall(r"\| `(.*\[5m\].*)` \|", (ROOT / "docs/metrics.md").read_text())
    assert manual
    for query in *queries, *manual, *re.findall(r"quickset_\w+", alerts):
        assert any(map(math.isfinite, values(query))), query
    by_title = {title: [*filter(math.isfinite, values(query))] for query, title in queries.items()}
    assert by_title["Accepted tokens per round"] == [pytest.approx(4)]
    assert 0 < by_title["Prefix cache hits"][0] < 0.5


def test_the_manual_lists_every_metric_and_flag(stack, checkpoint, home):
    text = scripted_server(stack, checkpoint, home, idle_unload_s=600).http.get("/metrics").text
    exported = set(re.findall(r"# TYPE quickset_(\w+)(?<!_created) ", text))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/metrics.md").read_text(), re.M)
    assert set(re.findall(r"\w+", " ".join(cells))) == exported
    listed = re.findall(r"^\| `(--[\w-]+)", (ROOT / "docs/operations.md").read_text(), re.M)
    assert set(listed) == {flag.opts[0] for flag in FLAGS}


@pytest.fixture
def proxy(stack, checkpoint, home, tmp_path):
    program, port = find("nginx"), free_port()
    certificate, key = tmp_path / "fullchain.pem", tmp_path / "privkey.pem"
    subject = "-subj", f"/CN={NAME}", "-addext", "subjectAltName=IP:127.0.0.1"
    files = "-keyout", key, "-out", certificate
    output_of("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
    settings = {"api_key": "sesame", "allow_hosts": [NAME]}
    replicas = [scripted_server(stack, checkpoint, home, **settings) for _ in range(2)]
    changes = {f"127.0.0.1:{8001 + i}": address(replica) for i, replica in enumerate(replicas)}
    changes |= {"listen 443": f"listen 127.0.0.1:{port}", "/etc/ssl/quickset": tmp_path}
    adapt("nginx.conf", tmp_path / "site.conf", changes)
    (tmp_path / "nginx.conf").write_text(NGINX_MAIN)
    command = [program, "-p", tmp_path, "-c", tmp_path / "nginx.conf", "-e", "stderr"]
    stack.enter_context(listening(command, port, tmp_path / "log"))
    client = httpx.Client(
        base_url=f"https://127.0.0.1:{port}",
        headers={"host": f"{NAME}:{port}", "authorization": "Bearer sesame"},
        verify=ssl.create_default_context(cafile=certificate),
        timeout=30,
        trust_env=False,
    )
    client.replicas = replicas
    return stack.enter_context(client)


def ask(proxy, **headers):
    return proxy.post(CHAT, json={"messages": HELLO, "max_tokens": 1}, headers=headers)


def test_nginx_keeps_a_conversation_on_one_replica_while_that_is_well(proxy):
    def replica_for(session):
        before = proxy.replicas[1].metric("generation_tokens_total")
        assert ask(proxy, **({"x-session-id": session} if session else {})).status_code == 200
        return int(proxy.replicas[1].metric("generation_tokens_total") - before)

    sessions = [None, *(f"chat-{number}" for number in range(24))]
    first = [replica_for(session) for session in sessions]
    assert set(first) == {0, 1}
    assert [replica_for(session) for session in sessions] == first
    proxy.replicas[0].worker.drain(0)
    assert replica_for(sessions[first.index(0)]) == 1


def test_nginx_passes_the_access_rules_and_large_bodies(proxy):
    assert ask(proxy, origin=f"https://{proxy.headers['host']}").status_code == 200
    assert ask(proxy, origin="https://other.example").status_code == 403
    assert ask(proxy, host="other.example").status_code == 403
    assert ask(proxy, authorization="Bearer wrong").status_code == 401
    for path in "/metrics", "/metrics//", "/v1/metrics", "/v1//v1/metrics/":
        assert proxy.get(path).status_code == 404
    image = {"type": "image_url", "image_url": {"url": "A" * (MAX_BODY_BYTES - 1000)}}
    turns = [("user", [image]), ("assistant", "What is that?"), ("user", "Nothing.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    body = json.dumps({"messages": messages, "max_tokens": 1})
    assert proxy.post(CHAT, content=body).status_code == 200


def test_nginx_sends_a_token_on_before_the_next_exists(proxy):
    passes = threading.Semaphore(1)
    for replica in proxy.replicas:
        replica.script.before_pass = lambda: passes.acquire(timeout=60)
    body = {"messages": HELLO, "max_tokens": 2, "stream": True}
    with proxy.stream("POST", CHAT, json=body) as response:
        lines = response.iter_lines()
        assert any('"content":"a"' in line for line in lines)
        assert sum(replica.metric("generation_tokens_total") for replica in proxy.replicas) == 1
        passes.release()
        assert "data: [DONE]" in list(lines)


def install_command(prefix):
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin/quickset").write_text(f'#!/bin/sh\nexec {shlex.join(QUICKSET)} "$@"\n')
    (prefix / "bin/quickset").chmod(0o755)


def test_systemd_has_nothing_to_say_about_the_unit(tmp_path):
    install_command(tmp_path)
    unit = adapt("quickset.service", tmp_path / "quickset.service", {"/opt/quickset": tmp_path})
    # A setting that it does not understand is only a warning.
    assert "quickset" not in output_of("systemd-analyze", "verify", unit)
    assert set(re.findall(r"QUICKSET_\w+", unit.read_text())) <= {flag.envvar for flag in FLAGS}
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit.read_text())[1]) > Config.drain_s
