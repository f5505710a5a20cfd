"""Token-level conversations for the tiny tokenizer."""

import numpy as np

from quickset_engine import Request

START, END = 264, 265  # <|im_start|> and <|im_end|>
OPEN_REPLY = [START, 97, 10]


def message(seed, length=150):
    return [START, *np.random.default_rng(seed).integers(256, size=length).tolist(), END, 10]


def drain(engine):
    while engine.num_running or engine.num_waiting:
        engine.step()


def turn(engine, prompt, tokens=9):
    """The finished sequence, and the logprobs of its reply."""
    seq = engine.submit(Request(prompt, max_tokens=tokens, ignore_eos=True, logprobs=2))
    logprobs = []
    while not seq.finish_reason:
        logprobs += [logprob for _, update in engine.step() for logprob in update.logprobs]
    assert not seq.error
    return seq, logprobs


def follow_up(seq, seed=9, length=20):
    return [*seq.tokens, END, 10, *message(seed, length), *OPEN_REPLY]
