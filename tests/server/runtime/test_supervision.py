"""How a server's process ends, and what it outlives."""

import resource
import signal
import sys

import openai
import pytest

from servers import server_process, wait_until

# A server whose steps are slow, and whose engine dies at a prompt of one token.
SERVER = """
import time
from quickset_engine import Engine
from quickset_server.cli import main

def step(engine, step=Engine.step):
    assert all(len(seq.tokens) > 1 for seq in engine.scheduler.waiting)
    time.sleep(0.05)
    return step(engine)

Engine.step = step
main()
"""


@pytest.fixture
def server(checkpoint, home, best_backend, tmp_path):
    flags, command = ("--model", checkpoint(), "--drafter", "none"), [sys.executable, "-c", SERVER]
    with server_process(tmp_path / "log", home, *flags, command=command) as server:
        server.stream = server.chat(stream=True, extra_body={"ignore_eos": True})
        yield server


def test_a_dead_engine_answers_its_clients_and_fails_the_process(server):
    assert server.http.post("/v1/completions", json={"prompt": [1]}).status_code == 503
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(server.stream)
    assert server.process.wait(30) == 1


def test_ctrl_c_says_what_it_waits_for_and_a_second_ends_it(server):
    server.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping once 1 request(s) end" in server.log.read_text())
    server.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(server.stream)
    assert server.process.wait(15) == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_costs_no_reply(checkpoint, home, best_backend, tmp_path):
    (tmp_path / "kernels").symlink_to(home / "kernels")
    with server_process(tmp_path / "log", tmp_path, "--model", checkpoint()) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, 0))  # the log's too
        messages = [{"role": "user", "content": "x" * 1500}]
        first, second = (server.chat(messages, max_tokens=9, seed=1).choices for _ in range(2))
        assert first == second
        assert server.post(n=0).status_code == 400
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert not list(tmp_path.glob("budgets/*.json"))
