"""DFlash, DFlash2, DSpark and LiLiCorr: one pass guesses a whole block of tokens."""

import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ....backends import Backend
from ....cache.tree_cache import TreeCache
from ....models.joined import join_projections
from ....models.tree_model import TreeModel
from ....sampling.sampler import Sampler
from ....seq import Seq
from ...verdict import Verdict
from ..interface import Ask
from . import weights
from .backbone import Backbone
from .block_pass import BlockPass
from .config import BlockConfig
from .context import AuxContext, HiddenStateDrafter
from .frequent import FrequentHead
from .heads import BlockOutput, Independent, Markov, Selector
from .lattice import Lattice
from .lilicorr import Reranker
from .weights import Tensors

HEADS = {"dflash": Independent, "dflash2": Selector, "dspark": Markov, "lilicorr": Reranker}

SLOTS = 8  # a block is cut to a multiple of this, which is a tile of a GPU's matmul

# From the publishers' names to ours.
NAMES = {
    r"^model\.": "",
    r"^(candidate_selector|markov_head|lilicorr)\.": "head.",
    r"^(?=markov_w|gate_proj)": "head.",
    r"_codebook$": "_codebook.weight",
    r"\.attn\.in_proj_": ".in_proj.",
    r"\.attn\.": ".",
    r"feature_mlp\.0\.": "feature_norm.",
    r"(?<=feature_mlp\.)1|(?<=\.mlp\.)0": "up_proj",
    r"(?<=feature_mlp\.)3|(?<=\.mlp\.)2": "down_proj",
}
# DSpark's confidence, whose job calibration does; d2t's inverse; and what only training reads.
UNUSED = re.compile(r"confidence_(head|proj)\.|t2d$|verifier_(norm|lm_head)\.")


def build(config: BlockConfig, published: Tensors) -> tuple[Backbone, Tensors]:
    """An empty module for a checkpoint, and the checkpoint's tensors under the module's names."""
    tensors = {n: t for n, t in weights.renamed(published, NAMES).items() if not UNUSED.match(n)}
    has_sinks = "layers.0.self_attn.attention_sink_bias" in tensors
    module = Backbone(config, has_sinks or bool(config.settings.get("attention_sink_bias")))
    module.head = HEADS[config.kind](config)
    is_reduced = config.draft_vocab != config.vocab
    if "embed_tokens.weight" in tensors:
        module.embed_tokens = nn.Embedding(config.vocab, config.width)
    if "lm_head.weight" in tensors or is_reduced:
        module.lm_head = nn.Linear(config.width, config.draft_vocab, bias=False)
    if is_reduced:
        module.d2t = mx.zeros(config.draft_vocab, mx.int32)
    else:
        tensors.pop("d2t", None)  # all zero
    return module, tensors


