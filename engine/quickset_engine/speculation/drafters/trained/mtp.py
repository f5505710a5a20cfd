"""Qwen's multi-token prediction head: one more layer of the target, run once for each level."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from ....backends import Backend
from ....models.passes import Pass
from ....models.tree_model import TreeModel
from ..interface import Ask
from . import weights
from .config import Json
from .levels import LevelDrafter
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


class MtpDrafter(LevelDrafter):
    name = "mtp"

    def __init__(
        self,
        text_config: Json,
        tensors: Tensors,
        target: TreeModel,
        backend: Backend,
        bits: int | None = None,
    ) -> None:
        self.aux_layers = (target.num_layers,)
        self._target, self._backend = target, backend
        self._module = Head(text_config)
        dtype = target.embed(mx.array([0])).dtype
        weights.install(self._module, tensors, dtype, backend, bits)
        windows = [None] * len(self._module.layers)
        super().__init__(windows, text_config["hidden_size"], dtype, needs_newest=True)

    def _forward(self, hidden: mx.array, current: Pass) -> mx.array:
        return self._module(self._target.embed(current.tokens), hidden, current)

    def _offer(self, asks: Sequence[Ask], outputs: mx.array) -> None:
        offer_best(self.name, asks, self._target.head(outputs), self._backend)
