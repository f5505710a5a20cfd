"""Each Metal kernel, through its launcher, against its reference."""

import mlx.core as mx
import numpy as np
import pytest

import quickset_metal
from helpers import floats, random_tree
from quickset_engine.backends import AttentionMetadata, Backend, Layout, checks
from quickset_engine.backends.metal.variants import Fold, normal
from quickset_engine.backends.ops import sampling
from quickset_engine.tree import Tree
from quickset_metal.tables import MAX_NODES, SLOTS, visit_table

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16
TOLERANCES = {F32: 2e-5, F16: 2e-3, BF16: 1e-2}


def assert_agrees(name, *args):
    """The reference runs in float32, so only the kernel's last rounding may differ."""
    wide = [x.astype(F32) if isinstance(x, mx.array) else x for x in args]
    results = getattr(quickset_metal, name)(*args), getattr(Backend, name)(*wide)
    for ours, exact in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
        checks.compare(ours.astype(F32), exact, TOLERANCES[ours.dtype])


def attention_args(tree, past, heads=4, kv_heads=2, dim=64, dtype=F32, start=0, window=None):
    """Slots that no row may see hold NaN."""
    slots = mx.arange(past + len(tree) + 9)[:, None]
    unseen = (slots >= past + len(tree)) | (slots <= past - (window or past + 1))
    cache = [normal(dtype, 1, kv_heads, slots.size, dim, seed=seed) for seed in (1, 2)]
    queries = normal(dtype, 1, heads, len(tree) - start, dim)
    cache = [mx.where(unseen, mx.nan, buffer) for buffer in cache]
    return queries, *cache, AttentionMetadata(Layout(tree, start), past, 2 * dim**-0.5, window)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [(4, 2, 64, F32), (2, 2, 80, F32), (8, 1, 128, F16), (6, 1, 256, BF16)],
)
def test_attention_over_several_spans(heads, kv_heads, dim, dtype):
    rng = np.random.default_rng(dim)
    for rows, past in (1, 0), (5, 3), (9, 150):
        args = attention_args(random_tree(rng, rows), past, heads, kv_heads, dim, dtype)
        assert_agrees("attention", *args)


@pytest.mark.parametrize("window", [None, 1, 3, 70, 1000])
@pytest.mark.parametrize("start", [0, 11])
def test_attention_with_windows_sinks_and_a_growing_tree(window, start):
    args = attention_args(
        random_tree(np.random.default_rng(1), 14), 100, start=start, window=window
    )
    assert_agrees("attention", *args)
    assert_agrees("attention", *args[:3], args[3]._replace(sinks=3 * normal(F32, 4)))


@pytest.mark.parametrize("dim", [24, 96, 256])
def test_attention_over_8_bit_slots(dim):
    q, k, v, *rest = attention_args(random_tree(np.random.default_rng(2), 6), 70, dim=dim)
    k, v = (Backend.pack_slots(mx.nan_to_num(buffer, 9.0)) for buffer in (k, v))
    ours, exact = (op(q, k, v, *rest) for op in (quickset_metal.attention, Backend.attention))
    checks.compare(ours, exact, TOLERANCES[F32])


@pytest.mark.parametrize("window", [None, 3, 70])
def test_attention_of_a_block_that_sees_itself_whole(window):
    q, k, v, meta = attention_args(Tree.chain(range(16)), 100, window=window)
    layout = Layout(Tree.chain(range(16)), two_way=True)
    ours = quickset_metal.attention(q, k, v, meta._replace(layout=layout))
    seen = mx.arange(100, 116)[:, None] - mx.arange(116) < (window or 999)
    k, v = (mx.nan_to_num(buffer[:, :, :116]) for buffer in (k, v))
    checks.compare(
        ours, mx.fast.scaled_dot_product_attention(q, k, v, scale=meta.scale, mask=seen), 2e-5
    )


def test_attention_at_its_limits(shim):
    if shim:
        shim.reversed = True
    rng = np.random.default_rng(2)
    assert_agrees("attention", *attention_args(random_tree(rng, 130), 40, start=66))
    assert_agrees("attention", *attention_args(random_tree(rng, 3), 8300))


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


def vocabulary_rows(dtype, vocab):
    """Peaked, flat, all ties, nearly all masked, and with the best in one span and at the end."""
    rows = np.array(normal(F32, 6, vocab)) * np.array([[4], [0.3], [0], [1], [1], [1]])
    rows[3, np.arange(vocab) % 101 != 7] = -np.inf
    rows[4, :30] += 9
    rows[5, -1] = 20
    return mx.array(rows.astype(np.float32)).astype(dtype)


SHAPES = [(BF16, 9001), (F16, 203), (F32, 2049)]


@pytest.mark.parametrize(("dtype", "vocab"), [*SHAPES, (BF16, 248320)])
def test_top_ranks_as_a_stable_sort_does(dtype, vocab):
    scores = vocabulary_rows(dtype, vocab)
    order = np.argsort(-floats(scores), kind="stable")
    for count in 1, 16, *[128] * (vocab < 10_000):
        for top in quickset_metal.top, sampling.top:
            ids, probabilities = top(scores, count)
            np.testing.assert_array_equal(ids, order[:, :count])
            expected = mx.take_along_axis(mx.softmax(scores.astype(F32), -1), ids, -1)
            np.testing.assert_allclose(probabilities, expected, rtol=1e-3)


def test_top_names_real_tokens_whatever_the_scores():
    scores = mx.array([[np.nan] * 300, [-np.inf] * 300, [np.inf] * 300], F32)
    assert quickset_metal.top(scores, 3)[0].tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize(("dtype", "vocab"), SHAPES)
@pytest.mark.parametrize(
    "filters",
    [
        (1.0, 0, 1.0, 0.0),
        (1e-6, 0, 1.0, 0.0),
        (0.6, 20, 0.951, 0.0),
        (2.0, 1, 1.0, 0.0),
        (1.0, 128, 1.0, 0.1),
        (0.7, 0, 0.0, 0.0),
        (1.0, 0, 0.8, 0.0),
        (1.4, 0, 0.97, 0.01),
    ],
    ids=str,
)
def test_the_kernel_keeps_and_draws_the_references_tokens(dtype, vocab, filters, shim):
    if shim:
        shim.reversed = dtype == F32
    args = vocabulary_rows(dtype, vocab), normal(F32, 6, 2).view(mx.uint32), *filters
    ours, theirs = (np.array(op(*args)) for op in (quickset_metal.perturb, sampling.perturb))
    np.testing.assert_array_equal(ours.argmax(-1), theirs.argmax(-1))
    kept = np.isfinite(ours) & np.isfinite(theirs)
    np.testing.assert_allclose(ours[kept], theirs[kept], rtol=1e-5, atol=1e-5)
    # Summed in another order, thousands of shares can reach top_p a token sooner or later.
    slack = kept.sum(-1) // 1000
    assert ((np.isfinite(ours) != np.isfinite(theirs)).sum(-1) <= slack).all()
