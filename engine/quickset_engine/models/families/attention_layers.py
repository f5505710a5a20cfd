"""The attention layers whose own code cannot take a tree, on the weights of mlx-lm's modules.

They compute scores, masks or positions by hand. Each function here has the arguments of the
`__call__` that it stands in for, and ends in the same attention op as every other family.
"""

from dataclasses import replace

import mlx.core as mx

from ..attention import attend
from ..passes import LayerView, TreeMask
from ..seam import Module


def gemma2_attention(m: Module, x: mx.array, mask: TreeMask, cache: LayerView) -> mx.array:
    q, k, v = _heads(m, x)
    q, k = m.rope(q, offset=cache.offset), m.rope(k, offset=cache.offset)
    return _mix(m, attend(q, k, v, cache, m.scale, replace(mask, softcap=m.attn_logit_softcapping)))


def llama4_layers(m: Module, inputs: mx.array, cache: list[LayerView]) -> mx.array:
    """Layers with RoPE attend within fixed chunks of positions, and the others to everything."""
    h = m.embed_tokens(inputs)
    chunked = cache[0].current.chunked_mask(m.attention_chunk_size)
    for layer, view in zip(m.layers, cache, strict=True):
        h = layer(h, chunked if layer.self_attn.use_rope else view.make_mask(), cache=view)
    out: mx.array = m.norm(h)
    return out


def llama4_global_attention(m: Module, x: mx.array, mask: TreeMask, cache: LayerView) -> mx.array:
    """Attend without RoPE, but with queries that grow with their position."""
    q, k, v = _heads(m, x)
    steps = (cache.offset.array[:, None] + 1) // m.floor_scale
    q = (q * (1 + m.attn_scale * mx.log(steps + 1.0))).astype(q.dtype)
    return _mix(m, attend(q, k, v, cache, m.scale, mask))


def latent_attention(
    m: Module, x: mx.array, mask: TreeMask, cache: LayerView, query_scale: mx.array | None = None
) -> mx.array:
    """In DeepSeek's attention all heads share one key: a rotated part, and a latent, the value.

    Queries go into the latent's space and results come back out of it, so no history is expanded.
    """
    q = m.q_proj(x) if m.q_lora_rank is None else m.q_b_proj(m.q_a_layernorm(m.q_a_proj(x)))
    q = _split_heads(q, m.num_heads)
    q, q_rope = mx.split(q if query_scale is None else q * query_scale, [m.qk_nope_head_dim], -1)
    latent, k_rope = mx.split(m.kv_a_proj_with_mqa(x)[None], [m.kv_lora_rank], -1)
    q = mx.concatenate([m.embed_q(q), m.rope(q_rope, cache.offset)], -1)
    k = mx.concatenate([m.kv_a_layernorm(latent), m.rope(k_rope, cache.offset)], -1)
    attended = attend(q, k, k, cache, m.scale, mask)[..., : m.kv_lora_rank]
    return _mix(m, m.unembed_out(attended))


def mistral4_attention(
    m: Module, x: mx.array, attn_scale: mx.array, mask: TreeMask, cache: LayerView
) -> mx.array:
    return latent_attention(m, x, mask, cache, attn_scale)


def _heads(m: Module, x: mx.array) -> list[mx.array]:
    heads = (m.q_proj, m.n_heads), (m.k_proj, m.n_kv_heads), (m.v_proj, m.n_kv_heads)
    return [_split_heads(project(x), count) for project, count in heads]


def _split_heads(x: mx.array, count: int) -> mx.array:
    return mx.unflatten(x, -1, (count, -1)).swapaxes(1, 2)


def _mix(m: Module, attended: mx.array) -> mx.array:
    out: mx.array = m.o_proj(attended.swapaxes(1, 2).flatten(2))
    return out
