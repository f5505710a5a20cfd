"""DFlash, DFlash2, DSpark and LiLiCorr: one pass guesses a whole block of tokens."""

import re
from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn

from ....backends import Backend
from ....models.tree_model import TreeModel
from ....sampling.sampler import Sampler
from ..interface import Ask
from . import weights
from .backbone import Backbone
from .block_pass import BlockPass
from .config import BlockConfig
from .context import AuxContext, HiddenStateDrafter
from .heads import BlockOutput, Independent, Markov, Selector
from .lattice import Lattice
from .lilicorr import Reranker
from .weights import Tensors

HEADS = {"dflash": Independent, "dflash2": Selector, "dspark": Markov, "lilicorr": Reranker}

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
        self._scale = config.settings.get("input_embedding_scale", default=1)
        if "embed_tokens" not in self._module:  # Gemma scales its embeddings outside the table
            owners = (m for m in target.module.modules() if hasattr(m, "embed_scale"))
            self._scale *= next((owner.embed_scale for owner in owners), 1)
        if "d2t" in self._module:
            self._tokens = weights.tokens_of(self._module.d2t, config.vocab)
        windows = [layer.window for layer in config.layers]
        width = len(config.aux_layers) * config.width
        super().__init__(windows, width, self._dtype, needs_newest=config.kind == "lilicorr")
        mx.eval(
            self._lattices([self._specimen], [0], [None], config.depths)
        )  # so that a fault shows at load

    def step(self, asks: Sequence[Ask]) -> None:
        contexts = [seq.drafting[self.name] for seq, _ in asks]
        anchors = [seq.tokens[-1] for seq, _ in asks]
        depths = max(root.reach for _, (root,) in asks)
        lattices = self._lattices(contexts, anchors, [seq.sampler for seq, _ in asks], depths)
        mx.eval(lattices)
        for (_, (root,)), lattice in zip(asks, lattices, strict=True):
            root.offer(self.name, lattice.offer())

    def compute(self, context: AuxContext, tokens: Sequence[int], count: int) -> None:
        (rows,) = self._module.contexts([context.uncomputed[:count]])
        current = BlockPass([context.cache], [count], 0, self._backend)
        for layer in self._module.layers:
            layer.self_attn.store(rows, current)

    def _lattices(
        self,
        contexts: list[AuxContext],
        anchors: list[int],
        samplers: Sequence[Sampler | None],
        depths: int,
    ) -> list[Lattice]:
        """One pass for all sequences.

        A shorter block would change every slot. So all slots run, and only `depths` are scored.
        """
        config, settings = self._config, self._config.settings
        masks = [settings.get("mask_token_id")] * (config.block_size - 1)
        blocks = mx.array([[anchor, *masks] for anchor in anchors])
        for context in contexts:
            context.num_computed = len(context.uncomputed)
        caches, counts = [c.cache for c in contexts], [c.num_computed for c in contexts]
        current = BlockPass(caches, counts, config.block_size, self._backend)
        rows = self._module.contexts([context.uncomputed for context in contexts])
        x = self._embed(blocks) * self._scale
        hidden = self._module(x, rows, current)[:, -config.depths :]
        if config.kind != "lilicorr":  # whose candidates attend to those of all depths
            hidden = hidden[:, :depths]
        logits = self._logits(hidden)
        tools = self._backend, self._embed, self._tokens_of
        perturbs = map(self._perturb, samplers, contexts)
        return [
            self._module.head(
                BlockOutput(blocks[i, :1], hidden[i], logits[i], rows[i], *tools, perturb)
            )
            for i, perturb in enumerate(perturbs)
        ]

    def _embed(self, tokens: mx.array) -> mx.array:
        x: mx.array = self._module.get("embed_tokens", self._target.embed)(tokens)
        return x.astype(self._dtype)

    def _logits(self, hidden: mx.array) -> mx.array:
        if "lm_head" in self._module:
            logits: mx.array = self._module.lm_head(hidden)
        else:
            logits = self._target.head(hidden.astype(self._target_dtype))
        if multiplier := self._config.settings.get("output_multiplier"):
            logits = logits * multiplier
        if cap := self._config.settings.get("final_logit_softcapping"):
            logits = cap * mx.tanh(logits / cap)
        return logits

    def _tokens_of(self, ids: mx.array) -> mx.array:
        return self._tokens[ids] if "d2t" in self._module else ids

    def _perturb(
        self, sampler: Sampler | None, context: AuxContext
    ) -> Callable[[mx.array, list[int]], mx.array] | None:
        """The noise goes by the target's ids, so it does not fit a reduced vocabulary."""
        if not sampler or sampler.is_greedy or "d2t" in self._module:
            return None
        first = context.length + 1
        return lambda logits, depths: sampler.scores(
            self._backend, logits, [first + d for d in depths]
        )
