"""Gives each family what it needs, beyond the seam, to take a tree. Most need nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models import (
    deepseek_v3,
    gemma2,
    gemma4_text,
    glm4_moe_lite,
    llama4,
    ministral3,
    mistral4,
)

from .. import seam
from ..passes import LayerView
from ..seam import Module, Positions
from . import attention_layers, olmo

FORWARDS: dict[type, Callable[..., mx.array]] = {
    gemma2.Attention: attention_layers.gemma2_attention,
    llama4.LlamaModel: attention_layers.llama4_layers,
    deepseek_v3.DeepseekV3Attention: attention_layers.latent_attention,
    glm4_moe_lite.Glm4MoeLiteAttention: attention_layers.latent_attention,
    mistral4.Mistral4Attention: attention_layers.mistral4_attention,
}


def adapt(model: Module) -> None:
    """Adapt the model's layers in place. It still runs on stock caches afterwards."""
    for module in model.modules():
        kind = seam.stock_class(module)
        if kind is gemma4_text.Attention:  # it copies its offset with `mx.array`
            ours = type(module).__call__.__globals__["mx"]
            seam.rebind(module, mx=seam.namespace(ours, array=_offset_array))
        elif kind in (ministral3.LanguageModel, mistral4.Mistral4Model):
            seam.rebind(module, _get_llama_4_attn_scale=_query_scale)
        elif kind is llama4.Attention and module.attn_temperature_tuning and not module.use_rope:
            _stand_in(module, attention_layers.llama4_global_attention)
        elif kind in FORWARDS:
            _stand_in(module, FORWARDS[kind])


def _stand_in(module: Module, forward: Callable[..., mx.array]) -> None:
    seam.wrap(module, "__call__", partial(_route, partial(forward, module)))


def _route(ours: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    cache = kw.get("cache", args[-1])
    first = cache[0] if isinstance(cache, list) else cache
    return (ours if isinstance(first, LayerView) else stock)(*args, **kw)


def _offset_array(offset: int | Positions) -> mx.array | Positions:
    return offset if isinstance(offset, Positions) else mx.array(offset)


def _query_scale(rows: int, offset: int | Positions, *settings: Any) -> Any:
    """Return Mistral's factor on each query. Its code takes an offset for each item of a batch."""
    if not isinstance(offset, Positions):
        return ministral3._get_llama_4_attn_scale(rows, offset, *settings)
    return ministral3._get_llama_4_attn_scale(1, offset.array, *settings).reshape(rows, 1)
