"""The forward pass of each recurrent mixer over trees, on the weights of mlx-lm's module.

Most are a projection, a short convolution, a recurrence and a gated norm. Only the middle two care
which row follows which, and they run per segment.

Each node of the graph is a launch on a GPU. So axes go by `squeeze`, which is a view where `x[0]`
is a gather, and elementwise steps are compiled into one.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import (
    granitemoehybrid,
    lfm2,
    lfm2_moe,
    mamba2,
    nemotron_h,
    olmo_hybrid,
    qwen3_5,
    qwen3_next,
)
from mlx_lm.models.cache import ArraysCache

from .passes import LayerView
from .seam import Module


def qwen3_5_mixer(m: Module, x: mx.array, view: LayerView) -> mx.array:
    projections = m.in_proj_qkv, m.in_proj_z, m.in_proj_b, m.in_proj_a
    return _qwen_delta_net(m, view, *(project(x) for project in projections))


def qwen3_next_mixer(m: Module, x: mx.array, view: LayerView) -> mx.array:
    *qkv, z, b, a = m.fix_query_key_value_ordering(m.in_proj_qkvz(x), m.in_proj_ba(x))
    return _qwen_delta_net(m, view, mx.concatenate([p.flatten(2) for p in qkv], -1), z, b, a)


def _qwen_delta_net(
    m: Module, view: LayerView, qkv: mx.array, z: mx.array, b: mx.array, a: mx.array
) -> mx.array:
    y = _gated_delta_rule(m, view, _convolve(view, qkv.squeeze(0), m.conv1d), b, a)
    out: mx.array = m.out_proj(m.norm(y, z.reshape(y.shape)).reshape(1, len(y), -1))
    return out


def olmo_mixer(m: Module, x: mx.array, view: LayerView) -> mx.array:
    qkv = mx.concatenate([m.q_proj(x), m.k_proj(x), m.v_proj(x)], axis=-1).squeeze(0)
    mixed = _convolve(view, qkv, m.q_conv1d, m.k_conv1d, m.v_conv1d)
    y = _gated_delta_rule(m, view, mixed, m.b_proj(x), m.a_proj(x), m.allow_neg_eigval)
    out: mx.array = m.o_proj(m.o_norm(y, m.g_proj(x).reshape(y.shape)).reshape(1, len(y), -1))
    return out


def _gated_delta_rule(
    m: Module, view: LayerView, qkv: mx.array, b: mx.array, a: mx.array, doubles_beta: bool = False
) -> mx.array:
    rows, rms_norm = len(qkv), view.current.backend.rms_norm
    q, k, v = mx.split(qkv, [m.key_dim, 2 * m.key_dim], axis=-1)
    # Unit length for both, and the readout's scale on q.
    dim, eps = m.head_k_dim, 1e-6 / m.head_k_dim
    q = rms_norm(q.reshape(rows, -1, dim), _filled(dim, 1 / dim, q.dtype), eps)
    k = rms_norm(k.reshape(rows, -1, dim), _filled(dim, dim**-0.5, k.dtype), eps)
    v = v.reshape(rows, m.num_v_heads, -1)
    g, beta = _delta_gates(a.squeeze(0), b.squeeze(0), m.A_log, m.dt_bias)
    return _recur(view, q, k, v, g, 2 * beta if doubles_beta else beta)


def mamba2_mixer(m: Module, x: mx.array, view: LayerView) -> mx.array:
    rows, inner = x.shape[1], m.intermediate_size
    gate, mixed, dt = mx.split(m.in_proj(x).squeeze(0), [inner, inner + m.conv_dim], axis=-1)
    bounds = [inner, inner + m.n_groups * m.ssm_state_size]
    x, b, c = mx.split(_convolve(view, mixed, m.conv1d), bounds, axis=-1)
    x = x.reshape(rows, m.num_heads, -1)
    b, c = (p.reshape(rows, m.n_groups, -1) for p in (b, c))
    v, g = _mamba_gates(x, dt, m.A_log, m.dt_bias, *m.time_step_limit)
    y = _recur(view, c, b, v, g) + m.D.astype(x.dtype)[:, None] * x
    out: mx.array = m.out_proj(m.norm(y.reshape(1, rows, -1), gate[None]))
    return out


def lfm2_mixer(m: Module, x: mx.array, view: LayerView) -> mx.array:
    """A convolution between two gates, with no activation and no recurrence."""
    before, after, x = mx.split(m.in_proj(x).squeeze(0), 3, axis=-1)
    like = mx.zeros((len(x), m.L_cache, x.shape[1]), x.dtype)
    windows = view.stateful(partial(_each_segment, "windows", [m.L_cache]), like, before * x)
    y = (windows.astype(mx.float32) * m.conv.weight.squeeze(-1).T).sum(axis=1)
    y = y + m.conv.bias if m.bias else y
    out: mx.array = m.out_proj((after * y.astype(x.dtype))[None])
    return out


@mx.compile
def _delta_gates(a: mx.array, b: mx.array, a_log: mx.array, bias: mx.array) -> list[mx.array]:
    step = mx.logaddexp((a + bias).astype(mx.float32), 0)
    return [_decay(a_log, step), mx.sigmoid(b.astype(mx.float32))]


@mx.compile
def _mamba_gates(
    x: mx.array, dt: mx.array, a_log: mx.array, bias: mx.array, least: float, most: float
) -> list[mx.array]:
    step = mx.clip(mx.logaddexp(dt.astype(mx.float32) + bias, 0), least, most)
    return [step[..., None] * x, _decay(a_log, step)]


@cache
def _filled(size: int, value: float, dtype: mx.Dtype) -> mx.array:
    return mx.array([value] * size, dtype)


def _decay(a_log: mx.array, step: mx.array) -> mx.array:
    return mx.exp(-mx.exp(a_log.astype(mx.float32)) * step)


def _convolve(view: LayerView, x: mx.array, *convolutions: Module) -> mx.array:
    """Depthwise ones side by side are one. Only a lone one may have a bias."""
    weight = mx.concatenate([conv.weight for conv in convolutions]).squeeze(-1)
    settings = weight, convolutions[0].get("bias")
    return view.stateful(partial(_each_segment, "convolve", settings), x, x)


def _recur(view: LayerView, q: mx.array, k: mx.array, v: mx.array, *gates: mx.array) -> mx.array:
    like = mx.zeros(v.shape, q.dtype)
    return view.stateful(partial(_each_segment, "recur", ()), like, q, k, v, *gates)


def _each_segment(step: str, settings: Sequence[Any], view: LayerView, *rows: mx.array) -> mx.array:
    """Call a method of each segment's `RecurrentState`, on its own rows."""
    parts = [getattr(state, step)(*own, *settings) for state, *own in view.segments(*rows)]
    return mx.concatenate(parts)


