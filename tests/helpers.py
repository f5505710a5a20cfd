"""Random trees, scripted models and drafters, and short ways to run a request."""

import mlx.core as mx
import numpy as np

import tiny
from quickset_engine import Request
from quickset_engine.host import Finder, Offers
from quickset_engine.speculation.builder import Guess
from quickset_engine.speculation.drafters.lookup import Index
from quickset_engine.tree import Tree

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def random_tree(rng, rows, vocab=256):
    parents = [-1, *(int(rng.integers(max(0, row - 4), row)) for row in range(1, rows))]
    return Tree(tuple(rng.integers(vocab, size=rows).tolist()), tuple(parents))


def floats(array):
    return np.array(array.astype(mx.float32))


def run(engine, prompt, **fields):
    """The reply's tokens, its text, and its last update."""
    updates = list(engine.generate(Request(prompt, **fields)))
    return [t for u in updates for t in u.tokens], "".join(u.text for u in updates), updates[-1]


def find_models(default, options, offer=(), folders=()):
    return Finder(Offers(default, offer, folders), options).at_start()


def spell(tokenizer, *pieces):
    """One token for each piece that is a token, and one for each byte of the others."""
    vocab = tokenizer.get_vocab()
    tokens = []
    for piece in pieces:
        whole = vocab.get(piece.replace(" ", "Ġ"))
        tokens += (
            [whole] if whole is not None else tokenizer.encode(piece, add_special_tokens=False)
        )
    return tokens


class Script:
    """Makes an engine's target write given tokens, and gives it a drafter that knows them.

    The real model still runs, so caches and commits are real. Only its logits are replaced.
    """

    name, breadth, is_free, is_trimmable = "oracle", 0, True, True

    def __init__(self, engine, oracle=True):
        self.tokens = []
        self.before_pass = lambda: None
        self._engine = engine
        self._forward = engine.model.target.forward
        engine.model.target.forward = self._scripted_forward
        if oracle:
            engine.planner.drafters = [self]

    def write(self, *pieces):
        self.tokens = spell(self._engine.tokenizer, *pieces)

    def _token(self, index):
        return self.tokens[index % len(self.tokens)]

    def _scripted_forward(self, segments):
        self.before_pass()
        results = []
        for segment, logits in zip(segments, self._forward(segments), strict=True):
            (seq,) = [s for s in self._engine.scheduler.running if s.cache is segment.cache]
            first = segment.cache.length + 1 - len(seq.request.prompt)
            depths = segment.tree.depths[len(segment.tree) - segment.outputs :]
            wanted = mx.array([self._token(first + depth) for depth in depths], mx.int32)
            results.append(logits * 0 + 100 * (wanted[:, None] == mx.arange(tiny.VOCAB)))
        return results

    def new_state(self):
        return Index()

    def catch_up(self, seq):
        pass

    def step(self, asks):
        def offer(index):
            return lambda: [Guess(self._token(index), 0.99, offer(index + 1))]

        for seq, (root,) in asks:
            root.offer(self.name, offer(len(seq.reply)))


def cached_and_resumed(model, cache):
    """A copy of a cache, by way of its slots and its snapshot."""
    twin = model.new_cache()
    twin.restore(cache.length, cache.slots(0, cache.length) | cache.snapshot())
    return twin


def cache_bytes(cache):
    return sum(array.nbytes for layer in cache.layers for array in layer.arrays)
