import itertools

import numpy as np
import pytest

from quickset_engine.speculation.budget.calibration import Calibration
from quickset_engine.speculation.builder import Draft, Guess
from quickset_engine.speculation.drafters.lookup import Index, _continuations


def offer(table, path=()):
    """`table` maps a path of tokens to the q of its last."""
    below = [p for p in table if p[:-1] == path]
    return lambda: [Guess(p[-1], table[p], offer(table, p)) for p in below]


def draft_of(chain=False, max_depth=9, **sources):
    draft = Draft(99, Calibration(), max_depth, chain)
    for name, table in sources.items():
        draft.root.offer(name, offer(table))
    return draft


def paths(draft, nodes):
    tree = draft.tree(nodes)
    return [tuple(tree.tokens[r] for r in tree.path(row)[1:]) for row in range(1, len(tree))]


@pytest.mark.parametrize("seed", range(20))
def test_every_prefix_is_the_best_tree_of_its_size(seed):
    rng, table, parents = np.random.default_rng(seed), {}, [()]
    while len(table) < 10:
        parent = parents.pop(rng.integers(len(parents)))
        for token, q in enumerate(rng.dirichlet(np.ones(rng.integers(2, 5)))[:-1]):
            table[(*parent, token)] = float(np.clip(q, 1e-3, None))
            parents.append((*parent, token))

    def gain(chosen):
        return sum(np.prod([table[path[: i + 1]] for i in range(len(path))]) for path in chosen)

    draft = draft_of(model=table)
    built = paths(draft, draft.best(7))
    for size in range(1, 8):
        subsets = itertools.combinations(table, size)
        trees = (s for s in subsets if all(len(path) == 1 or path[:-1] in s for path in s))
        assert gain(built[:size]) == pytest.approx(max(map(gain, trees)))


def test_a_chain_takes_the_best_child_only():
    draft = draft_of(chain=True, model={(1,): 0.5, (2,): 0.4, (1, 3): 0.1, (1, 4): 0.2})
    assert paths(draft, draft.best(8)) == [(1,), (1, 4)]


def test_depth_and_floor_bound_the_tree():
    table = {(1,): 0.9, (2,): 0.001, (1, 1): 0.9, (1, 1, 1): 0.9}
    draft = draft_of(max_depth=2, model=table)
    assert paths(draft, draft.best(8, floor=0.01)) == [(1,), (1, 1)]


def test_sources_share_a_node_and_siblings_sum_to_at_most_one():
    draft = draft_of(lookup={(1,): 0.8, (2,): 0.2, (1, 5): 0.9}, model={(1,): 0.7, (3,): 0.3})
    nodes = draft.best(8)
    assert paths(draft, nodes) == [(1,), (1, 5), (3,), (2,)]
    assert nodes[0].sources == ("lookup", "model")
    assert sum(node.p for node in draft.root.ranked) == pytest.approx(1)


def test_labels_go_to_children_of_accepted_nodes_by_class_and_depth():
    draft = draft_of(
        lookup={(1,): 0.5, (1, 5): 0.5, (1, 5, 6): 0.5}, model={(1,): 0.5, (3,): 0.3, (3, 4): 0.5}
    )
    draft.learn([1, 7])
    moved = {key: np.sign(c.a) for key, c in draft._calibration.curves.items() if c.a}
    assert moved == {"lookup+model 1": 1, "model disputed 1": -1, "lookup disputed 2": -1}


def test_padding_never_repeats_a_sibling():
    draft = draft_of(model={(0,): 0.5, (2,): 0.3})
    tree = draft.tree(draft.best(2), padding=3)
    assert (tree.tokens, tree.parents) == ((99, 0, 2, 1, 3, 4), (-1, 0, 0, 0, 0, 0))


def lookup(text, count):
    index, draft = Index(), Draft(text[-1], Calibration(), 99)
    index.extend(text[:3])
    index.extend(text)
    draft.root.offer("lookup", lambda: _continuations(text, len(text), index.matches(text)))
    nodes = draft.best(count)
    return paths(draft, nodes), nodes


def test_lookup_prefers_the_longer_match_and_the_more_frequent():
    assert lookup([1, 2, 3, 7, 0, 9, 3, 8, 1, 2, 3], 1)[0] == [(7,)]
    assert lookup([3, 7, 0, 3, 7, 1, 3, 8, 2, 3], 1)[0] == [(7,)]
    assert lookup([1, 2, 3], 4)[0] == []
    short, long = (lookup([*range(n), 50, 60, *range(n)], 1)[1][0].p for n in (2, 20))
    assert short < 0.5 < 0.9 < long


def test_lookup_follows_a_loop_past_the_end_of_the_text():
    assert lookup([9, 1, 2, 1, 2], 5)[0][-1] == (1, 2, 1, 2, 1)


def test_a_source_may_think_again():
    draft = draft_of(model={(1,): 0.9, (1, 5): 0.5}, lookup={(1,): 0.5})
    assert paths(draft, draft.best(2)) == [(1,), (1, 5)]
    draft.root.offer("model", offer({(1,): 0.1, (2,): 0.8}))
    assert paths(draft, nodes := draft.best(3)) == [(2,), (1,), (1, 5)]
    assert (nodes[1].p, nodes[1].sources) == (pytest.approx(0.1), ("model", "lookup"))
    assert draft.root.asked == ["model", "lookup"]
