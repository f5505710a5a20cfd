"""Every row of a tree against stock mlx-lm decoding of that row's path."""

import copy
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model as load_stock

import tiny
from helpers import SMALL, floats, random_tree
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.models import Segment, load_model
from quickset_engine.models.build import lazy_module
from quickset_engine.tree import Tree

# mlx-lm misreads these tiny configs: it has defaults of its own for RoPE and the soft cap, one
# group in Mamba-2's norm, and other layers with a window. test_transformers.py judges the reading.
MISREAD = "qwen3_5", "qwen3_5_moe", "gpt_oss", "gemma4", "gemma4_text", "mamba2", "ministral3"


class Stock:
    """mlx-lm's own ops and caches, one token at a time."""

    def __init__(self, folder):
        checkpoint = open_checkpoint(str(folder))
        is_misread = checkpoint.config["model_type"] in MISREAD
        self.model = lazy_module(checkpoint) if is_misread else load_stock(Path(folder))[0]
        self.cache = make_prompt_cache(self.model)

    def logits(self, tree):
        self.caches, rows = [], []
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            self.caches.append(copy.deepcopy(self.caches[parent] if parent >= 0 else self.cache))
            rows.append(floats(self.model(mx.array([[token]]), cache=self.caches[-1])[0, 0]))
        return np.stack(rows)

    def commit(self, path):
        self.cache = self.caches[path[-1]]


def verify(model, cache, tree):
    return floats(model.forward([Segment(cache, tree, len(tree))])[0])


def crooked_path(rng, tree):
    """A path that is not the tree's first rows, so that committing it has to move some."""
    paths = [tree.path(row) for row in range(len(tree))]
    crooked = [path for path in paths if path != list(range(len(path)))] or paths
    return crooked[rng.integers(len(crooked))]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rows_match_stock_decoding_over_several_commits(checkpoint, backend, family):
    rng = np.random.default_rng(1)
    model, stock = (
        load_model(open_checkpoint(checkpoint(family)), backend),
        Stock(checkpoint(family)),
    )
    cache = model.new_cache()
    trees = [Tree.chain(range(11)), *(random_tree(rng, rows) for rows in (9, 1, 16, 5, 12, 7))]
    for tree in trees:
        np.testing.assert_allclose(verify(model, cache, tree), stock.logits(tree), atol=5e-4)
        path = list(range(len(tree))) if tree.is_chain else crooked_path(rng, tree)
        cache.commit(path)
        stock.commit(path)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_tree_can_grow_over_several_passes(checkpoint, backend, family):
    rng = np.random.default_rng(2)
    model, stock = (
        load_model(open_checkpoint(checkpoint(family)), backend),
        Stock(checkpoint(family)),
    )
    cache = model.new_cache()
    for _ in range(3):
        tree, logits = random_tree(rng, 12), []
        for start, end in (0, 3), (3, 4), (4, 12):
            part = Tree(tree.tokens[:end], tree.parents[:end])
            logits.append(floats(model.forward([Segment(cache, part, end - start)])[0]))
        np.testing.assert_allclose(np.concatenate(logits), stock.logits(tree), atol=5e-4)
        cache.commit(path := crooked_path(rng, tree))
        stock.commit(path)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_segments_of_one_pass_keep_to_their_own_caches(checkpoint, backend, family):
    rng = np.random.default_rng(3)
    model = load_model(open_checkpoint(checkpoint(family)), backend)
    together, alone = ([model.new_cache() for _ in range(3)] for _ in range(2))
    for _ in range(3):
        trees = [random_tree(rng, 6), Tree.chain(rng.integers(256, size=9).tolist())]
        trees.append(random_tree(rng, 3))
        segments = map(Segment, together, trees, (6, 1, 3))
        for shared, own, tree, logits in zip(
            together, alone, trees, model.forward(list(segments)), strict=True
        ):
            expected = verify(model, own, tree)[-logits.shape[0] :]
            np.testing.assert_allclose(floats(logits), expected, atol=5e-4)
            shared.commit(path := crooked_path(rng, tree))
            own.commit(path)


def assert_bit_identical(model, rng, prompt_length):
    """Trees beside a neighbour after one prefill, against single rows after a ragged prefill."""
    prompt = rng.integers(256, size=prompt_length).tolist()
    speculating, plain, neighbour = model.new_cache(), model.new_cache(), model.new_cache()
    for cache, chunks in (speculating, [prompt]), (plain, [prompt[:1], prompt[1:20], prompt[20:]]):
        for chunk in chunks:
            model.forward([Segment(cache, Tree.chain(chunk), 0)])
            cache.commit(range(len(chunk)))
    for rows in 5, 13, 2, 33, 8:
        tree = random_tree(rng, rows)
        beside = Segment(neighbour, random_tree(rng, 4), 4)
        logits = floats(model.forward([beside, Segment(speculating, tree, rows)])[1])
        neighbour.commit([0])
        speculating.commit(path := crooked_path(rng, tree))
        for row in path:
            expected = verify(model, plain, Tree.chain([tree.tokens[row]]))[0]
            np.testing.assert_array_equal(logits[row], expected)
            plain.commit([0])


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    ("dtype", "bits"), [("bfloat16", 0), ("float16", 0), ("float32", 0), ("bfloat16", 4)]
)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_are_bit_identical_on_the_cpu_kernels(checkpoint, best_backend, family, dtype, bits):
    model = load_model(open_checkpoint(checkpoint(family, dtype=dtype, bits=bits)), best_backend)
    assert_bit_identical(model, np.random.default_rng(4), prompt_length=270)


@pytest.mark.cpu_kernels
def test_logits_are_bit_identical_on_a_real_model(best_backend):
    assert_bit_identical(
        load_model(open_checkpoint(SMALL), best_backend), np.random.default_rng(5), 70
    )


def test_a_real_model_agrees_with_stock_mlx_lm(best_backend):
    real = open_checkpoint(SMALL)
    tokens = real.tokenizer.encode("The capital of France is Paris, and that of Italy is")
    model, stock = load_model(real, best_backend), Stock(real.path).model
    stock.set_dtype(mx.float32)
    ours, exact = verify(model, model.new_cache(), Tree.chain(tokens)), stock(mx.array([tokens]))[0]
    assert real.tokenizer.decode([ours[-1].argmax()]) == " Rome"
    distance = np.abs(floats(mx.softmax(mx.array(ours), -1) - mx.softmax(exact, -1))).sum(-1) / 2
    assert distance.mean() < 0.08  # what bfloat16 costs


def test_a_round_does_not_copy_the_history(checkpoint, backend):
    model = load_model(open_checkpoint(checkpoint()), backend)
    cache, rng = model.new_cache(), np.random.default_rng(6)

    def addresses():
        cache.flush()
        return [np.asarray(memoryview(b)).ctypes.data for kv in cache.layers for b in kv.buffers]

    verify(model, cache, Tree.chain(range(40)))
    cache.commit(range(40))
    before = addresses()
    for _ in range(4):
        verify(model, cache, tree := random_tree(rng, 9))
        mx.synchronize()
        cache.commit(crooked_path(rng, tree))
        verify(model, cache, Tree.chain([1]))
        mx.synchronize()
        cache.commit([0])
        assert addresses() == before
