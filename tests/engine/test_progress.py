import logging

import mlx.core as mx

from quickset_engine import progress
from servers import wait_until


def test_a_load_is_logged_in_bytes(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOADING_EVERY_S", 0.01)
    monkeypatch.setattr(mx, "get_active_memory", lambda: sum(active))
    caplog.set_level(logging.INFO)
    active = [7e6]
    with progress.loading("org/name", 2_500_000_000):
        active.append(1.2e9)
        wait_until(lambda: "Loading org/name: 1,200 MB of 2,500 MB" in caplog.text)
        active.append(-0.5e9)  # a copy is freed
        caplog.clear()
        wait_until(lambda: len(caplog.messages) > 2)
        assert set(caplog.messages) == {"Loading org/name: 1,200 MB of 2,500 MB"}


def test_a_download_is_logged_in_bytes_without_a_terminal(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "DOWNLOADING_EVERY_S", 0.01)
    caplog.set_level(logging.INFO)
    with progress.downloading("org/name", 300_000_000) as advance:
        advance(15_000_000)
        advance(5_000_000)
        wait_until(lambda: "Downloading org/name: 20 MB of 300 MB" in caplog.text)
    assert not capsys.readouterr().err
