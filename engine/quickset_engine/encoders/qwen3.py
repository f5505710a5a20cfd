"""Qwen3's embedding and reranking models: mlx-lm's decoder, prefilled up to the last token."""

import re
from collections.abc import Generator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3

from ..backends import Backend
from ..models import seam
from ..models.attention import attend
from ..models.build import lazy_module
from ..models.interface import Segment
from ..models.tree_model import TreeModel
from ..tree import Tree
from .checkpoint import EncoderCheckpoint
from .texts import Text


class Weights(qwen3.Model):  # type: ignore[misc]
    def sanitize(self, stored: dict[str, mx.array]) -> dict[str, mx.array]:
        """An embedding model is saved without its outer module. A classifier has its own head."""
        weights = {
            re.sub(
                r"^(?!model\.|lm_head\.)", "model.", re.sub(r"^score\.", "lm_head.", name)
            ): array
            for name, array in stored.items()
        }
        if (head := weights.get("lm_head.weight")) is not None:
            self.lm_head = nn.Linear(self.args.hidden_size, len(head), bias=False)
        return weights


class Qwen3:
    def __init__(self, checkpoint: EncoderCheckpoint, backend: Backend) -> None:
        module = lazy_module(checkpoint.files, (Weights, qwen3.ModelArgs), tie_word_embeddings=True)
        if checkpoint.kind == "rerank":
            head = module.get("lm_head") or module.model.embed_tokens
            outputs = len(head.weight)
            rows = checkpoint.answers[::-1] if outputs > 2 else list(range(outputs))
            self._head = backend.matrix(_rows_of(head, mx.array(rows)).astype(mx.float32))
            mx.eval(self.classify(mx.zeros((1, module.args.hidden_size))))  # frees the other rows
        module.lm_head, module.args.tie_word_embeddings = nn.Identity(), False
        seam.install_ops(module, backend, attend)
        self._model = TreeModel(module, backend)
        self.rows = backend.traits.prefill_rows // 4  # as a prompt's chunk has, while others wait

    def hidden(self, texts: Sequence[Text]) -> Generator[None, None, tuple[mx.array, list[int]]]:
        """Return the state of each text's last token. Only a lone text may take several passes."""
        caches, start = [self._model.new_cache() for _ in texts], 0
        while True:
            end = start + self.rows
            is_last = end >= max(map(len, texts))
            segments = [
                Segment(cache, Tree.chain(text.tokens[start:end].tolist()), 1, is_prefill=True)
                for cache, text in zip(caches, texts, strict=True)
            ]
            states = mx.concatenate(self._model.forward(segments))
            if is_last:
                return states, [1] * len(texts)
            mx.eval(states)
            caches[0].commit(range(self.rows))
            start = end
            yield

    def classify(self, pooled: mx.array) -> mx.array:
        return self._head.apply(pooled)


def _rows_of(head: Any, rows: mx.array) -> Any:
    if "scales" not in head:
        return head.weight[rows]
    biases = head.biases[rows] if "biases" in head else None
    form = head.group_size, head.bits, head.mode
    return mx.dequantize(head.weight[rows], head.scales[rows], biases, *form)
