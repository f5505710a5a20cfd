"""The disk tier: what a restart keeps, and that no state of its files can change a reply."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tiny
from conversations import OPEN_REPLY, follow_up, message, opened, turn
from drafting import FIXTURES, guesses, write_target
from quickset_engine import Engine, Options, Request
from quickset_engine.backends import machine
from quickset_engine.cache import folders, seal, usage
from quickset_server.cli import app
from servers import server_process, wait_until

PROMPT = message(0, 400) + message(1, 200) + OPEN_REPLY


@pytest.fixture
def own_home(home, tmp_path):
    (folder := tmp_path / "home").mkdir()
    (folder / "kernels").symlink_to(home / "kernels")
    return folder


@pytest.fixture
def start(own_home, checkpoint):
    def engine(model=None, **options):
        options = {"disk_cache": 1 << 30, "rows": 4} | options
        return Engine(model or checkpoint(), Options(home=own_home, **options))

    return engine


@pytest.fixture
def files(own_home):
    return lambda: sorted(own_home.glob("prefixes/*/*.sealed"))


def store(engine, prompt=PROMPT):
    seq, _ = turn(engine, prompt)
    engine.save()
    return seq


def assert_as_cold(start, model, engine, prompt, **options):
    seq, logprobs = turn(engine, prompt)
    cold, expected = turn(start(model, disk_cache=0, **options), prompt)
    assert seq.reply == cold.reply
    if engine.info.kernels.startswith("cpu"):
        assert logprobs == expected
    return seq


@pytest.mark.parametrize("kv_bits", [None, 8])
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "nemotron_h", "gemma3_text"])
def test_a_conversation_outlives_a_restart(start, checkpoint, family, kv_bits):
    model = checkpoint(family, dtype="bfloat16")
    first = store(start(model, kv_bits=kv_bits))
    engine = start(model, kv_bits=kv_bits)
    second = assert_as_cold(start, model, engine, follow_up(first), kv_bits=kv_bits)
    assert second.cached_tokens == engine.stats().disk_tokens == len(first.tokens) - 1
    other = assert_as_cold(start, model, engine, PROMPT[:403] + message(5), kv_bits=kv_bits)
    assert other.cached_tokens > 400


def test_a_family_without_trees_is_kept_too(start, tmp_path):
    mamba = {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True}
    model = tiny.write_model(tmp_path / "mamba", "mamba", time_step_rank=4, **mamba)
    first = store(start(model), message(0, 260))
    seq, _ = turn(start(model), follow_up(first))
    assert seq.cached_tokens == len(first.tokens) - 1
    assert seq.reply == turn(start(model, disk_cache=0), follow_up(first))[0].reply


@pytest.mark.parametrize("name", ["dflash2", "dspark-deepspec", "lilicorr-nvfp4", "mtp"])
def test_a_drafter_guesses_as_it_would_have_without_the_restart(start, tmp_path, name):
    model = write_target(tmp_path / "target", "qwen3_5" if name == "mtp" else "qwen3")
    options = {"drafter": str(FIXTURES / name)}
    prompt, found = follow_up(store(start(model, **options), message(0, 300))), []
    for engine in start(model, **options), start(model, disk_cache=0, **options):
        seq = engine.submit(Request(prompt))
        while not seq.reply:
            engine.step()
        assert (seq.cached_tokens > 300) == bool(engine.options.disk_cache)
        found.append(guesses(engine.planner.drafters[1], seq)[()])
    assert found[0] == pytest.approx(found[1], abs=1e-4)


def test_a_turn_writes_its_new_slots_and_one_snapshot(start, checkpoint, files):
    engine = start(checkpoint("qwen3_5"))
    first, _ = turn(engine, PROMPT)
    assert not files(), "nothing is written while a request runs"
    engine.save()
    tips = {file for file, end, _ in opened(engine, first.tokens) if end > len(PROMPT)}
    before = {file: file.stat().st_ino for file in files() if file not in tips}
    second = store(engine, follow_up(first, length=190))
    assert all(file.stat().st_ino == inode for file, inode in before.items())
    new = [header.notes for file, _, header in opened(engine, second.tokens) if file not in before]
    assert len(new) == len(files()) - len(before)
    assert sum("ends_reply" in notes for notes in new) == 1
    assert min(notes["start"] for notes in new if "start" in notes) == len(PROMPT) - 2


def test_short_prefixes_and_the_library_write_nothing(start, own_home, checkpoint):
    store(start(), message(0, 100))
    store(Engine(checkpoint(), Options(home=own_home, rows=4)))
    assert not (own_home / "prefixes").exists()


def test_what_is_evicted_from_memory_goes_to_disk_first(start):
    engine = start()
    first, _ = turn(engine, PROMPT)
    engine.scheduler.prefix_cache.shrink(0)
    assert engine.stats().parked_caches == 0
    assert turn(engine, follow_up(first))[0].cached_tokens == len(first.tokens) - 1


def flip_a_bit(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "a bit of a tensor": lambda file: flip_a_bit(file, -99),
    "a bit of the header's length": lambda file: flip_a_bit(file, seal.SALT_BYTES + 2),
    "a bit of the header": lambda file: flip_a_bit(file, seal.SALT_BYTES + 16),
    "cut short": lambda file: os.truncate(file, file.stat().st_size - 1),
    "empty": lambda file: file.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("when", ["before the start", "while it runs"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_never_used(start, checkpoint, files, damage, when):
    model = checkpoint("qwen3_5")
    first = store(writer := start(model))
    running = start(model) if when == "while it runs" else None
    for number, (file, end, header) in enumerate(opened(writer, first.tokens)):
        if number % 3 == 2 or (end == 512 and "start" in header.notes):
            DAMAGE[damage](file)
    engine = running or start(model)
    seq = assert_as_cold(start, model, engine, follow_up(first))
    assert seq.cached_tokens < 512
    engine.save()
    assert turn(start(model), follow_up(seq))[0].cached_tokens == len(seq.tokens) - 1


def test_files_behind_a_lost_one_are_replaced(start, files):
    first = store(engine := start())
    before = files()
    opened(engine, first.tokens)[0][0].unlink()
    engine = start()
    assert store(engine).cached_tokens == 0
    assert files() == before
    for file in files():
        file.unlink()
    engine.scheduler.prefix_cache.shrink(0)
    assert assert_as_cold(start, None, engine, PROMPT).cached_tokens == 0


def test_other_weights_kernels_or_flags_find_nothing(start, tmp_path):
    model = tiny.write_model(tmp_path / "model")
    first = store(engine := start(model))
    theirs = opened(engine, first.tokens)
    for options in {"kernels": "reference"}, {"quantize": 8}, {"kv_bits": 8}:
        assert turn(start(model, **options), PROMPT[:300])[0].cached_tokens == 0

    weights = Path(model, "model.safetensors")
    was = weights.stat()
    weights.write_bytes(Path(tiny.write_model(tmp_path / "new", seed=1), weights.name).read_bytes())
    os.utime(weights, ns=(was.st_atime_ns, was.st_mtime_ns))
    engine = start(model)
    assert store(engine).cached_tokens == 0

    for (file, *_), (own, *_) in zip(theirs, opened(engine, PROMPT), strict=False):
        shutil.copy(file, own)
    assert assert_as_cold(start, model, start(model), PROMPT).cached_tokens == 0


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_costs_one_line(start, own_home, monkeypatch, caplog, code):
    def refuse(file, *_):
        file.write(b"the start")
        raise OSError(code, os.strerror(code))

    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(seal, "write", refuse)
        first = store(engine)
    assert caplog.text.count("Cannot write to the disk cache") == 1
    assert engine.stats().disk_errors > 1
    assert not usage.usage(own_home)
    second = store(engine, follow_up(first))
    assert turn(start(), follow_up(second))[0].cached_tokens == len(second.tokens) - 1


def test_two_servers_share_one_home(start):
    one, other = start(), start()
    firsts = [turn(engine, PROMPT + message(n, 30))[0] for n, engine in enumerate((one, other))]
    one.save()
    other.save()
    for engine, first in zip((other, one), firsts, strict=True):
        seq = assert_as_cold(start, None, engine, follow_up(first))
        assert seq.cached_tokens == len(first.tokens) - 1


def test_many_files_are_counted_and_deleted_in_short_steps(tmp_path, monkeypatch):
    (folder := tmp_path / ("0" * 16)).mkdir()
    quota = folders.Quota(tmp_path, 1000)
    for number in range(1100):
        (file := folder / f"{number}.sealed").write_bytes(b".")
        os.utime(file, (number, number))
    seen, stored_files = [], folders.stored_files
    monkeypatch.setattr(
        folders, "stored_files", lambda path: (seen.append(f) or f for f in stored_files(path))
    )
    quota.add(1100)
    assert len(seen) == folders.COUNTS_PER_STEP
    while len(seen) < 1100:
        quota.step()
    assert len(list(folder.iterdir())) == 1100 - folders.DELETIONS_PER_STEP
    os.utime(folder / "100.sealed")  # used again, since it was counted
    while quota.step():
        pass
    assert {int(file.stem) for file in folder.iterdir()} == {100, *range(201, 1100)}
    assert quota.used == 900


def test_a_request_never_lists_the_folder(start, monkeypatch):
    first, engine = store(start()), start()
    monkeypatch.setattr(os, "scandir", None)
    assert turn(engine, follow_up(first))[0].cached_tokens == len(first.tokens) - 1


def test_the_least_recently_used_of_any_model_goes(start, checkpoint, files):
    old, recent = checkpoint(seed=1), checkpoint(seed=2)
    store(start(recent))
    store(start(old))
    limit = int(1.2 * sum(file.stat().st_size for file in files()))
    turn(start(recent), PROMPT)
    store(start(disk_cache=limit))
    assert sum(file.stat().st_size for file in files()) <= limit
    kept = [turn(start(model), PROMPT)[0].cached_tokens for model in (old, recent, None)]
    assert kept[0] <= 256 and kept[1:] == [len(PROMPT) - 1] * 2


def test_a_write_that_is_killed_leaves_nothing_to_use(start, own_home, checkpoint, files):
    program = f"""
