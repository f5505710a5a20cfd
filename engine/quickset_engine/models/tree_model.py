"""A model that takes trees, through mlx-lm's own classes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock_caches

from ..backends import Backend
from ..cache.kv import KeyValues
from ..cache.recurrent import RecurrentState
from ..cache.tree_cache import Layer, TreeCache
from ..checkpoints import AdapterCheckpoint
from ..tree import Tree
from . import audit, seam
from .families import adapt
from .interface import Segment
from .joined import join_projections
from .lora import Adapters
from .mixers import MIXERS, Mixer, stock_prefill
from .passes import LayerView, Pass
from .pinning import PinnedMatmuls
from .replay import Replayer
from .rope import switch_length

EMBEDDING = -1  # as an auxiliary layer: the input of the first layer


class TreeModel:
    """`module` has Quickset's ops installed. It still runs on stock caches afterwards."""

    no_trees: str | None = None
    is_whole = True  # all its layers and their caches are in this process
    switches_rope = False  # it computes a history again when LongRoPE's frequencies change

    def __init__(self, module: seam.Module, backend: Backend) -> None:
        self.module = module
        self._backend = backend
        self._current: Pass | None = None
        self._recording: set[int] = set()  # layers whose output some pass has kept
        self._projected: mx.array | None = None  # the head's own output in this pass
        self._deep_stack = 0  # layers to whose outputs some pass has added an image's rows

        if switch_length(module) and not self.switches_rope:
            raise NotImplementedError("its LongRoPE needs all layers in one process")
        adapt(module)
        self._joined = join_projections(module) if backend.traits.joins_projections else []
        self.adapters: Adapters | None = None
        self.pinned: PinnedMatmuls | None = None
        stock = stock_caches.make_prompt_cache(module)
        own = {i: layer for i, layer in enumerate(module.layers) if self.holds_layer(i)}
        self.replayer = backend.tapes and Replayer(backend.tapes, own, len(stock) - 1)
        # Layers past the last cache only lead to logits, so most prefill chunks never run them.
        for index, layer in enumerate(module.layers[: len(stock) - 1]):
            if index in backend.traits.eval_after:
                seam.wrap(layer, "__call__", self._start)
        mixers = [(m, mix) for m in module.modules() if (mix := MIXERS.get(seam.stock_class(m)))]
        for mixer, forward in mixers:
            seam.wrap(mixer, "__call__", partial(self._mix, mixer, forward))
        self._blank = [self._layer_for(cache, bool(mixers)) for cache in stock]
        self.is_trimmable = not any(layer.needs_snapshots for layer in self._blank)

        named = dict(module.named_modules())
        tables = [m for name, m in named.items() if name.endswith(".embed_tokens")]
        tables += [m for m in named.values() if isinstance(m, seam.EMBEDDINGS)]
        heads = [m for name, m in named.items() if name.split(".")[-1] == "lm_head"]
        # The embedding and the head, for drafters that borrow them.
        self.embed: Callable[[mx.array], mx.array] = tables[0]
        self.head_owner, method = (heads[0], "__call__") if heads else (tables[0], "as_linear")
        self.head: Callable[[mx.array], mx.array] = getattr(self.head_owner, method)
        seam.override(self.head_owner, **{method: staticmethod(self._project)})

    @property
    def num_layers(self) -> int:
        return len(self.module.layers)

    def holds_layer(self, index: int) -> bool:
        return True

    def pin(self) -> bool:
        """Try to make a row's logits independent of the tree and the batch, on a GPU.

        Return whether a check shows that they are. If not, the model stays as it was.
        """
        autotuner, dtype = self._backend.autotuner, self.embed(mx.array([0])).dtype
        others = [module for module in self.module.modules() if module is not self.head_owner]
        self.pinned = PinnedMatmuls([*others, *self._joined], dtype)
        self.head = self.pinned.pinned(self.head_owner, self.head)
        autotuner.is_pinned = True
        if not audit.has_same_bits(self):
            self.pinned, autotuner.is_pinned = None, False
        return autotuner.is_pinned

    def offer(self, checkpoints: Mapping[str, AdapterCheckpoint]) -> Adapters:
        """Make room in the layers for LoRA adapters, which a cache then names for its rows."""
        dtype = self.embed(mx.array([0])).dtype
        self.adapters = Adapters(self.module, self._backend, dtype, checkpoints)
        if self.replayer:
            self.adapters.on_change = self.replayer.forget
        return self.adapters

    def quantize_caches(self) -> None:
        """From now on, keep keys and values in 8 bits."""
        for layer in self._blank:
            if isinstance(layer, KeyValues):
                layer.pack = self._backend.pack_slots

    def new_cache(self) -> TreeCache:
        return TreeCache([layer.emptied() for layer in self._blank])

    def forward(self, segments: Sequence[Segment]) -> list[mx.array]:
        self._current = current = Pass(segments, self._backend)
        for index in (
            {max(layer, 0) for layer in current.aux_layers} - self._recording - {self.num_layers}
        ):
            seam.wrap(self.module.layers[index], "__call__", partial(self._record, index))
            self._recording.add(index)
        stacks = self.adapters and self.adapters.begin(current)
        if self.replayer:
            self.replayer.begin(current, stacks)
        if self.pinned:
            self.pinned.is_on = not segments[-1].is_prefill
        try:
            logits = self.module(current.tokens, cache=current.views(), **self._inputs(current))
            if self.replayer and self._projected is not None:  # some families scale or cap them
                logits = self.replayer.once(self._projected, logits)
        finally:
            self._current = self._projected = None
            if self.adapters:
                self.adapters.begin(None)
            if self.replayer:
                self.replayer.begin(None)
            if self.pinned:
                self.pinned.is_on = False
        return current.finish(logits)

    def footprint(self, tokens: int, rows: int) -> int:
        return sum(layer.footprint(tokens, rows) for layer in self._specimen.layers)

    @cached_property
    def _specimen(self) -> TreeCache:
        """A cache whose arrays show their shapes."""
        self.forward([Segment(cache := self.new_cache(), Tree.chain([0]), outputs=0)])
        return cache

    def _inputs(self, current: Pass) -> dict[str, mx.array]:
        if not current.images:
            return {}
        for depth in range(self._deep_stack + 1, len(current.images.runs[0][1])):
            seam.wrap(self.module.layers[depth - 1], "__call__", partial(self._add_images, depth))
            self._deep_stack = depth
        return {"input_embeddings": current.with_images(self.embed(current.tokens), 0)}

    def _add_images(self, depth: int, layer: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        out = layer(*args, **kw)
        return self._current.with_images(out, depth) if self._current else out

    def _layer_for(self, stock: Any, knows_mixer: bool) -> Layer:
        kind, backend = type(stock), self._backend
        move = backend.move_slots if backend.traits.moves_in_place else None
        slots = partial(KeyValues, move=move)
        if kind is stock_caches.KVCache:
            return slots()
        if kind is stock_caches.RotatingKVCache and not stock.keep:
            return slots(stock.max_size)
        if kind is stock_caches.ChunkedKVCache:
            return slots(stock.chunk_size)
        if kind is stock_caches.ArraysCache and knows_mixer:
            return RecurrentState(backend)
        raise NotImplementedError(f"it has layers with a state of their own kind ({kind.__name__})")

    def _mix(
        self,
        mixer: seam.Module,
        forward: Mixer,
        stock: Callable[..., mx.array],
        x: mx.array,
        mask: Any = None,
        cache: Any = None,
    ) -> mx.array:
        if not isinstance(cache, LayerView):
            return stock(x, mask, cache)
        *trees, last = cache.current.segments
        if not last.is_prefill or self._backend.traits.prefill_records:
            return forward(mixer, x, cache)
        if not trees:
            return stock_prefill(mixer, stock, x, cache)
        guesses, chunk = mx.split(x, [x.shape[1] - len(last.tree)], axis=1)
        verified = forward(mixer, guesses, cache.of(slice(-1)))
        prefilled = stock_prefill(mixer, stock, chunk, cache.of(slice(-1, None)))
        return mx.concatenate([verified, prefilled], axis=1)

    def _start(self, layer: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """The device works on the layers so far while Python describes the later ones."""
        out = layer(*args, **kw)
        if self._current:
            mx.async_eval(_hidden(out))
        return out

    def _record(self, index: int, layer: Callable[..., Any], x: Any, *args: Any, **kw: Any) -> Any:
        out = layer(x, *args, **kw)
        if self._current:
            self._current.record(index, _hidden(out))
            if index == 0:
                self._current.record(EMBEDDING, x)
        return out

    def _project(self, hidden: mx.array) -> mx.array:
        head = self.head
        if not self._current:
            return head(hidden)
        self._current.record(self.num_layers, hidden)
        rows = self._current.narrow(hidden)
        if not rows.size:
            return head(hidden[:, :1])[:, :0]  # some heads need a row
        self._projected = head(rows)
        return self._projected


def _hidden(output: Any) -> Any:
    """Some families' layers also return their keys and values."""
    return output[0] if isinstance(output, tuple) else output
