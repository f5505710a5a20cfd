"""What the prefix store saves and costs, around a history of 4,096 tokens.

Usage: python benchmarks/prefixes.py [MODEL | hybrid] [BITS]
The hybrid is a Qwen3.5 of 70M random weights.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from harness import tiny_model

from quickset_engine import Engine, Options, Request, Update
from quickset_engine.cache import seal
from quickset_engine.cache.prefixes import PrefixStore
from quickset_engine.loading.catalog import DEFAULT_MODEL
from quickset_engine.loading.loaded import LoadedModel
from quickset_server.bench.prompts import filler

HYBRID = {"hidden_size": 768, "intermediate_size": 2560, "num_hidden_layers": 8, "head_dim": 128}
HYBRID |= {"full_attention_interval": 4, "linear_num_value_heads": 8, "linear_num_key_heads": 4}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID |= {"max_position_embeddings": 8192, "dtype": "bfloat16"}


def turn(engine: Engine, prompt: list[int], tokens: int = 16) -> tuple[list[int], list[Update]]:
    updates = list(engine.generate(Request(prompt, max_tokens=tokens, ignore_eos=True, logprobs=1)))
    return prompt + [token for update in updates for token in update.tokens], updates


def forget_files(folder: Path) -> None:
    """So that they come from the disk, and not from the system's memory."""
    os.sync()
    for path in folder.rglob("*.sealed"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def timing_seals() -> Iterator[dict[str, float]]:
    """Sum up the ms that go into finding files without an index, and into decrypting them."""
    ms = {"finding": 0.0, "decrypting": 0.0}

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            ms[part] += 1e3 * (time.perf_counter() - start)
            return result

        return call

    with (
        mock.patch.object(PrefixStore, "find_on_disk", timed("finding", PrefixStore.find_on_disk)),
        mock.patch.object(seal.Cipher, "open", timed("decrypting", seal.Cipher.open)),
    ):
        yield ms


def measure(model: LoadedModel) -> None:
    def message(seed: int, length: int) -> list[int]:
        text = model.tokenizer.encode(filler(length // 4, seed=seed), verbose=False)
        return [seed, *text[: length - 2], min(model.tokenizer.eos_token_ids)]

    first, opening = Engine(model), message(20, 4096)
    history, cold = turn(first, opening + message(21, 24))
    cold_ms, one = cold[0].timings.ttft_ms, first.scheduler.prefix_cache.store.nbytes
    first.save()
    print(f"cold: {cold_ms / 1e3:.2f} s, {first.stats().disk_written / 1e6:.0f} MB written")

    follow_up, found = history + message(22, 24), []
    for source in "the system's file cache", "disk", "memory":
        if source == "disk":
            forget_files(model.options.home)
        with timing_seals() as sealing:
            history, updates = turn(first if source == "memory" else Engine(model), follow_up)
        found.append([logprob for update in updates for logprob in update.logprobs])
        ms = updates[0].timings.ttft_ms
        print(f"follow-up from {source}: {ms / 1e3:.2f} s, {ms / cold_ms:.1%} of cold (target 5%)")
        parts = ", ".join(f"{part} {own:.1f} ms" for part, own in sealing.items())
        print(f"  sealing: {sum(sealing.values()) / ms:.1%} of that (target 10%): {parts}")
    print(f"the same logprobs: {found[0] == found[1] == found[2]}")

    first.save()
    before = set(model.options.home.rglob("*.sealed"))
    turn(first, history + message(23, 184))
    first.save()
    sizes = sorted(p.stat().st_size for p in set(model.options.home.rglob("*.sealed")) - before)
    print("a turn of 200 tokens wrote files of", ", ".join(f"{n / 1e6:.1f} MB" for n in sizes))

    first.scheduler.prefix_cache.shrink(0)
    for seed in range(30, 46):
        turn(first, opening + message(seed, 24), tokens=4)
    many = first.scheduler.prefix_cache.store.nbytes
    print(f"16 conversations: {many / 1e6:.0f} MB, {many / one:.2f} times one (target 1.5)")

    plain = Engine(model)
    plain.scheduler.prefix_cache.store.tiers.disk = None
    ratios = []
    for seed in range(50, 54):
        pair = (first, plain) if seed % 2 else (plain, first)
        ms = {e: turn(e, message(seed, 256), 48)[1][-1].timings.decode_ms for e in pair}
        ratios.append(ms[plain] / ms[first])
    print(f"decoding with the disk tier: {median(ratios):.2f} of that without (target 0.98)")


def main(name: str = DEFAULT_MODEL, bits: str = "") -> None:
    if name == "hybrid":
        with tiny_model("qwen3_5", **HYBRID) as folder:
            return main(folder, bits)
    options = Options(quantize=int(bits) if bits else None, rows=4)
    model = LoadedModel.load(name, options)
    with tempfile.TemporaryDirectory(dir=options.home) as home:
        model.options = replace(options, home=Path(home), disk_cache=10**10)
        return measure(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
