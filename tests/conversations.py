"""Token-level conversations for the tiny tokenizer."""

from pathlib import Path

import numpy as np

from quickset_engine import Request
from quickset_engine.cache import seal, spans
from quickset_engine.cache.prefix import Prefix

START, END = 264, 265  # <|im_start|> and <|im_end|>
OPEN_REPLY = [START, 97, 10]


def message(seed, length=150):
    return [START, *np.random.default_rng(seed).integers(256, size=length).tolist(), END, 10]


def drain(engine):
    while engine.num_running or engine.num_waiting:
        engine.step()


def turn(engine, prompt, tokens=9, **fields):
    """The finished sequence, and the logprobs of its reply."""
    seq = engine.submit(Request(prompt, max_tokens=tokens, ignore_eos=True, logprobs=2, **fields))
    logprobs = []
    while not seq.finish_reason:
        logprobs += [logprob for _, update in engine.step() for logprob in update.logprobs]
    assert not seq.error
    return seq, logprobs


def follow_up(seq, seed=9, length=20):
    return [*seq.tokens, END, 10, *message(seed, length), *OPEN_REPLY]


def opened(engine, tokens, scope=""):
    """Each file that someone with these tokens can open, with its end and its header."""
    disk, found = engine.scheduler.prefix_cache.store.tiers.disk, []
    secrets = Prefix.of(np.array(tokens, np.int64), scope).secrets(range(len(tokens) + 1))
    for end, secret in enumerate(secrets):
        for kind in spans.SLOTS, spans.SNAPSHOT:
            if (path := Path(disk._path(secret + kind))).exists():
                with path.open("rb") as file:
                    found.append((path, end, seal.Reader(file, secret + kind + disk._setup).header))
    return found
