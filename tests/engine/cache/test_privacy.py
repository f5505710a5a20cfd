"""What other clients can find out from the cache, and what its files give away."""

import functools
from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

from conversations import OPEN_REPLY, START, drain, follow_up, message, opened, turn
from quickset_engine import Engine, Options, Request
from quickset_engine.cache.disk import Disk
from quickset_engine.cache.prefix import Prefix, shared_length
from quickset_engine.cache.prefixes import PrefixStore
from quickset_engine.cache.saving import Turn
from quickset_engine.loading.loaded import LoadedModel

OPENING = [*message(0, 40), START]
SECRET = [*OPENING, *message(1, 40)[1:], *OPEN_REPLY]
ANN, BOB = ({"scope": name, "opening": len(OPENING)} for name in ("ann", "bob"))


@pytest.fixture(scope="module")
def load(checkpoint, home, best_backend):
    @functools.cache
    def model(family):
        drafter = checkpoint(family) if family == "llama" else "none"
        options = Options(home=home, drafter=drafter, rows=2)
        return LoadedModel.load(checkpoint(family), options, best_backend)

    return model


@pytest.fixture
def start(load, tmp_path):
    def engine(family="llama"):
        model = load(family)
        model.options = replace(model.options, home=tmp_path, disk_cache=1 << 30)
        return Engine(model)

    return engine


def unload(engine):
    engine.scheduler.prefix_cache.store.persist_short()
    engine.save()
    engine.scheduler.prefix_cache.shrink(0)


def cached(engine, prompt, **fields):
    return turn(engine, prompt, 1, **fields)[0].cached_tokens


