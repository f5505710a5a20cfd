"""An encoder in memory. Its work is a generator, and each yield ends a short step."""

from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .. import progress
from ..backends import Backend, load_backend
from ..options import Options
from .bert import Bert
from .checkpoint import EncoderCheckpoint
from .qwen3 import Qwen3
from .texts import Text

Floats = NDArray[Any]
Steps = Generator[None, None, Floats]

# Each takes a text's states [rows, width], and their places in it, counted from 1.
POOLS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "cls": lambda x, _: x[0],
    "lasttoken": lambda x, _: x[-1],
    "max": lambda x, _: x.max(axis=0),
    "mean": lambda x, _: x.mean(axis=0),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(axis=0) / len(x) ** 0.5,
    "weightedmean": lambda x, places: np.average(x, axis=0, weights=places),
}
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {"Tanh": np.tanh, "Identity": lambda x: x}


class Encoder:
    def __init__(
        self, model: str | EncoderCheckpoint, options: Options, backend: Backend | None = None
    ) -> None:
        self.checkpoint = checkpoint = EncoderCheckpoint(model) if isinstance(model, str) else model
        self.backend = backend = backend or load_backend(options.kernels, options.home)
        # Batches come in all sizes, and MLX would keep freed buffers of each until memory is full.
        most = backend.traits.buffer_cache
        mx.set_cache_limit(min(most, mx.set_cache_limit(most)))
        files, recipe = checkpoint.files, checkpoint.recipe
        with files.reading("weights"), progress.loading(files.name, files.weight_bytes):
            self._network = (Qwen3 if checkpoint.is_causal else Bert)(checkpoint, backend)
            self._stages = [
                _dense(backend, folder, config) if name == "Dense" else unit
                for name, folder, config in recipe.stages
            ]
            # So that a model that cannot run fails here, and not in a request.
            trial = self.rerank if checkpoint.kind == "rerank" else self.embed
            for _ in trial([Text(np.zeros(2, np.int32))]):
                pass

    def embed(self, texts: Sequence[Text], dimensions: int = 0, normalize: bool = True) -> Steps:
        """Returns [texts, dimensions], which are the first of the model's own."""

        def finish(vectors: Floats) -> Floats:
            for stage in self._stages:
                vectors = stage(vectors)
            vectors = vectors[:, : dimensions or None]
            return unit(vectors) if normalize else vectors

        return self._each(texts, finish)

    def rerank(self, pairs: Sequence[Text]) -> Steps:
        """Returns each document's relevance, between 0 and 1."""

        def finish(pooled: Floats) -> Floats:
            logits = _floats(self._network.classify(mx.array(pooled))).astype(np.float64)
            if logits.shape[1] > 2:
                raise ValueError(f"it has {logits.shape[1]} labels, and a reranker has 1 or 2")
            odds = logits[:, -1] - logits[:, :-1].sum(axis=1)
            relevance: Floats = np.exp(-np.logaddexp(0, -odds))
            return relevance

        return self._each(pairs, finish)

    def _each(self, texts: Sequence[Text], finish: Callable[[Floats], Floats]) -> Steps:
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        results: list[Floats] = []
        for batch in _batches([texts[index] for index in order], self._network.rows):
            if results:
                yield
            states, counts = yield from self._network.hidden(batch)
            parts = np.split(_floats(states), np.cumsum(counts[:-1], dtype=int))
            results.append(finish(np.stack([*map(self._pool, parts, batch)])))
        return np.concatenate(results)[np.argsort(order)] if results else np.zeros(0)

    def _pool(self, states: Floats, text: Text) -> Floats:
        first = min(text.unpooled, len(states) - 1)
        kept = states[first:], np.arange(first, len(states), dtype=np.float32) + 1
        return np.concatenate([POOLS[mode](*kept) for mode in self.checkpoint.recipe.pooling])


def unit(vectors: Floats) -> Floats:
    scaled: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return scaled


def _batches(texts: Sequence[Text], rows: int) -> Iterator[list[Text]]:
    """Group texts that are in order of length. A batch fits `rows` if padded, or is one text."""
    batch: list[Text] = []
    for text in texts:
        if batch and (len(batch) + 1) * len(text) > rows:
            yield batch
            batch = []
        batch.append(text)
    if batch:
        yield batch


def _dense(backend: Backend, folder: Path, config: dict[str, Any]) -> Callable[[Floats], Floats]:
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS or config.get("use_residual"):
        raise ValueError(f"{folder.name} is not a plain layer with tanh or no activation")
    weights: Any = mx.load(str(folder / "model.safetensors"))
    matrix, bias = backend.matrix(weights["linear.weight"]), weights.get("linear.bias")
    return lambda x: ACTIVATIONS[activation](_floats(matrix.apply(mx.array(x), bias)))


def _floats(x: mx.array) -> Floats:
    return np.array(x.astype(mx.float32))