def stock_prefill(
    m: Module, stock: Callable[..., mx.array], x: mx.array, view: LayerView
) -> mx.array:
    """A prefill chunk through the module's own code, which has fast GPU paths for long chains.

    Its cache has a slot for each convolution's history, and then one for the state.
    """
    ((layer, _),) = view.segments()
    layer.flush()
    widths = [len(child.weight) for child in m.values() if isinstance(child, nn.Conv1d)]
    slots = ArraysCache(len(widths) + 1)
    if layer.history is not None:
        for slot, end in enumerate(accumulate(widths)):
            slots[slot] = layer.history[None, :, end - widths[slot] : end]
        slots[-1] = None if layer.state is None else layer.state[None]
    out = stock(x, None, slots)
    *histories, state = slots.cache
    layer.history = mx.contiguous(mx.concatenate(histories, axis=-1).squeeze(0))
    layer.state = None if state is None else state.squeeze(0).astype(mx.float32)
    return out


Mixer = Callable[[Module, mx.array, LayerView], mx.array]

MIXERS: dict[type, Mixer] = {
    qwen3_5.GatedDeltaNet: qwen3_5_mixer,
    qwen3_next.Qwen3NextGatedDeltaNet: qwen3_next_mixer,
    nemotron_h.NemotronHMamba2Mixer: mamba2_mixer,
    granitemoehybrid.GraniteMoeHybridMamba2Mixer: mamba2_mixer,
    mamba2.Mamba2Block: mamba2_mixer,
    olmo_hybrid.GatedDeltaNet: olmo_mixer,
    lfm2.ShortConv: lfm2_mixer,
    lfm2_moe.ShortConv: lfm2_mixer,
}
