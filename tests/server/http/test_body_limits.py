"""One body's work is bounded, and none of it is done on the event loop."""

import json
import logging
import random
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from quickset_engine import Options
from quickset_server.config import Config
from quickset_server.http import bodies, limits
from quickset_server.logs import BURST, WINDOW_S, Throttle
from quickset_server.runtime import service
from servers import HELLO, server_thread, wait_until


@pytest.fixture(scope="module")
def server(checkpoint, home):
    options = Options(home=home, drafter="none", max_batch=1)
    with server_thread(Config(model=checkpoint(), engine=options, max_queue=1), False) as server:
        yield server


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return {"role": "assistant", "tool_calls": calls}


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"messages": [calling(*[""] * 512)] * 200}, "objects"),
        ({"extra": dict.fromkeys(range(250_001))}, "fields"),
        ({"extra": [0] * 1_500_001}, "values"),
        ({"messages": [calling(json.dumps({"a": [{}] * 60_000}))] * 2}, "objects"),
    ],
)
def test_a_body_past_a_total_is_refused(server, fields, kind):
    reply = server.post(**fields)
    assert reply.status_code == 413
    assert kind in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"pattern": "a?" * 5001}, "optional parts"),
        ({"pattern": "a" * (6 << 20)}, "characters"),
        ({"const": "a" * 500_001}, "characters"),
        ({"title": '"Why?"' * 200_000}, ""),
    ],
)
def test_a_grammar_that_would_take_long_is_not_compiled(server, schema, cause):
    reply = server.post(json_schema={"type": "string"} | schema, max_tokens=1)
    assert reply.status_code == (400 if cause else 200)
    assert cause in reply.text


def test_prompts_have_a_limit_together(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_PROMPT_TOKENS", 0)
    reply = server.http.post("/v1/completions", json={"prompt": ["a" * 1000] * 3})
    assert "2048 tokens together" in reply.json()["error"]["message"]


def test_what_strings_hold_is_not_counted(server):
    assert server.post(max_tokens=1, extra='{"a\\":[,\\' * 500_000).status_code == 200
    rng = random.Random(0)
    for _ in range(200):
        texts = ["".join(rng.choices('\\"[,é\n', k=rng.randrange(6))) for _ in range(5)]
        assert limits._outside_strings(json.dumps(texts).encode()) == b'[", ", ", ", "]'


def test_validation_stops_at_the_first_fault():
    class Inner(bodies.Schema):
        numbers: dict[str, list[int]] | None = None
        schema_: dict = {"type": "list"}  # noqa: RUF012

    class Outer(bodies.Schema):
        inner: list[Inner]

    with pytest.raises(ValidationError) as faults:
        Outer.model_validate({"inner": [{"numbers": dict.fromkeys("ab", [None] * 9)}] * 9})
    assert faults.value.error_count() == 1
    assert Inner().schema_ == {"type": "list"}


def test_half_a_surrogate_pair_is_a_replacement_character():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["\ud83d", "\ude00", "\\", "ud83d", "\\ude00", "x"], k=5))
        clean = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert bodies._parse(json.dumps([text])) == [clean]


@pytest.mark.parametrize(("path", "status"), [("/v1/chat/completions", 413), ("/nowhere", 404)])
def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(server, path, status):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        opener.open(server.url + path, b" " * (49 << 20))
    assert refusal.value.code == status
    assert json.load(refusal.value)["error"]["message"]


def test_requests_being_parsed_hold_a_place_but_not_the_loop(server, monkeypatch):
    gate, parse = threading.Event(), bodies._parse
    monkeypatch.setattr(bodies, "_parse", lambda text: gate.wait(30) and parse(text))
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.post, max_tokens=1) for _ in range(2)]
        wait_until(lambda: server.worker.num_requests == 2)
        assert server.http.get("/health").status_code == 200
        assert server.post().status_code == 429
        gate.set()
    assert [reply.result().status_code for reply in replies] == [200, 200]
    assert server.worker.num_requests == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"private": 1}},
        {"messages": [*HELLO, {"role": "private"}]},
        {"tool_choice": {"type": "function", "function": {"name": "private"}}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": {"allOf": [{"const": "private"}, {"type": "null"}]}},
            }
        },
    ],
)
def test_a_refusal_is_logged_without_the_users_text(server, caplog, fields):
    assert server.post(**fields).status_code == 400
    assert "400" in caplog.text
    assert "private" not in caplog.text


def test_a_repeated_warning_is_throttled():
    throttle = Throttle()

    def logged(at, line=1, level=logging.WARNING):
        record = logging.LogRecord("any", level, "file", line, "No %s", ("room",), None)
        record.created = at
        return throttle.filter(record) and record.getMessage()

    assert sum(bool(logged(0)) for _ in range(1000)) == BURST
    assert logged(1, line=2) == logged(1, level=logging.INFO) == "No room"
    assert logged(WINDOW_S) == f"No room ({1000 - BURST} such lines were left out)"