import os, pathlib
from quickset_engine.cache import seal
from quickset_engine import Engine, Options, Request
engine = Engine({checkpoint()!r}, Options(home=pathlib.Path({str(own_home)!r}), rows=4, disk_cache=1 << 30))
list(engine.generate(Request({PROMPT}, max_tokens=2)))
engine.write_cache()
save = seal.write
seal.write = lambda file, *a: (save(file, *a), file.truncate(999), os.kill(os.getpid(), 9))
engine.save()
"""  # noqa: E501
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    (partial,) = own_home.glob("prefixes/*/*.partial")
    os.utime(partial, (0, 0))
    assert assert_as_cold(start, None, start(), PROMPT).cached_tokens == 256
    assert not partial.exists()


def test_the_server_keeps_private_files_that_the_command_clears(own_home, checkpoint, files):
    def command(*words):
        return CliRunner().invoke(app, ["cache", *words, "--home", str(own_home)]).stdout

    messages = [{"role": "user", "content": "Hello there. " * 40}]
    log, flags = own_home / "log", ["--model", checkpoint(), "--rows", "4"]
    with server_process(log, own_home, *flags) as server:
        first = server.chat(messages, temperature=0, max_tokens=9)
        # The opening and its note, two spans of the message, and a tip for prompt and reply each.
        wait_until(lambda: server.metric("disk_cache_bytes") > 0 and len(files()) == 6)
    with server_process(log, own_home, *flags) as server:
        again = server.chat(messages, temperature=0, max_tokens=9)
        assert again.choices[0].message == first.choices[0].message
        assert server.metric("disk_cache_hit_tokens_total") == again.usage.prompt_tokens - 1
    root = own_home / "prefixes"
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (root, *root.rglob("*")))
    assert (root / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f")
    assert " 6 " in command()
    assert "Deleted" in command("clear")
    assert not files()


def test_a_change_to_the_source_starts_afresh(start, files, tmp_path, monkeypatch):
    """Within one version, and with the same weights, another kernel may give other bits."""
    (source := tmp_path / "kernel.cpp").write_text("one")
    monkeypatch.setattr(machine, "SOURCES", [*machine.SOURCES, tmp_path])
    monkeypatch.setattr(machine, "build", machine.build.__wrapped__)
    store(start())
    assert turn(start(), PROMPT)[0].cached_tokens
    source.write_text("other")
    assert not turn(start(), PROMPT)[0].cached_tokens
    assert not files()


def test_files_in_the_clear_go_at_the_first_start(start, own_home):
    (old := own_home / "prefixes" / "0123456789abcdef").mkdir(parents=True)
    (old / "block.safetensors").write_text("72 101 108 108 111")
    (foreign := old.with_name("notes")).mkdir()
    start(disk_cache=0)
    assert list(old.parent.iterdir()) == [foreign]


def test_the_tag_is_whole_or_absent(tmp_path):
    tag, folder = tmp_path / "CACHEDIR.TAG", tmp_path / "setup"
    with pytest.raises(OSError, match="full"), folders.writing(tag):
        raise OSError(errno.ENOSPC, "the disk is full")
    assert not list(tmp_path.iterdir())
    tag.touch()  # as an earlier release could leave it
    folders.prepare(folder, "model")
    assert tag.read_text() == folders.TAG


def test_one_models_files_are_cleared(tmp_path):
    labels = ["maker/ant", "Maker/Ant@v2", "/hub/models--maker--ant/snapshots/1", "", "maker/ant-2"]
    for number, label in enumerate(labels):
        folders.prepare(folder := folders.folder_for(tmp_path, f"{number:016x}"), label)
        (folder / "a.sealed").touch()
    usage.clear(tmp_path / "nowhere", "maker/ant")
    usage.clear(tmp_path, "maker/ant")
    assert [one.model for one in usage.usage(tmp_path)] == ["maker/ant-2"]


def test_the_source_is_all_that_computes_a_pass():
    names = {path.name for folder in machine.SOURCES for path in folder.rglob("*")}
    assert names >= {"mixers.py", "eagle.py", "tower_ops.py", "attention.cpp", "recur.metal"}
