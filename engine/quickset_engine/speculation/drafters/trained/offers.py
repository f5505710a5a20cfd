"""From a drafter's logits for each node that it was asked about, to its guesses there."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx

from ....backends import Backend
from ...builder import Guess
from ..interface import Ask
from .lattice import WIDTH, hopeful


def offer_best(
    name: str,
    asks: Sequence[Ask],
    logits: mx.array,
    backend: Backend,
    tokens: mx.array | None = None,
) -> None:
    """`logits` has a row for each node. They are ranked as the target's will be, in one wait.

    `tokens` names their columns, if the vocabulary is reduced.
    """
    tables = []
    for seq, nodes in asks:
        own, logits = logits[: len(nodes)], logits[len(nodes) :]
        if tokens is not None:
            if seq.sampler.is_greedy and not seq.sampler.needs_paths:
                columns, qs = backend.top(own, WIDTH)
                tables.append((tokens[columns], qs))
                continue
            spread = mx.full((len(nodes), seq.vocab), -mx.inf, own.dtype)
            own = mx.put_along_axis(spread, tokens[None], own, axis=1)  # noise and masks go by id
        tables.append(backend.top(Ask(seq, nodes).scores(backend, own), WIDTH))
    mx.eval(tables)
    for ask, table in zip(asks, tables, strict=True):
        for node, *row in zip(ask.nodes, *(cast(Any, t.tolist()) for t in table), strict=True):
            node.offer(name, partial(_guesses, *row))


def _guesses(tokens: list[int], qs: list[float]) -> Iterator[Guess]:
    return (Guess(tokens[column], qs[column]) for column in hopeful(qs))
