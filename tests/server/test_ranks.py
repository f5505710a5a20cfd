"""`quickset serve` as two processes."""

import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from quickset_engine import distributed
from quickset_server.config import Config
from quickset_server.ranks import serve
from quickset_server.serving import StartError
from ranks import launched
from servers import QUICKSET, Client, wait_until

pytestmark = pytest.mark.cpu_kernels

STALL_S = 4


@pytest.fixture
def start(tmp_path, home, best_backend, checkpoint):
    def launch(*own_flags, first_flags=()):
        flags = ["--port", "0", "--home", str(home), "--stall-timeout", str(STALL_S), "--rows", "4"]
        command = [*QUICKSET, "serve", "--model", checkpoint("qwen3_5"), *flags]
        return launched(tmp_path, [[*command, *first_flags], [*command, *own_flags]])

    return launch


@contextmanager
def serving(launch):
    with launch() as (first, second):

        def address():
            assert first.poll() is None, first.log.read_text()
            return re.search(r"at (http://\S+)/v1", first.log.read_text())

        yield Client(wait_until(address, 200)[1]), first, second


def cpu_ticks(process):
    return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]))


def test_ranks_serve_and_idle_until_one_hangs(start):
    with serving(start) as (client, first, second):
        replies = [client.chat(max_tokens=9, temperature=0) for _ in range(2)]
        assert replies[0].choices[0].message == replies[1].choices[0].message
        assert replies[1].usage.prompt_tokens_details.cached_tokens
        assert "http://" not in second.log.read_text()

        before = cpu_ticks(first) + cpu_ticks(second)
        time.sleep(1.5)
        assert cpu_ticks(first) + cpu_ticks(second) - before < 15  # hundredths of a second

        second.send_signal(signal.SIGSTOP)
        assert client.post(max_tokens=9).status_code in (500, 503)
        assert first.wait(30) == 1
        assert f"because nothing came from rank 1 for {STALL_S} s" in first.log.read_text()
        second.send_signal(signal.SIGCONT)
        assert second.wait(30) == 1


def test_a_rank_with_another_flag_is_refused(start):
    with start("--kv-bits", "8") as processes:
        for process in processes:
            assert process.wait(200) == 1
            last = process.log.read_text().splitlines()[-1]
            assert last.endswith("rank 1 differs from rank 0 in its --kv-bits (8, not unset)")


def test_a_rank_without_the_key_gets_nothing(start, tmp_path):
    (file := tmp_path / "key").write_text("sesame\n")
    with start(first_flags=["--api-key-file", str(file)]) as processes:
        for rank, process in enumerate(processes):
            assert process.wait(200) == 1
            _waiting, last = process.log.read_text().splitlines()
            assert last.endswith(f"rank {1 - rank} does not have the key that rank {rank} has")


def test_ranks_beyond_loopback_need_a_key(tmp_path, monkeypatch):
    (hostfile := tmp_path / "hosts.json").write_text('[["127.0.0.1:1"], ["192.0.2.7:2"]]')
    monkeypatch.setenv("MLX_HOSTFILE", str(hostfile))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(distributed, "join", lambda secret: pytest.fail(f"joins with {secret!r}"))
    with pytest.raises(StartError, match=r"192\.0\.2\.7:2 .*--api-key-file"):
        serve(Config(model=""))
    for settings, secret in (
        ({"api_key": "sesame"}, "sesame"),
        ({"allow_unauthenticated": True}, ""),
    ):
        with pytest.raises(pytest.fail.Exception, match=f"joins with {secret!r}"):
            serve(Config(model="", **settings))
