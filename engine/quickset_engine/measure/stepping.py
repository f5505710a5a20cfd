"""Runs a model's passes by hand, to compare its trees with its single rows."""

from collections.abc import Sequence

import mlx.core as mx

from ..loading.loaded import LoadedModel
from ..models import Segment
from ..tree import Tree

PATH = 8  # tokens of one tree


def logits_after(
    model: LoadedModel, prompt: Sequence[int], reply: Sequence[int], in_trees: bool
) -> mx.array:
    """Return the float32 logits after the prompt and after each token of the reply."""
    target, rows = model.target, []
    cache, tokens = target.new_cache(), [prompt[-1], *reply]
    while uncomputed := len(prompt) - 1 - cache.length:
        count = model.memory.prefill_rows(cache.length, uncomputed, hurried=False)
        chunk = Tree.chain(prompt[cache.length : cache.length + count])
        target.forward([Segment(cache, chunk, outputs=0, is_prefill=True)])
        cache.commit(range(count))
        cache.flush()
    size = PATH if in_trees else 1
    for start in range(0, len(tokens), size):
        tree, path = _among_siblings(tokens[start : start + size])
        (logits,) = target.forward([Segment(cache, tree, len(tree))])
        rows.append(logits[mx.array(path)].astype(mx.float32))
        mx.eval(rows[-1])
        cache.commit(path)
    return mx.concatenate(rows)


def _among_siblings(tokens: Sequence[int]) -> tuple[Tree, list[int]]:
    """Make a tree in which a wrong guess comes before each of the tokens, and the path to them."""
    rows, parents, path = [tokens[0]], [-1], [0]
    for token in tokens[1:]:
        rows += [int(token == 0), token]
        parents += [path[-1]] * 2
        path.append(len(rows) - 1)
    return Tree(tuple(rows), tuple(parents)), path
