"""LiLiCorr's head: a small transformer over all candidates, which scores each after each parent."""

import mlx.core as mx
import mlx.nn as nn

from .config import BlockConfig
from .heads import BlockOutput
from .lattice import Lattice

FEATURES = 5
TINY = 1e-37  # keeps the log of a probability finite


class Mlp(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(inputs, inner), nn.Linear(inner, outputs)

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.down_proj(nn.silu(self.up_proj(x)))
        return y


class Layer(nn.Module):
    def __init__(self, width: int, ratio: float, eps: float) -> None:
        super().__init__()
        self.attn_norm, self.mlp_norm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        self.in_proj, self.out_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = Mlp(width, int(width * ratio), width)

    def __call__(self, x: mx.array, bias: mx.array) -> mx.array:
        """x is [nodes, width], and `bias` is [heads, nodes, nodes]."""
        qkv = self.in_proj(self.attn_norm(x)).reshape(1, len(x), 3, len(bias), -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=bias)
        x = x + self.out_proj(out.swapaxes(1, 2).reshape(x.shape))
        y: mx.array = x + self.mlp(self.mlp_norm(x))
        return y


class Reranker(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        number, outer = config.settings.number, config.width
        width = config.settings.get("lilicorr_hidden_size") or outer
        heads, factor = number("lilicorr_num_heads"), number("lilicorr_factor_dim")
        self.count = number("lilicorr_candidate_topk")
        # These two shape no tensor, so a wrong default would go unnoticed.
        self.vector_eps = number("lilicorr_vector_eps", 0)
        self.logit_scale = number("lilicorr_logit_scale", 0)

        self.token_proj = nn.Identity() if width == outer else nn.Linear(outer, width)
        self.pass_hidden_proj, self.context_proj = nn.Linear(outer, width), nn.Linear(outer, width)
        self.feature_norm, self.feature_mlp = nn.LayerNorm(FEATURES), Mlp(FEATURES, width, width)
        self.slot_embedding = mx.zeros((1, 1, config.depths, 1, width))
        self.rank_embedding = mx.zeros((1, 1, 1, self.count, width))
        self.relative_slot_bias = mx.zeros((heads, 2 * config.block_size - 1))
        self.same_slot_bias = mx.zeros(heads)
        self.layers = [
            Layer(width, number("lilicorr_mlp_ratio", 0), config.eps)
            for _ in range(number("lilicorr_num_layers"))
        ]
        self.output_norm = nn.RMSNorm(width, config.eps)
        self.anchor_norm = nn.RMSNorm(width, config.eps)
        self.factor_input_proj = nn.Linear(3 * width, width)
        self.out_head, self.in_head = nn.Linear(width, factor), nn.Linear(width, factor)
        self.anchor_out_head = nn.Linear(width, factor)

    def __call__(self, block: BlockOutput) -> Lattice:
        tokens, probs = block.backend.top(block.logits, self.count)
        x, bias = self._nodes(block, tokens, probs), self._bias(len(tokens))
        for layer in self.layers:
            x = layer(x, bias)
        x = self.output_norm(x)
        # The anchor has no hidden state yet, so the token before it stands in.
        anchor = self.anchor_norm(self.context_proj(block.context[-1:]))
        mixed = mx.concatenate([x, mx.broadcast_to(anchor, x.shape), x * anchor], axis=-1)
        factors = nn.silu(self.factor_input_proj(mixed)).reshape(*tokens.shape, -1)
        start = mx.repeat(self.anchor_out_head(anchor), self.count, axis=0)
        parents = self._unit(mx.concatenate([start[None], self.out_head(factors)[:-1]]))
        children = self._unit(self.in_head(factors))
        return block.lattice(tokens, self.logit_scale * (parents @ children.swapaxes(1, 2)))

    def _nodes(self, block: BlockOutput, tokens: mx.array, probs: mx.array) -> mx.array:
        logs, ranks = mx.log(mx.maximum(probs, TINY)), mx.arange(self.count)
        columns = logs, probs, logs - logs[:, :1], ranks / max(1, self.count - 1), ranks == 0
        features = mx.stack(list(mx.broadcast_arrays(*columns)), -1).astype(block.hidden.dtype)
        x: mx.array = (
            self.token_proj(block.embed(tokens))
            + self.pass_hidden_proj(block.hidden)[:, None]
            + self.feature_mlp(self.feature_norm(features))
            + self.slot_embedding
            + self.rank_embedding
        )
        return x.reshape(tokens.size, -1)

    def _bias(self, depths: int) -> mx.array:
        slots = mx.repeat(mx.arange(depths), self.count)
        apart = slots[:, None] - slots
        same = (apart == 0) * self.same_slot_bias[:, None, None]
        return self.relative_slot_bias[:, apart + depths] + same

    def _unit(self, x: mx.array) -> mx.array:
        x = x.astype(mx.float32)
        return x / mx.maximum(mx.linalg.norm(x, axis=-1, keepdims=True), self.vector_eps)
