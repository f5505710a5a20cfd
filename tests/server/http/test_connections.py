"""A client that hangs is dropped, and keeps nobody else out."""

import socket
import time
from contextlib import ExitStack, contextmanager

import pytest

from quickset_engine import Options
from quickset_server.config import Config
from quickset_server.http import uploads
from servers import server_thread, wait_until

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 999999\r\n\r\n"


@pytest.fixture
def start(checkpoint, home):
    @contextmanager
    def running(**settings):
        options = Options(home=home, drafter="none", max_batch=1)
        config = Config(model=checkpoint(), engine=options, max_queue=1, **settings)
        with server_thread(config, scripted=False) as server, ExitStack() as sockets:

            def connect(data=b""):
                address = "127.0.0.1", int(server.url.rpartition(":")[2])
                connection = sockets.enter_context(socket.create_connection(address, 30))
                connection.sendall(data)
                return connection

            server.connect, server.open = connect, server.server.server_state.connections
            yield server

    return running


def test_silence_is_timed_out(start):
    with start(receive_timeout_s=0.3) as server:
        silent, in_head, in_body = map(server.connect, [b"", HEAD[:30], HEAD + b"{"])
        assert silent.recv(99) == in_head.recv(99) == b""
        assert in_body.recv(99).startswith(b"HTTP/1.1 408")
        wait_until(lambda: not server.open)


@pytest.mark.parametrize("opening", [HEAD[:-2] + b"x: ", HEAD])
def test_single_bytes_do_not_keep_a_connection(start, opening):
    with start(receive_timeout_s=0.3) as server:
        connection = server.connect(opening)
        with pytest.raises(ConnectionError):
            wait_until(lambda: time.sleep(0.05) or connection.sendall(b"1"))


@pytest.mark.parametrize("opening", [b"", HEAD + b"{"])
def test_idle_connections_give_way(start, opening):
    with start(max_connections=32) as server:
        for _ in range(200):
            server.connect(opening)
        assert server.http.get("/health").status_code == 200
        assert server.post(max_tokens=1).status_code == 200
        assert len(server.open) <= 32


def test_a_reader_that_stalls_loses_its_socket(start):
    with start(send_timeout_s=0.3) as server:
        connection = server.connect()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until(lambda: server.open)
        (ours,) = server.open
        ours.transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
        )
        connection.sendall(b"GET /metrics HTTP/1.1\r\nhost: localhost\r\n\r\n" * 40)
        wait_until(lambda: ours.transport.get_extra_info("socket").fileno() < 0, 10)


def test_large_bodies_share_a_limit_that_spares_small_ones(start, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_ARRIVING_BYTES", 300_000)
    with start() as server:
        first = server.connect(HEAD + b" " * 299_990)
        wait_until(lambda: server.server.config.app.state.uploads._arriving == 299_990)
        assert server.post(max_tokens=1, extra="x" * 200_000).status_code == 429
        assert server.post(max_tokens=1).status_code == 200
        first.close()
        wait_until(lambda: server.post(max_tokens=1, extra="x" * 200_000).status_code == 200)
