"""A graph that is recorded and replayed gives what MLX gives, and each row its own bits."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from quickset_engine.backends import checks

pytestmark = pytest.mark.cpu_kernels

TABLE = mx.arange(21.0).reshape(7, 3)


def routed(x):
    chosen = mx.argpartition(x[..., :7], kth=-3, axis=-1)[..., -3:]
    gates = mx.softmax(mx.take_along_axis(x[..., :7], chosen, axis=-1), axis=-1, precise=True)
    gates = gates / gates.sum(axis=-1, keepdims=True)
    return (TABLE.astype(x.dtype)[chosen] * gates[..., None]).sum(axis=-2)


def by_head(x):
    first, second = mx.split(x.reshape(len(x), 3, -1).swapaxes(1, 2), [5], axis=1)
    return mx.concatenate([second[:, ::-2], -first], axis=1).flatten(1)


GRAPHS = {
    "gelu": nn.gelu_approx,
    "gate": lambda x: mx.clip(x, -1, 0.5) * mx.sigmoid(1.7 * x) + mx.tanh(x / 3),
    "decay": lambda x: mx.exp(-mx.logaddexp(x.astype(mx.float32), 0)),
    "roots": lambda x: mx.rsqrt(x.square() + 1) - mx.sqrt(x.abs()) + (x.abs() + 1) ** 1.5,
    "broadcast": lambda x: x[:, :1] * x + x.sum(axis=-1, keepdims=True),
    "routed": routed,
    "router": lambda x: x @ mx.sin(mx.arange(5 * 1101.0)).reshape(5, -1).astype(x.dtype).T,
    "by head": by_head,
    "unchanged": lambda x: x,
    "partly on MLX": lambda x: mx.where(x > 0, mx.sin(2 * x), x) + x,
}


def replayed(tapes, graph, x):
    stand_in = tapes.hole(-1, [], x)
    tape, _, on_mlx = tapes.record([stand_in], graph(stand_in))
    (y,) = tapes.replay(tape, [x], lambda *_: None, [], [])
    return y, on_mlx


@pytest.mark.parametrize("dtype", checks.TOLERANCES, ids=str)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_replay_is_right_and_depends_on_the_row_alone(best_backend, name, dtype):
    # No two are equal, so that the order of the experts is certain.
    x = mx.array(np.random.default_rng(0).permutation(40 * 1101).reshape(40, -1) / 11010 - 2)
    x = x.astype(dtype)
    y, on_mlx = replayed(best_backend.tapes, GRAPHS[name], x)
    assert set(on_mlx) == ({"Greater", "Select", "Sin"} if name == "partly on MLX" else set())
    exact = GRAPHS[name](x.astype(mx.float32)).astype(y.dtype)
    checks.compare(y, exact, checks.TOLERANCES[dtype])
    assert mx.array_equal(replayed(best_backend.tapes, GRAPHS[name], x[17:18])[0], y[17:18])


def test_holes_are_filled_anew_and_shapes_are_checked(best_backend):
    tapes, x = best_backend.tapes, mx.arange(4.0)
    stand_in = tapes.hole(-1, [], x)
    tape, *_ = tapes.record([stand_in], tapes.hole(7, [2 * stand_in], x) + stand_in)
    for shift in 1, 5:
        (y,) = tapes.replay(tape, [x], lambda index, given, by=shift: given[0] + index * by, [], [])
        assert y.tolist() == (3 * x + 7 * shift).tolist()
    with pytest.raises(ValueError, match="not as it was recorded"):
        tapes.replay(tape, [x[:3]], lambda _, given: given[0], [], [])
    with pytest.raises(ValueError, match="not as it was recorded"):
        tapes.replay(tape, [x], lambda _, given: given[0][:3], [], [])