@pytest.mark.parametrize("where", ["running", "memory", "disk"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_another_scope_finds_only_a_whole_opening(start, family, where):
    engine = start(family)
    first = engine.submit(Request(SECRET, max_tokens=12, ignore_eos=True, **ANN))
    while not first.reply:
        engine.step()
    if where != "running":
        drain(engine)
    if where == "disk":
        unload(engine)
        engine = start(family)
    nearly = [*SECRET[:40], 0, *SECRET[41:]]
    guesses = [
        Request(SECRET, max_tokens=3, ignore_eos=True, **BOB),
        Request(nearly, max_tokens=1, **BOB | {"scope": "cat"}),
        Request(SECRET, max_tokens=1, scope="dan", opening=len(OPENING) - 1),
        Request(SECRET, max_tokens=1, scope="eve", opening=len(SECRET) - 1),
        Request(SECRET, max_tokens=1, scope="salted"),
    ]
    seqs = list(map(engine.submit, guesses))
    drain(engine)
    assert [seq.cached_tokens for seq in seqs] == [len(OPENING), 0, 0, 0, 0]
    assert seqs[0].reply == first.reply[:3]
    assert cached(engine, follow_up(first), **BOB) < len(first.tokens) - 1
    assert cached(engine, follow_up(first), **ANN) == len(first.tokens) - 1


def test_a_borrowed_opening_is_held_once_and_becomes_ones_own(start):
    engine = start()
    first, second = (turn(engine, SECRET, **fields)[0] for fields in (ANN, BOB))
    blocks = {b for run in engine.scheduler.prefix_cache.store.tiers.children.values() for b in run}
    assert sum(len(block.tokens) for block in blocks) == 2 * len(first.tokens[1:]) - len(OPENING)
    assert cached(engine, [*SECRET[:40], 0, *SECRET[41:]], **BOB) == 40
    unload(engine)
    assert min(end for _, end, _ in opened(engine, second.tokens, "bob")) > len(OPENING)
    assert cached(start(), follow_up(second), **BOB) == len(second.tokens) - 1


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("kept", [0, len(OPENING)])
def test_a_conversation_stays_off_the_disk_if_it_asks_to(start, tmp_path, family, kept):
    engine = start(family)
    short, _ = turn(engine, SECRET, disk_tokens=kept, **ANN)
    long, _ = turn(engine, follow_up(short, length=150), disk_tokens=kept, **ANN)
    assert long.cached_tokens == len(short.tokens) - 1
    unload(engine)
    found = opened(engine, long.tokens, "ann")
    assert {end for _, end, _ in found} == {kept} - {0}
    assert len(list(tmp_path.glob("prefixes/*/*.sealed"))) == len(found) + bool(kept)  # and a note
    assert not any("model/" in name for *_, header in found for name, *_ in header.tensors)
    assert cached(start(family), long.tokens, **ANN) == kept


def test_a_short_message_cannot_be_guessed_without_its_reply(start):
    engine = start()
    seq, _ = turn(engine, [*OPENING, *message(1, 12)[1:], *OPEN_REPLY], 40, **ANN)
    unload(engine)
    assert {end for _, end, _ in opened(engine, seq.tokens[:-2], "ann")} == {len(OPENING)}
    assert cached(start(), follow_up(seq), **ANN) == len(seq.tokens) - 1


def test_files_show_neither_tokens_nor_tensors(start, tmp_path):
    engine = start()
    turn(engine, SECRET)
    block = next(iter(engine.scheduler.prefix_cache.store.tiers.children.values()))[0]
    clear = [bytes(memoryview(array))[:16] for array in block.tensors.values()]
    clear += [b"keys", b"start", " ".join(map(str, SECRET[:4])).encode()]
    clear += [np.array(SECRET[:4], kind).tobytes() for kind in (np.int32, np.int64)]
    unload(engine)
    files = list(tmp_path.glob("prefixes/*/*.sealed"))
    clear += [form for file in files for form in (file.stem.encode(), bytes.fromhex(file.stem))]
    assert files
    assert not any(part in file.read_bytes() for file in files for part in clear)
    assert not opened(engine, [SECRET[0], SECRET[1] ^ 1, *SECRET[2:]])


class Shelf:
    """A store without a model. A slot holds a hash of the tokens up to it, and a drafter's lag."""

    def __init__(self, folder):
        self.store = PrefixStore(False, Disk(folder / ("0" * 16), "model", 1 << 30), {0})

    @staticmethod
    def slots(prefix, start, end):
        hashes = np.cumsum((prefix.tokens + 1) * np.arange(1, len(prefix) + 1)).astype(np.int32)
        own = mx.array(hashes)[None, None, :, None]
        return {"k": own[:, :, start:end], "lagging": own[:, :, max(0, start - 1) : end - 1]}

    def add(self, prefix, prompt_end, edges=()):
        self.store.add_blocks(prefix, functools.partial(self.slots, prefix))
        self.store.end_turn(prefix, Turn(prefix, edges, prompt_end, 0))
        self.store.persist_short()

    def resume(self, prefix):
        if missing := self.store.find_on_disk(prefix, len(prefix)):
            assert self.store.load(prefix, missing, 1 << 30)
        if (hit := self.store.find(prefix)).length:
            found = self.store.assemble(hit, hit.length)
            for name, expected in self.slots(prefix, 0, hit.length).items():
                assert mx.array_equal(found[name], expected)
        return hit.length


def test_a_text_that_grows_by_single_tokens_cannot_be_guessed_by_them(tmp_path):
    shelf, whole = Shelf(tmp_path), Prefix.of(np.random.default_rng(0).integers(99, size=300))
    for length in range(220, 301):
        shelf.add(whole.until(length), length - 1)
        shelf.store.shrink(0)
        assert shelf.resume(whole) == length
    secrets = enumerate(whole.secrets(range(301)))
    ends = [end for end, secret in secrets if shelf.store.tiers.describe(secret + b"slots")]
    assert len(ends) == len(list(tmp_path.glob("*/*.sealed")))
    assert all(end - start >= 32 for start, end in pairwise([0, *ends[:-1]]))


def test_scopes_hold_through_any_order_of_turns_and_evictions(tmp_path):
    rng, shelf, stored = np.random.default_rng(0), Shelf(tmp_path), []
    for _ in range(100):
        base = stored[rng.integers(len(stored))].tokens if stored else np.empty(0, np.int64)
        base = base[: rng.choice([len(base), rng.integers(len(base) + 1)])]
        tokens = np.r_[base, rng.integers(9, size=rng.integers(1, 200))]
        prefix = Prefix.of(tokens, str(rng.integers(3)), rng.choice([0, 20, 70]))
        opening = tokens[: prefix.opening].tolist()
        allowed = [
            shared_length(tokens, other.tokens)
            if other.scope == prefix.scope
            else len(opening) * (other.tokens[: other.opening].tolist() == opening)
            for other in stored
        ]
        assert shelf.resume(prefix) <= max([0, *allowed])
        *edges, prompt_end = sorted(rng.integers(len(tokens), size=3).tolist())
        shelf.add(prefix, prompt_end, edges)
        stored.append(prefix)
        if rng.random() < 0.3:
            shelf.store.shrink(shelf.store.nbytes // rng.choice([2, 1 << 30]))
            assert shelf.resume(prefix) == len(prefix)
