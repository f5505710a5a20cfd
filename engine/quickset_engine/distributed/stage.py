"""One rank's share of a model: mlx-lm's whole module, with other ranks' layers hollowed out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import mlx.core as mx
from mlx_lm.models import cache as stock_caches

from .. import progress
from ..backends import Backend
from ..checkpoints import Checkpoint
from ..errors import one_line
from ..models import Segment, seam
from ..models.attention import attend
from ..models.build import lazy_module
from ..models.load import checked
from ..models.mixers import MIXERS
from ..models.tree_model import TreeModel
from .layers import unsplittable

Hidden = dict[int, mx.array]  # layers' outputs, [1, rows, width], by their index

STOCK_KV = stock_caches.KVCache, stock_caches.RotatingKVCache, stock_caches.ChunkedKVCache


class Stage(TreeModel):
    """The model's own code still makes the masks and walks through all layers.

    A hollow layer returns what another rank has computed for it, and else its input. So by itself a
    stage is a shallower model, and is checked against stock decoding like any other.
    """

    is_whole = False

    def __init__(
        self, module: seam.Module, backend: Backend, own: range, extra_outputs: Sequence[int | None]
    ) -> None:
        """`module` is lazy. Only the weights of the layers in `own` are read."""
        self.own = own
        self._hidden: Hidden = {}
        self._wanted: Collection[int] = ()
        for index, layer in enumerate(module.layers):
            if index not in own:
                _hollow(layer, __call__=partial(self._stand_in, index, extra_outputs[index]))
        if own.start:
            _hollow_ends(module)
        seam.install_ops(module, backend, attend)
        starts = [own.start + index for index in backend.traits.eval_after if index < len(own)]
        super().__init__(
            module, replace(backend, traits=replace(backend.traits, eval_after=starts))
        )
        for index in own:
            seam.wrap(module.layers[index], "__call__", partial(self._keep, index))

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, backend: Backend, own: range, extras: Sequence[int | None]
    ) -> Self:
        what = f"layers {own[0]} to {own[-1]} of {checkpoint.name}"
        with checkpoint.reading("weights"), progress.loading(what, 0):
            stage = cls(lazy_module(checkpoint), backend, own, extras)
            try:
                checked(stage, checkpoint)
            except NotImplementedError as error:
                raise unsplittable(checkpoint.name, one_line(error)) from error
        return stage

    def holds_layer(self, index: int) -> bool:
        return index in self.own

    def carry(
        self, segments: Sequence[Segment], x: mx.array, aux_layers: Collection[int]
    ) -> Hidden:
        """Run its layers on x, and return the outputs of the last and of the auxiliary ones."""
        self._hidden, self._wanted = {self.own.start - 1: x}, {*aux_layers, self.own[-1]}
        try:
            self.forward(segments)
            return {index: self._hidden[index] for index in self._wanted if index in self.own}
        finally:
            self._hidden, self._wanted = {}, ()

    def _leave(self, x: mx.array) -> None:
        """Take the output of the stage's last layer. The first stage sends it on from here."""

    def _keep(self, index: int, layer: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        out = layer(*args, **kw)
        if index in self._wanted:
            self._hidden[index] = out[0] if isinstance(out, tuple) else out
        return out

    def _stand_in(self, index: int, extra: int | None, x: mx.array, *args: Any, **kw: Any) -> Any:
        if index == self.own.stop:
            self._leave(x)
        for cache in () if self._current else (*args, *kw.values()):
            if isinstance(cache, STOCK_KV):  # stock code may take its positions from any layer's
                cache.update_and_fetch(*[mx.zeros((1, 1, x.shape[1], 1))] * 2)
        x = self._hidden.get(index, x)
        return x if extra is None else (x, *[None] * extra)


def _hollow(module: seam.Module, **methods: Callable[..., Any]) -> None:
    """Take a module's weights away. Its parts stay as attributes, which the model may look at."""
    mixers = [m for m in module.modules() if m is not module and type(m) in MIXERS]
    module.__dict__.update(module)
    module.clear()
    for mixer in mixers:  # they say what kind of cache the layer has
        _hollow(mixer)
    module["mixers"] = mixers
    seam.override(module, **{name: staticmethod(method) for name, method in methods.items()})


def _hollow_ends(module: seam.Module) -> None:
    """Rank 0 has the embedding and the head. Others need only enough to check their layers by."""
    in_layers = {id(part) for layer in module.layers for part in layer.modules()}
    for name, part in module.named_modules():
        if id(part) in in_layers:
            continue
        if name.endswith(".embed_tokens") or isinstance(part, seam.EMBEDDINGS):
            row = part(mx.array([0]))
            _hollow(part, __call__=partial(_waves, row.size, row.dtype), as_linear=lambda x: x)
        elif name.split(".")[-1] == "lm_head":
            _hollow(part, __call__=lambda x: x)


def _waves(width: int, dtype: mx.Dtype, tokens: mx.array) -> mx.array:
    return mx.sin((tokens[..., None] + 0.5) * mx.arange(1, width + 1)).astype(dtype)
