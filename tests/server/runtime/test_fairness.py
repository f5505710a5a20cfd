"""A request with many choices takes turns with others."""

import time

import pytest

from quickset_engine import Options
from quickset_server.config import Config
from servers import server_thread, wait_until


@pytest.fixture
def start(checkpoint, home):
    def running(max_batch):
        options = Options(home=home, drafter="none", max_batch=max_batch)
        return server_thread(Config(model=checkpoint(), engine=options, max_queue=2))

    return running


@pytest.mark.parametrize(("max_batch", "max_tokens", "most_ended"), [(4, 2000, 0), (1, 30, 64)])
def test_a_newcomer_is_served_beside_128_choices(start, max_batch, max_tokens, most_ended):
    with start(max_batch) as server:
        server.script.write("abc")
        server.script.before_pass = lambda: time.sleep(0.005)
        with server.chat(n=128, stream=True, max_tokens=max_tokens):
            wait_until(lambda: server.metric("generation_tokens_total"))
            assert server.chat(max_tokens=3).choices[0].message.content == "abc"
            ended = server.metric("request_success_total", finished_reason="length") - 1
            assert ended <= most_ended
        wait_until(lambda: server.worker.num_requests == 0)
        assert server.metric("request_success_total", finished_reason="abort") >= 64


@pytest.mark.parametrize(("choices", "together"), [(4, 4), (9, 3)])
def test_choices_fill_the_batch(start, choices, together):
    with start(4) as server:
        running = []
        server.script.write("abc")
        server.script.before_pass = lambda: running.append(server.model.engine.num_running)
        reply = server.chat(n=choices, max_tokens=9)
        assert [choice.message.content for choice in reply.choices] == ["abc" * 3] * choices
        assert max(running) == together
