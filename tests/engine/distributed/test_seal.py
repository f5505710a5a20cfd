"""What the ranks' secret proves and hides, and which thread makes their trips."""

import threading

from quickset_engine import Options
from quickset_engine.distributed import Leader, ServedPipeline
from quickset_engine.distributed.seal import Seal, new_nonce
from quickset_engine.loading.loaded import LoadedModel
from quickset_server.config import Config
from quickset_server.runtime.worker import Worker
from servers import wait_until


def test_a_proof_holds_for_one_secret_one_rank_and_one_run():
    nonces = [new_nonce() for _ in range(3)]
    seal, stranger = Seal("sesame", nonces, 0), Seal("sesam", nonces, 1)
    earlier = Seal("sesame", [new_nonce(), *nonces[1:]], 1)
    own, last = seal.proof(0), Seal("sesame", nonces, 2).proof(2)
    for forged in stranger.proof(1), earlier.proof(1), own, last:
        assert seal.strangers([own, forged, last]) == [1]


def test_a_message_opens_only_unchanged_in_its_turn_and_at_the_next_rank():
    nonces = [new_nonce(), new_nonce()]
    first, second = Seal("sesame", nonces, 0), Seal("sesame", nonces, 1)
    sealed = [first.close(b"some tokens") for _ in range(3)]
    assert b"tokens" not in sealed[0]
    assert first.open(sealed[0]) is None
    assert second.open(sealed[0]) == b"some tokens"
    assert second.open(sealed[0]) is None
    assert second.open(bytes([sealed[2][0] ^ 1]) + sealed[2][1:]) is None


def test_the_engines_thread_makes_every_trip(checkpoint, home, monkeypatch):
    trips = []

    def trip(message):
        trips.append((message.fields["kind"], threading.current_thread()))

    class IdleLink:
        fault, check, fail = None, lambda _: None, lambda *_: None

    options, leader = Options(home=home, drafter="none", kernels="reference"), Leader(IdleLink())
    monkeypatch.setattr(leader, "trip", trip)
    monkeypatch.setattr(
        ServedPipeline, "_load_weights", lambda _: LoadedModel.load(checkpoint(), options)
    )
    worker = Worker(Config(model=""), lambda: [ServedPipeline(leader, checkpoint(), options, 1)])
    wait_until(lambda: len(trips) > 1)
    worker.stop()
    kinds, threads = zip(*trips, strict=True)
    assert (kinds[:2], kinds[-1]) == (("beat", "beat"), "stop")
    assert set(threads) == {worker._thread}
