"""From a block's hidden states to a lattice: the heads of DFlash, DFlash2 and DSpark."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from ....backends import Backend
from .config import BlockConfig
from .lattice import NO_ROW, WIDTH, Lattice

BEAM = 4  # paths that DSpark follows at each depth


@dataclass(frozen=True)
class BlockOutput:
    """What a head may use of one sequence's pass. Row 0 predicts the token after the anchor."""

    anchor: mx.array  # [1]
    hidden: mx.array  # [depths, width]
    logits: mx.array  # [depths, draft vocabulary]
    context: mx.array  # the newest rows, [rows, width]
    backend: Backend
    embed: Callable[[mx.array], mx.array]
    tokens_of: Callable[[mx.array], mx.array]  # from ids in the draft vocabulary
    # Adds the noise with which the target will draw at these rows' depths. None if it adds none.
    perturb: Callable[[mx.array, list[int]], mx.array] | None

    def top(self, logits: mx.array, depths: list[int], count: int) -> tuple[mx.array, mx.array]:
        """Each row's most likely draws and their probabilities."""
        ids, probs = self.backend.top(
            self.perturb(logits, depths) if self.perturb else logits, count
        )
        return self.tokens_of(ids), probs

    def lattice(self, tokens: mx.array, scores: mx.array) -> Lattice:
        """`Lattice.of_pairs`, with each candidate's noise added to its scores."""
        if self.perturb:
            noisy = self.perturb(self.logits, list(range(len(tokens))))
            noise = mx.take_along_axis(noisy, tokens, -1) - self.logits_of(tokens)
            scores = scores + noise[:, None]
        return Lattice.of_pairs(tokens, scores)

    def logits_of(self, tokens: mx.array) -> mx.array:
        return mx.take_along_axis(self.logits, tokens, -1).astype(mx.float32)


class Independent(nn.Module):
    """DFlash: a position's candidates are the same after any parent."""

    def __init__(self, _config: BlockConfig) -> None:
        super().__init__()

    def __call__(self, block: BlockOutput) -> Lattice:
        tokens, probs = block.top(block.logits, list(range(len(block.logits))), WIDTH)
        return Lattice(tokens[:, None], probs[:, None], mx.zeros_like(tokens[:, None]))


class Selector(nn.Module):
    """DFlash2: a candidate's logit, plus a low-rank score for following its parent."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        rank = config.settings.number("selector_rank")
        self.count = config.settings.number("selector_top_k")
        self.hidden_projection = nn.Linear(config.width, rank, bias=False)
        self.predecessor_codebook = nn.Embedding(config.vocab, rank)
        self.successor_codebook = nn.Embedding(config.vocab, rank)

    def __call__(self, block: BlockOutput) -> Lattice:
        tokens, _ = block.backend.top(block.logits, self.count)
        parents = mx.concatenate([mx.broadcast_to(block.anchor, (1, self.count)), tokens[:-1]])
        before = self.predecessor_codebook(parents) * self.hidden_projection(block.hidden)[:, None]
        after = self.successor_codebook(tokens)
        pairs = before.astype(mx.float32) @ after.astype(mx.float32).swapaxes(1, 2)
        return block.lattice(tokens, block.logits_of(tokens)[:, None] + pairs)


class Markov(nn.Module):
    """DSpark: the parent adds a bias to all logits, so it can promote any token.

    Each parent costs a row of the whole vocabulary. So only a beam of the most probable paths is
    followed, without leaving the device, and other candidates are leaves.
    """

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        rank = config.settings.number("markov_rank")
        self.markov_w1 = nn.Embedding(config.vocab, rank)
        self.markov_w2 = nn.Linear(rank, config.draft_vocab, bias=False)
        if config.settings.get("markov_head_type", default="").lower() == "gated":
            self.gate_proj = nn.Linear(config.width + rank, rank)

    def __call__(self, block: BlockOutput) -> Lattice:
        parents, scores = mx.repeat(block.anchor, BEAM), mx.array([1.0] + [0.0] * (BEAM - 1))
        # The best child of row 0 always gets row 0, so the published chain is among the paths.
        is_chain = mx.arange(BEAM * WIDTH) == 0
        levels = []
        for depth, (logits, hidden) in enumerate(zip(block.logits, block.hidden, strict=True)):
            tokens, probs = block.top(logits + self._bias(parents, hidden), [depth] * BEAM, WIDTH)
            paths = (scores[:, None] * probs).flatten()
            order = mx.argsort(-(paths + is_chain))
            parents, scores = tokens.flatten()[order[:BEAM]], paths[order[:BEAM]]
            levels.append((tokens, probs, mx.argsort(order).reshape(BEAM, WIDTH)))
        tokens, probs, ranks = (mx.stack(list(tables)) for tables in zip(*levels, strict=True))
        return Lattice(tokens, probs, mx.where(ranks < BEAM, ranks.astype(mx.int32), NO_ROW))

    def _bias(self, parents: mx.array, hidden: mx.array) -> mx.array:
        memory = self.markov_w1(parents)
        if "gate_proj" in self:
            both = mx.concatenate([mx.broadcast_to(hidden, (BEAM, len(hidden))), memory], axis=-1)
            memory = memory * mx.sigmoid(self.gate_proj(both))
        bias: mx.array = self.markov_w2(memory)
        return bias
