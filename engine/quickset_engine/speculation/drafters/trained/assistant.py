"""Gemma 4's assistants: a few layers that have queries, and read the target's keys and values.

A row joins a token with the hidden state before it: the target's for the anchor, and the parent's
output for a guess. All rows sit at the history's last position, and none sees another.
"""

from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text
from mlx_lm.models.switch_layers import SwitchLinear

from ....backends import AttentionMetadata, Backend, Layout
from ....backends.ops.attention import as_last_row
from ....cache.interface import Rebuilt
from ....cache.kv import KeyValues
from ....cache.tree_cache import TreeCache
from ....checkpoints import Checkpoint
from ....errors import LoadError
from ....models import Model, seam
from ....models.tree_model import TreeModel
from ....seq import Seq
from ....tree import Tree
from ...builder import Node
from ..interface import Ask
from . import weights
from .config import Json
from .context import MAX_QUEUED
from .offers import offer_best
from .weights import Tensors

MODEL_TYPES = "gemma4_assistant", "gemma4_unified_assistant"
UNSCORED = -1e4  # the logit outside the chosen clusters. Finite, as a grammar may forbid the rest

Sources = Sequence[tuple[KeyValues, int]]  # for each sequence, a layer of the target and its rows


class ClusteredHead(nn.Module):
    """Scores only the tokens of the few clusters that suit a row best."""

    def __init__(self, config: Json, width: int, vocab: int) -> None:
        super().__init__()
        count = config.get("num_centroids", 2048)
        self._chosen = config.get("centroid_intermediate_top_k", 32)
        self.gate = nn.Linear(width, count, bias=False)
        self.table: seam.Module = SwitchLinear(width, vocab // count, count, bias=False)
        self.tokens = mx.zeros((count, vocab // count), mx.int32)

    def __call__(self, x: mx.array) -> mx.array:
        chosen = mx.argpartition(self.gate(x), -self._chosen, axis=-1)[:, -self._chosen :]
        scores = self.table(x[:, None, None], chosen).flatten(1)
        blank = mx.full((len(x), self.tokens.size), UNSCORED, scores.dtype)
        return mx.put_along_axis(blank, self.tokens[chosen].flatten(1), scores, axis=-1)


class Assistant(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        args = gemma4_text.ModelArgs.from_dict(config["text_config"])
        args.num_kv_shared_layers = args.num_hidden_layers
        outer, width = config["backbone_hidden_size"], args.hidden_size
        self.pre_projection = nn.Linear(2 * outer, width, bias=False)
        self.layers = [gemma4_text.DecoderLayer(args, i) for i in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(width, args.rms_norm_eps)
        self.post_projection = nn.Linear(width, outer, bias=False)
        self.lm_head = (
            ClusteredHead(config, width, args.vocab_size)
            if config.get("use_ordered_embeddings")
            else nn.Linear(width, args.vocab_size, bias=False)
        )


def arrange(config: Json, published: Tensors) -> Tensors:
    """The tensors as `Assistant` has them. Its own embedding serves only as its head."""
    is_tied = config.get("tie_word_embeddings", True) or config.get("use_ordered_embeddings")
    unused = "lm_head." if is_tied else "model.embed_tokens."
    tensors = {name: tensor for name, tensor in published.items() if not name.startswith(unused)}
    tensors = weights.renamed(tensors, {r"^model\.": "", r"^embed_tokens\.": "lm_head."})
    if (order := tensors.pop("masked_embedding.token_ordering", None)) is None:
        return tensors
    tokens = order.astype(mx.int32).reshape(config.get("num_centroids", 2048), -1)
    tensors = {n: t[tokens] if n.startswith("lm_head.") else t for n, t in tensors.items()}
    rules = {r"^lm_head\.": "lm_head.table.", r"^masked_embedding\.centroids\.": "lm_head.gate."}
    return weights.renamed(tensors, rules) | {"lm_head.tokens": tokens}


class Newest(Rebuilt):
    """The target's last hidden state. Any pass brings a new one, so there is nothing to pass on."""

    reads_prompt = False

    def __init__(self, layer: int, hidden: mx.array) -> None:
        self.aux_layers = (layer,)
        self.queued: list[mx.array] = []
        self.hidden = hidden  # [1, width]
        self.outputs: dict[Node, mx.array] = {}  # of this round's rows


class AssistantDrafter:
    name = "assistant"
    breadth = 4
    is_free = False
    is_trimmable = True

    def __init__(
        self, config: Json, tensors: Tensors, target: TreeModel, backend: Backend, bits: int | None
    ) -> None:
        self._target, self._backend = target, backend
        self._module = module = Assistant(config)
        self._blank = mx.zeros_like(target.embed(mx.array([0])))
        weights.install(module, tensors, self._blank.dtype, backend, bits)
        for layer in module.layers:
            seam.rebind(layer.self_attn, scaled_dot_product_attention=self._attend)
        # Of the target's sliding layers and of its full ones, the last that keeps a cache.
        caches = enumerate(cast(list[KeyValues], target.new_cache().layers))
        self._sources = {bool(layer.window): index for index, layer in caches}

    def new_state(self) -> Newest:
        return Newest(self._target.num_layers, self._blank)

    def footprint(self, tokens: int, rows: int) -> int:
        return 2 * (rows + MAX_QUEUED) * self._blank.nbytes

    def catch_up(self, seq: Seq) -> None:
        state: Newest = seq.drafting[self.name]
        if state.queued:
            state.hidden = state.queued[-1][-1:]
        state.queued, state.outputs = [], {}

    def step(self, asks: Sequence[Ask]) -> None:
        states: list[Newest] = [seq.drafting[self.name] for seq, _ in asks]
        # Another source's guesses come in runs. Their tokens are known, so no level needs a wait.
        while level := [
            (a.seq, s, n) for a, s in zip(asks, states, strict=True) if (n := _ready(a, s))
        ]:
            self._run(level)
        rows = [s.outputs[n] for s, ask in zip(states, asks, strict=True) for n in ask.nodes]
        offer_best(self.name, asks, self._module.lm_head(mx.concatenate(rows)), self._backend)

    def _run(self, level: Sequence[tuple[Seq, Newest, list[Node]]]) -> None:
        module = self._module
        rows = [(seq, state, node) for seq, state, nodes in level for node in nodes]
        embeddings = self._target.embed(mx.array([node.token for *_, node in rows]))
        before = [
            module.post_projection(state.outputs[node.parent]) if node.parent else state.hidden
            for _, state, node in rows
        ]
        halves = [embeddings * embeddings.shape[-1] ** 0.5, mx.concatenate(before)]
        x = module.pre_projection(mx.concatenate(halves, axis=-1))[None]
        positions = seam.Positions(mx.array([seq.cache.length - 1 for seq, *_ in rows]))
        for layer in module.layers:
            index = self._sources[layer.self_attn.is_sliding]
            sources = [(cast(TreeCache, s.cache).layers[index], len(n)) for s, _, n in level]
            x, *_ = layer(x, shared_kv=(sources, None), offset=positions)
        outputs = mx.split(module.norm(x).squeeze(0), len(rows))
        for (_, state, node), output in zip(rows, outputs, strict=True):
            state.outputs[node] = output

    def _attend(self, q: mx.array, sources: Sources, _: None, scale: float, **_kw: Any) -> mx.array:
        """The rows have no keys of their own, and see what the history's last token saw."""
        op, outputs = self._backend.attention, []
        for layer, rows in sources:
            last = AttentionMetadata(Layout(Tree.chain([0])), layer.past - 1, scale, layer.window)
            outputs.append(
                as_last_row(op, q[:, :, :rows], layer.buffers[0], layer.buffers[-1], last)
            )
            q = q[:, :, rows:]
        return mx.concatenate(outputs, axis=2)


def load(
    draft: Checkpoint, target: Checkpoint, model: Model, backend: Backend, bits: int | None
) -> AssistantDrafter:
    refusal = f"the drafter {draft.name} does not fit {target.name}"
    if not str(target.config.get("model_type")).startswith("gemma4"):
        raise LoadError(f"{refusal}: an assistant drafts only for Gemma 4")
    with draft.reading("config.json"):
        ours, theirs = (gemma4_text.ModelArgs.from_dict(c.text_config) for c in (draft, target))
        for key, stated, actual in (
            ("backbone_hidden_size", draft.config["backbone_hidden_size"], theirs.hidden_size),
            ("vocab_size", ours.vocab_size, target.vocab),
            ("head_dim", ours.head_dim, theirs.head_dim),
            ("global_head_dim", ours.global_head_dim, theirs.global_head_dim),
        ):
            if stated != actual:
                raise LoadError(f"{refusal}: its {key} is {stated}, but the model has {actual}")
    assert isinstance(model, TreeModel)
    if not model.is_whole:
        raise LoadError(f"{refusal}: it reads the last layers' caches, which another rank holds")
    with draft.reading("weights"):
        tensors = arrange(draft.config, weights.read_tensors(draft.path))
        return AssistantDrafter(draft.config, tensors, model, backend, bits)


def _ready(ask: Ask, state: Newest) -> list[Node]:
    """The nodes that have not run, and whose parents have."""
    done = state.outputs
    return [n for n in ask.nodes if n not in done and (not n.parent or n.parent in done)]
