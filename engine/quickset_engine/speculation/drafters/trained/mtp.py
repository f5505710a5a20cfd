"""Qwen's multi-token prediction head: one more layer of the target, run once for each level."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from ....backends import Backend
from ....models import Segment
from ....models.passes import Pass
from ....models.tree_model import TreeModel
from ....tree import Tree
from ...builder import Node
from ..interface import Ask
from . import weights
from .config import Json
from .context import TappedContext, TappingDrafter
from .offers import offer_best
from .weights import Tensors

PREFIX = re.compile(r"(?:^|\.)mtp\.(.+)")
EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(.+)")


class Head(nn.Module):
    """A row joins a token with the hidden state that predicted it, and predicts the next token."""

    def __init__(self, text_config: Json) -> None:
        super().__init__()
        args = qwen3_5.TextModelArgs.from_dict({**text_config, "full_attention_interval": 1})
        norm = partial(nn.RMSNorm, args.hidden_size, args.rms_norm_eps)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norm(), norm(), norm()
        self.fc = nn.Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        depth = text_config.get("mtp_num_hidden_layers") or 1
        self.layers = [qwen3_5.DecoderLayer(args, index) for index in range(depth)]

    def __call__(self, embeddings: mx.array, hidden: mx.array, current: Pass) -> mx.array:
        halves = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)]
        x = self.fc(mx.concatenate(halves, axis=-1))
        for layer, view in zip(self.layers, current.views(), strict=True):
            x = layer(x, view.make_mask(x.shape[1]), view)
        y: mx.array = self.norm(x)
        return y


def embedded_head(published: Tensors) -> Tensors:
    """The head's tensors among a whole model's. Converting a model for MLX usually drops them."""
    return {
        match[1]: tensor for name, tensor in published.items() if (match := PREFIX.search(name))
    }


def arrange(published: Tensors) -> Tensors:
    """The head's tensors as `Head` has them."""
    tensors = _stack_experts(embedded_head(published) or dict(published))
    # Qwen stores a norm's gain less 1, and a converter may or may not have added that. This one
    # gain tells which: it is between 0 and 1.
    gain = tensors.get("pre_fc_norm_embedding.weight")
    is_original = any("conv1d.weight" in name and t.shape[-1] > 1 for name, t in published.items())
    if is_original or (gain is not None and gain.astype(mx.float32).mean() < 0):
        tensors |= {n: t.astype(mx.float32) + 1 for n, t in tensors.items() if "norm" in n}
    return tensors


def _stack_experts(tensors: Tensors) -> Tensors:
    """Experts come one by one, or stacked, with the gate and up projections as one."""
    stacks: defaultdict[str, dict[int, mx.array]] = defaultdict(dict)
    for name in list(tensors):
        mlp, _, part = name.partition(".experts.")
        if match := EXPERT.fullmatch(name):
            stacks[f"{mlp}.switch_mlp.{match[3]}"][int(match[2])] = tensors.pop(name)
        elif part == "down_proj":
            tensors[f"{mlp}.switch_mlp.down_proj.weight"] = tensors.pop(name)
        elif part == "gate_up_proj":
            gate, up = map(mx.contiguous, mx.split(tensors.pop(name), 2, axis=-2))
            tensors[f"{mlp}.switch_mlp.gate_proj.weight"] = gate
            tensors[f"{mlp}.switch_mlp.up_proj.weight"] = up
    return tensors | {name: mx.stack([s[i] for i in sorted(s)]) for name, s in stacks.items()}


class MtpDrafter(TappingDrafter):
    """Row t of the context pairs the target's hidden state t with token t + 1.

    So the root's row is the last uncomputed one. A guess's row takes its parent's output instead.
    """

    name = "mtp"
    breadth = 4

    def __init__(
        self,
        text_config: Json,
        tensors: Tensors,
        target: TreeModel,
        backend: Backend,
        bits: int | None = None,
    ) -> None:
        self.taps = (target.num_layers,)
        self._target, self._backend = target, backend
        self._module = Head(text_config)
        dtype = target.embed(mx.array([0])).dtype
        weights.install(self._module, tensors, dtype, backend, bits)
        windows = [None] * len(self._module.layers)
        super().__init__(windows, text_config["hidden_size"], dtype, needs_newest=True)

    def step(self, asks: Sequence[Ask]) -> None:
        contexts: list[TappedContext] = [seq.drafting[self.name] for seq, _ in asks]
        # Another source's guesses come in runs. Their tokens are known, so no level needs a wait.
        while work := [w for w in map(self._next_level, asks, contexts) if w]:
            segments, inputs, levels = zip(*work, strict=True)
            for (context, nodes), y in zip(levels, self._run(segments, inputs), strict=True):
                for index, node in enumerate(nodes, -len(nodes)):
                    context.grown[node] = (context.cache.rows + index, y[index][None])

        outputs = [c.grown[n][1] for c, ask in zip(contexts, asks, strict=True) for n in ask.nodes]
        offer_best(self.name, asks, self._target.head(mx.concatenate(outputs)), self._backend)

    def _next_level(
        self, ask: Ask, context: TappedContext
    ) -> tuple[Segment, mx.array, tuple[TappedContext, list[Node]]] | None:
        """The nodes whose parents have run, with their segment and their hidden inputs."""
        grown = context.grown
        ready = [n for n in ask.nodes if n not in grown and (not n.parent or n.parent in grown)]
        if not ready:
            return None
        guesses = [(node.token, grown[node.parent]) for node in (*grown, *ready) if node.parent]
        trunk = Tree.chain(ask.seq.tokens[context.cache.length + 1 :])
        tree = Tree(
            (*trunk.tokens, *(token for token, _ in guesses)),
            (*trunk.parents, *(row for _, (row, _) in guesses)),
        )
        context.num_computed = len(trunk)
        inputs = [y for _, (_, y) in guesses[-len(ready) :]] or [context.uncomputed]
        return Segment(context.cache, tree, len(ready)), mx.concatenate(inputs), (context, ready)

    def compute(self, context: TappedContext, tokens: Sequence[int], count: int) -> None:
        following = Tree.chain(tokens[context.cache.length + 1 :][:count])
        self._run([Segment(context.cache, following, outputs=0)], [context.uncomputed[:count]])

    def _run(self, segments: Sequence[Segment], inputs: Sequence[mx.array]) -> list[mx.array]:
        current = Pass(segments, self._backend)
        hidden = mx.concatenate(list(inputs))[None]
        return current.finish(self._module(self._target.embed(current.tokens), hidden, current))
