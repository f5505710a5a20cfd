"""Prefill speed, how its cost grows with the prompt, and what a stored prefix saves.

Usage: python benchmarks/long_prompts.py [MODEL [BITS]]
"""

import sys

import mlx.core as mx

from quickset_engine import Engine, Options, Request
from quickset_engine.loading.catalog import DEFAULT_MODEL
from quickset_server.bench.prompts import filler


def main(model: str = DEFAULT_MODEL, bits: str = "") -> None:
    engine = Engine(model, Options(quantize=int(bits) if bits else None))
    weights = engine.stats().weights

    def first_token_s(prompt: list[int], tokens: int = 1) -> tuple[float, list[int]]:
        updates = list(engine.generate(Request(prompt, max_tokens=tokens, ignore_eos=True)))
        return updates[0].timings.ttft_ms / 1e3, [t for u in updates for t in u.tokens]

    for length in 410, 512, 4096:
        engine.scheduler.prefix_cache.shrink(0)
        mx.reset_peak_memory()
        history = engine.tokenizer.encode(filler(length // 8, seed=length), verbose=False)[:length]
        cold, reply = first_token_s(history, tokens=16)
        extra = (mx.get_peak_memory() - weights) / 1e6
        print(f"{length} tokens: {cold:.2f} s, {length / cold:.0f} tokens/s, peak +{extra:.0f} MB")
    follow_up = engine.tokenizer.encode(
        "\nThank you. And what was the weather like on day seven?\n"
    )
    warm, _ = first_token_s(history + reply + follow_up)
    print(f"follow-up: {warm:.2f} s, {warm / cold:.1%} of the cold time (target 5%)")


if __name__ == "__main__":
    main(*sys.argv[1:])
