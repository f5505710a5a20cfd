"""Each fault, caused on a real server."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from quickset_engine import Options
from quickset_server.config import Config
from servers import HELLO, server_process, server_thread, wait_until

LONG = [{"role": "user", "content": "x" * 1500}]


@pytest.fixture
def start(checkpoint, home):
    @contextmanager
    def running(max_batch=2, **settings):
        options = Options(home=home, drafter="lookup", rows=4, max_batch=max_batch)
        with server_thread(Config(model=checkpoint(), engine=options, **settings)) as server:
            server.script.write("abc")
            yield server

    return running


class Gate:
    """Holds each pass of the target until it is let through."""

    def __init__(self, server):
        self.entered = 0
        self._permits = threading.Semaphore(0)
        server.script.before_pass = self._enter

    def _enter(self):
        self.entered += 1
        self._permits.acquire(timeout=30)

    def allow(self, passes=1_000_000):
        self._permits.release(passes)


def connect(server, receive_buffer=None, **fields):
    """Send a request on a socket of its own, and read nothing."""
    body = json.dumps({"messages": HELLO} | fields).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}"
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(f"{head}\r\n\r\n".encode() + body)
    return connection


def ended(server, reason):
    return server.metric("request_success_total", finished_reason=reason)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_disconnect_cancels_within_a_round(start, phase, stream):
    with start(max_batch=1) as server:
        gate = Gate(server)
        connections = [
            connect(server, stream=stream, messages=LONG if phase == "prefill" else HELLO)
        ]
        gate.allow(2)
        wait_until(lambda: gate.entered == 3)
        if phase == "queued":
            connections.append(connect(server, stream=stream))
            wait_until(lambda: server.metric("num_requests_waiting") == 1)
        connections.pop().close()
        wait_until(lambda: any(job.abandoned for job in list(server.worker.unfinished.jobs)))
        gate.allow(2 if connections else 1)
        wait_until(lambda: ended(server, "abort") == 1)
        assert connections or gate.entered == 3
        gate.allow()
        for connection in connections:
            connection.close()
        assert server.chat(max_tokens=3).choices[0].message.content == "abc"


def test_a_slow_reader_stalls_nobody_and_is_dropped(start):
    with start(send_timeout_s=0.5) as server:
        server.model.engine.tokenizer._tokenizer.decode = lambda ids, **_: "y" * 20_000 * len(ids)
        with connect(server, receive_buffer=4096, stream=True, max_tokens=2000):
            wait_until(lambda: server.metric("generation_tokens_total") > 0)
            assert server.chat(max_tokens=3).usage.completion_tokens == 3
            wait_until(lambda: not server.server.server_state.tasks)
            wait_until(lambda: server.metric("num_requests_running") == 0)


def test_keep_alives_flow_while_one_chunk_of_prefill_is_stuck(start):
    with start(keep_alive_s=0.05) as server:
        gate, body = Gate(server), {"messages": LONG, "stream": True, "max_tokens": 2}
        with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            lines = filter(None, reply.iter_lines())
            assert '"role":"assistant"' in next(lines)
            assert all(next(lines).startswith(":") for _ in range(3))
            gate.allow()
            assert list(lines)[-1] == "data: [DONE]"


def test_a_failure_ends_only_the_request_that_it_touched(start):
    with start() as server, ThreadPoolExecutor() as pool:
        gate = Gate(server)
        innocent = pool.submit(server.chat, max_tokens=300)
        wait_until(lambda: gate.entered)
        target = server.model.engine.model.target
        forward = target.forward

        def out_of_memory(segments):
            if any(
                segment.is_prefill and segment.cache.length + len(segment.tree) > 400
                for segment in segments
            ):
                raise RuntimeError("[malloc] Unable to allocate")
            return forward(segments)

        target.forward = out_of_memory
        doomed = pool.submit(server.post, messages=LONG)
        wait_until(lambda: server.metric("num_requests_waiting") == 1)
        gate.allow()
        assert doomed.result().status_code == 500
        assert innocent.result().choices[0].message.content == "abc" * 100
        assert (ended(server, "error"), server.http.get("/health").status_code) == (1, 200)


def test_a_stuck_engine_is_unhealthy_until_it_moves_again(start):
    with start(stall_s=1) as server:
        gate = Gate(server)
        with pytest.raises(openai.APIError):
            list(server.chat(stream=True))
        assert "in one step" in server.http.get("/health").json()["status"]
        assert server.http.get("/health").status_code == server.post().status_code == 503
        gate.allow()
        wait_until(lambda: server.http.get("/health").status_code == 200)
        assert server.chat(max_tokens=3).choices[0].message.content == "abc"


def test_a_dead_engine_fails_its_requests_and_its_health_check(start):
    def die():
        raise SystemExit

    with start() as server:
        server.script.before_pass = die
        assert server.post().status_code >= 500
        assert server.http.get("/health").status_code == server.post().status_code == 503


def test_what_outlasts_the_drain_gets_an_error(start):
    with start(drain_s=0.3) as server:
        server.script.before_pass = lambda: time.sleep(0.05)
        stream = server.chat(stream=True)
        server.server.should_exit = True
        with pytest.raises(openai.APIError, match=r"engine|shutting"):
            list(stream)


def test_the_start_after_kill_9_is_clean(checkpoint, home, best_backend, tmp_path):
    (tmp_path / "kernels").symlink_to(home / "kernels")
    with server_process(tmp_path / "first", tmp_path, "--model", checkpoint()) as server:
        expected = server.chat(max_tokens=20, seed=1).choices[0].message.content
        wait_until(lambda: list(tmp_path.glob("budgets/*.json")))
        next(server.chat(stream=True, extra_body={"ignore_eos": True}))
    flags = "--model", checkpoint(), "--port", server.url.rpartition(":")[2]
    with server_process(tmp_path / "second", tmp_path, *flags) as server:
        assert server.chat(max_tokens=20, seed=1).choices[0].message.content == expected
        assert not any(word in server.log.read_text() for word in ("WARNING", "Measuring"))
