"""BERT and XLM-RoBERTa, on texts laid end to end, so that no row is padding."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.base import BaseModelArgs

from ..backends import Backend
from ..models import seam
from ..models.attention import attend
from ..models.build import lazy_module
from .checkpoint import MAX_ROWS, EncoderCheckpoint
from .texts import Text

STEP_PRODUCTS = 25_000_000  # multiplications in a step, for each row of a prefill chunk

# Transformers' names to ours, in this order.
NAMES = {
    r"^(bert|roberta|model)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.LayerNorm": "norm",
    r"^embeddings\.(\w+)_embeddings": r"\1",
    r"^encoder\.layer": "layers",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "mix",
    r"attention\.output\.LayerNorm": "mix_norm",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"output\.LayerNorm": "down_norm",
    r"^(pooler|classifier)\.dense": "pooler",
    r"^classifier\.out_proj": "classifier",
}


@dataclass
class Args(BaseModelArgs):  # type: ignore[misc]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    labels: int = 0  # of a reranker's classifier


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, args: Args) -> None:
        super().__init__()
        width, inner = args.hidden_size, args.intermediate_size
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self.mix_norm, self.down_norm = (nn.LayerNorm(width, args.layer_norm_eps) for _ in range(2))


class Weights(nn.Module):  # type: ignore[misc]
    """A BERT's weights, in the form that mlx-lm's loader fills, quantised or not."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        if (form := (args.hidden_act, args.position_embedding_type)) != ("gelu", "absolute"):
            raise ValueError("a BERT with {} and {} positions is not supported".format(*form))
        self.args, width = args, args.hidden_size
        self.word = nn.Embedding(args.vocab_size, width)
        self.position = nn.Embedding(args.max_position_embeddings, width)
        self.token_type = nn.Embedding(args.type_vocab_size, width)
        self.norm = nn.LayerNorm(width, args.layer_norm_eps)
        self.layers = [Layer(args) for _ in range(args.num_hidden_layers)]
        if args.labels:
            self.pooler, self.classifier = nn.Linear(width, width), nn.Linear(width, args.labels)

    def sanitize(self, stored: dict[str, mx.array]) -> dict[str, mx.array]:
        """Heads for other tasks are left out."""
        weights = {}
        for name, array in stored.items():
            for theirs, ours in NAMES.items():
                name = re.sub(theirs, ours, name)
            if name.partition(".")[0] in self:
                weights[name] = array
        return weights


class Bert:
    def __init__(self, checkpoint: EncoderCheckpoint, backend: Backend) -> None:
        labels = len(checkpoint.config.get("id2label") or "01") * (checkpoint.kind == "rerank")
        self._weights = weights = lazy_module(checkpoint.files, (Weights, Args), labels=labels)
        # The tables stay as they are: they are only looked up, which packing would slow.
        for part in [*weights.layers, *([weights.pooler, weights.classifier] if labels else [])]:
            seam.install_ops(part, backend, attend)
        mx.eval(weights.parameters())
        self._backend = backend
        self._first_position = checkpoint.first_position
        self._reads_first_only = checkpoint.recipe.pooling == ["cls"]
        self._reads_first_only &= checkpoint.recipe.pools_prompt
        self.rows = min(MAX_ROWS, 2 * backend.traits.prefill_rows)

    def hidden(self, texts: Sequence[Text]) -> Generator[None, None, tuple[mx.array, list[int]]]:
        """Return the last states that pooling needs, end to end, and each text's count."""
        weights, ops, args = self._weights, self._backend, self._weights.args
        lengths, spent = [len(text) for text in texts], 0
        x = self._embedded(texts)
        products = 4 * args.hidden_size + 2 * args.intermediate_size + 2 * max(lengths)
        products *= sum(lengths) * args.hidden_size  # in a layer
        for layer in weights.layers:
            if spent and spent + products > STEP_PRODUCTS * ops.traits.prefill_rows:
                mx.eval(x)
                spent = 0
                yield
            spent += products
            projected = layer.query(x), layer.key(x), layer.value(x)
            attended = ops.attend_texts(*projected, lengths, args.num_attention_heads)
            if self._reads_first_only and layer is weights.layers[-1]:
                firsts = mx.array(np.cumsum([0, *lengths[:-1]]))
                x, attended, lengths = x[firsts], attended[firsts], [1] * len(texts)
            x = self._add_norm(layer.mix_norm, x, layer.mix(attended))
            x = self._add_norm(layer.down_norm, x, layer.down(ops.gelu(layer.up(x))))
        return x, lengths

    def classify(self, pooled: mx.array) -> Any:
        """Return a reranker's logits: [texts, 1], or [texts, 2] for no and yes."""
        return self._weights.classifier(mx.tanh(self._weights.pooler(pooled)))

    def _embedded(self, texts: Sequence[Text]) -> mx.array:
        places = [np.arange(len(text)) for text in texts]
        segments = [p >= (t.second or len(t)) for p, t in zip(places, texts, strict=True)]
        tokens, positions, types = (
            mx.array(np.concatenate(parts).astype(np.int32))
            for parts in ([text.tokens for text in texts], places, segments)
        )
        weights = self._weights
        where = weights.position(positions + self._first_position) + weights.token_type(types)
        return self._add_norm(weights.norm, weights.word(tokens), where)

    def _add_norm(self, norm: Any, x: mx.array, y: mx.array) -> mx.array:
        return self._backend.add_norm(x, y, norm.weight, norm.bias, norm.eps)
