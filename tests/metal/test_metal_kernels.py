"""Each Metal kernel, through its launcher, against its reference."""

import mlx.core as mx
import numpy as np
import pytest

import quickset_metal
from helpers import floats, random_tree
from quickset_engine.backends import Layout, checks, reference
from quickset_engine.backends.variants import Fold, normal
from quickset_engine.tree import Tree
from quickset_metal.tables import MAX_NODES, SLOTS, visit_table

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16
TOLERANCES = {F32: 2e-5, F16: 2e-3, BF16: 1e-2}


def assert_agrees(name, *args):
    """The reference runs in float32, so only the kernel's last rounding may differ."""
    wide = [x.astype(F32) if isinstance(x, mx.array) else x for x in args]
    results = getattr(quickset_metal, name)(*args), getattr(reference, name)(*wide)
    for ours, exact in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
        checks.compare(ours.astype(F32), exact, TOLERANCES[ours.dtype])


def attention_args(tree, past, heads=4, kv_heads=2, dim=64, dtype=F32, start=0, window=None):
    """Slots that no row may see hold NaN."""
    slots = mx.arange(past + len(tree) + 9)[:, None]
    unseen = (slots >= past + len(tree)) | (slots <= past - (window or past + 1))
    cache = [normal(dtype, 1, kv_heads, slots.size, dim, seed=seed) for seed in (1, 2)]
    queries = normal(dtype, 1, heads, len(tree) - start, dim)
    cache = [mx.where(unseen, mx.nan, buffer) for buffer in cache]
    return queries, *cache, Layout(tree, start), past, 2 * dim**-0.5, window


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [(4, 2, 64, F32), (2, 2, 80, F32), (8, 1, 128, F16), (6, 1, 256, BF16)],
)
def test_attention_over_several_spans(heads, kv_heads, dim, dtype):
    rng = np.random.default_rng(dim)
    for rows, past in (1, 0), (5, 3), (9, 150):
        args = attention_args(random_tree(rng, rows), past, heads, kv_heads, dim, dtype)
        assert_agrees("attention", *args, None)


@pytest.mark.parametrize("window", [None, 1, 3, 70, 1000])
@pytest.mark.parametrize("start", [0, 11])
def test_attention_with_windows_sinks_and_a_growing_tree(window, start):
    args = attention_args(
        random_tree(np.random.default_rng(1), 14), 100, start=start, window=window
    )
    assert_agrees("attention", *args, None)
    assert_agrees("attention", *args, 3 * normal(F32, 4))


def test_attention_at_its_limits(shim):
    if shim:
        shim.reversed = True
    rng = np.random.default_rng(2)
    assert_agrees("attention", *attention_args(random_tree(rng, 130), 40, start=66), None)
    assert_agrees("attention", *attention_args(random_tree(rng, 3), 8300), None)


@pytest.mark.parametrize(("kernel_size", "dtype", "biased"), [(4, F32, True), (2, BF16, False)])
def test_convolution(kernel_size, dtype, biased):
    rng = np.random.default_rng(3)
    history, weight = normal(dtype, kernel_size - 1, 300, seed=1), normal(dtype, 300, kernel_size)
    bias = normal(dtype, 300) if biased else None
    for nodes in 1, 2, 7, 130:
        layout = Layout(random_tree(rng, nodes))
        assert_agrees("convolve", normal(dtype, nodes, 300), history, weight, bias, layout)


def recurrence_args(shapes, tree, has_beta, path=(0, 1, 4)):
    state, pending = shapes.args(list(path) or [0])
    (q, _, beta), (k, v, g) = (shapes.records(len(tree), seed) for seed in (1, 2))
    return state, pending if path else None, q, k, v, g, beta if has_beta else None, Layout(tree)


SMALL = Fold((4, 3, 40), 2, F32)


@pytest.mark.parametrize("has_beta", [True, False])
@pytest.mark.parametrize("shapes", [SMALL, Fold((6, 4, 128), 2, BF16)], ids=str)
def test_recurrence_and_fold(shapes, has_beta):
    rng = np.random.default_rng(4)
    for nodes, path in (1, ()), (1, (0,)), (9, (0, 2, 3)), (130, range(0, 40, 2)):
        args = recurrence_args(shapes, random_tree(rng, nodes), has_beta, path)
        assert_agrees("recur", *args)
        if path:
            assert_agrees("fold", *args[:2])


def test_a_row_of_a_tree_is_bit_identical_to_plain_decoding():
    tree = random_tree(np.random.default_rng(5), 20)
    state, _, *rows, layout = recurrence_args(SMALL, tree, has_beta=True)
    together, pending = quickset_metal.recur(state, None, *rows, layout)[0], None
    for row in tree.path(19):
        q, k, v, g, beta = (array[row : row + 1] for array in rows)
        y, state, u = quickset_metal.recur(
            state, pending, q, k, v, g, beta, Layout(Tree.chain([0]))
        )
        pending = g, u, k, mx.array([0])
        np.testing.assert_array_equal(floats(y[0]), floats(together[row]))


def test_the_largest_tree_that_fits_needs_every_slot_and_the_next_one_more():
    def slots(nodes):
        return max(visit_table(Tree.branching(nodes).parents).tolist()[2::3]) + 1

    assert (slots(MAX_NODES), slots(MAX_NODES + 1)) == (SLOTS, SLOTS + 1)
    args = recurrence_args(SMALL, Tree.branching(MAX_NODES), has_beta=True)
    assert_agrees("recur", *args)
    assert not quickset_metal.recur_fits(args[0], Layout(Tree.branching(MAX_NODES + 1)))