class BlockDrafter(HiddenStateDrafter):
    breadth = 0

    def __init__(
        self,
        config: BlockConfig,
        published: Tensors,
        target: TreeModel,
        backend: Backend,
        bits: int | None = None,
    ) -> None:
        self.name, self.aux_layers = config.kind, config.aux_layers
        self._config, self._target, self._backend = config, target, backend
        self._target_dtype = target.embed(mx.array([0])).dtype
        self._dtype = weights.dtype_beside(self._target_dtype)
        self._module, tensors = build(config, published)
        published.clear()
        weights.install(self._module, tensors, self._dtype, backend, bits)
        if backend.traits.joins_projections:  # its queries come from other rows than its keys
            join_projections(self._module, [("k_proj", "v_proj"), ("gate_proj", "up_proj")])
        self._scale = config.settings.get("input_embedding_scale", default=1)
        if "embed_tokens" not in self._module:  # Gemma scales its embeddings outside the table
            owners = (m for m in target.module.modules() if hasattr(m, "embed_scale"))
            self._scale *= next((owner.embed_scale for owner in owners), 1)
        if "d2t" in self._module:
            self._tokens = weights.tokens_of(self._module.d2t, config.vocab)
        windows = [layer.window for layer in config.layers]
        width = len(config.aux_layers) * config.width
        super().__init__(windows, width, self._dtype, needs_newest=config.kind == "lilicorr")
        self._head = FrequentHead(target, config.vocab)
        mx.eval(self._lattices([self._specimen], [0], config.depths))  # so that a fault shows now

    def step(self, asks: Sequence[Ask]) -> None:
        seqs = [seq for seq, _ in asks]
        contexts: list[AuxContext] = [seq.drafting[self.name] for seq in seqs]
        if all(map(self.is_queued, seqs)):
            lattices = [context.ahead[1] for context in contexts]
        else:
            depths = max(root.reach for _, (root,) in asks)
            lattices = self._lattices(contexts, [seq.tokens[-1] for seq in seqs], depths, seqs)
        mx.eval(lattices)
        for (_, (root,)), lattice in zip(asks, lattices, strict=True):
            root.offer(self.name, lattice.offer())

    def queue(self, seqs: Sequence[Seq], verdicts: Sequence[Verdict], depths: int) -> None:
        contexts: list[AuxContext] = [seq.drafting[self.name] for seq in seqs]
        for context in contexts:
            context.keep(0)
        lattices = self._lattices(contexts, [v.anchor for v in verdicts], depths, seqs, verdicts)
        mx.async_eval(lattices)
        for seq, context, lattice in zip(seqs, contexts, lattices, strict=True):
            context.ahead = seq.timings.rounds + 1, lattice

    def is_queued(self, seq: Seq) -> bool:
        return bool(seq.drafting[self.name].ahead[0] == seq.timings.rounds)

    def compute(self, context: AuxContext, tokens: Sequence[int], count: int) -> None:
        (rows,) = self._module.contexts([context.uncomputed[:count]])
        current = BlockPass([context.cache], [count], 0, self._backend)
        for layer in self._module.layers:
            layer.self_attn.store(rows, current)

    def _lattices(
        self,
        contexts: list[AuxContext],
        anchors: Sequence[Any],
        depths: int,
        seqs: Sequence[Seq] = (),
        verdicts: Sequence[Verdict] = (),
    ) -> list[Lattice]:
        """Run one pass for all sequences, and score so many depths."""
        config, skipped = self._config, self._config.block_size - self._config.depths
        # LiLiCorr's candidates attend to those of all depths.
        depths = config.depths if config.kind == "lilicorr" else min(depths, config.depths)
        size = min(config.block_size, SLOTS * -(-(skipped + depths) // SLOTS))
        masks = mx.array([[config.settings.get("mask_token_id")] * (size - 1)] * len(anchors))
        firsts = mx.stack(list(anchors)) if verdicts else mx.array(list(anchors))
        blocks = mx.concatenate([firsts[:, None], masks], axis=1)
        states = [context.uncomputed for context in contexts]
        for index, context in enumerate(contexts):
            context.num_computed = len(context.uncomputed)
            if verdicts:
                tree = cast(TreeCache, seqs[index].cache).aux_states(context).astype(self._dtype)
                states[index] = mx.concatenate([context.uncomputed, tree])
        caches, counts = [context.cache for context in contexts], [*map(len, states)]
        current = BlockPass(caches, counts, size, self._backend, verdicts)
        rows, x = self._module.contexts(states), self._embed(blocks)
        hidden = self._module(x if self._scale == 1 else x * self._scale, rows, current)
        hidden = hidden[:, skipped : skipped + depths]
        logits, lattices = self._logits(hidden, seqs), []
        tools = self._backend, self._embed, self._tokens_of
        for i, (context, seq, verdict) in enumerate(zip_longest(contexts, seqs, verdicts)):
            own, perturb = logits[i : i + 1].squeeze(0), None
            if seq and "d2t" not in self._module:  # penalties and noise go by the target's ids
                own = seq.sampler.penalised(own)
                perturb = self._perturb(seq.sampler, context.length + 1, depths, verdict)
            newest = rows[i][verdict.leaf + context.num_computed][None] if verdict else rows[i][-1:]
            block = BlockOutput(blocks[i, :1], hidden[i], own, newest, *tools, perturb)
            lattices.append(self._module.head(block))
        return lattices

    def _embed(self, tokens: mx.array) -> mx.array:
        x: mx.array = self._module.get("embed_tokens", self._target.embed)(tokens)
        return x.astype(self._dtype)

    def _logits(self, hidden: mx.array, seqs: Sequence[Seq]) -> mx.array:
        if "lm_head" in self._module:
            logits: mx.array = self._module.lm_head(hidden)
        else:
            logits = self._head(hidden.astype(self._target_dtype), seqs)
        if multiplier := self._config.settings.get("output_multiplier"):
            logits = logits * multiplier
        if cap := self._config.settings.get("final_logit_softcapping"):
            logits = cap * mx.tanh(logits / cap)
        return logits

    def _tokens_of(self, ids: mx.array) -> mx.array:
        return self._tokens[ids] if "d2t" in self._module else ids

    def _perturb(
        self, sampler: Sampler, first: int, depths: int, verdict: Verdict | None
    ) -> Callable[[mx.array, list[int]], mx.array] | None:
        """`first` is the position after this round's anchor. A verdict moves the block on."""
        if sampler.is_greedy:
            return None

        def perturb(logits: mx.array, own: list[int]) -> mx.array:
            if not verdict:
                return sampler.scores(self._backend, logits, [first + depth for depth in own])
            starts = np.array(verdict.tree.depths)[:, None] + 1
            table = np.asarray(sampler.keys(range(first, first + starts.max() + depths)))
            keys = mx.array(table[starts + own])[verdict.leaf]
            return sampler.perturbed(self._backend, logits, keys)

        return perturb
