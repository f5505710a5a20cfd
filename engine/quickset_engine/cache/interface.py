"""What the engine asks of the state that a model or drafter keeps for one sequence."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar, runtime_checkable

import mlx.core as mx

Tensors = dict[str, mx.array]


class Resumable(Protocol):
    """What a model or drafter keeps for one sequence, and can pass on to another that begins alike.

    It comes in two parts. Full attention has a slot for each token, so it can be cut anywhere. A
    recurrent state or a sliding window cannot, and is kept whole, in a snapshot.
    """

    def slots(self, start: int, end: int) -> Tensors:
        """The slots of those tokens, each [1, heads, slots, dim]."""

    def snapshot(self) -> Tensors:
        """All the rest, at the present length. Later passes leave these arrays as they are."""

    def restore(self, length: int, tensors: Tensors) -> None:
        """Make a new state that of `length` tokens, from their slots and any snapshot there.

        More slots may follow those, as room to grow.
        """

    def reserve(self, tokens: int) -> None:
        """Make room for so many tokens now, a layer at a time, and not all at once in a pass."""


class Rebuilt:
    """A state that is quick to make again from the tokens, and so passes nothing on."""

    def slots(self, start: int, end: int) -> Tensors:
        return {}

    def snapshot(self) -> Tensors:
        return {}

    def restore(self, length: int, tensors: Tensors) -> None:
        pass

    def reserve(self, tokens: int) -> None:
        pass


@runtime_checkable
class Subscriber(Protocol):
    """A reader of the target's auxiliary hidden states. A pass collects only those that are read.

    Among `aux_layers`, i is the output of layer i, -1 is the first layer's input, and the
    number of layers is the head's input, after the final norm.
    """

    aux_layers: Sequence[int]
    reads_prompt: bool  # if not, a chunk without logits queues zeros, and may skip its last layers
    queued: list[mx.array]  # each commit adds [tokens, width], with the layers side by side


class Cache(Resumable, Protocol):
    """A sequence's history, and after it the rows of a tree that await their verdict."""

    length: int  # tokens of history
    subscribers: Sequence[Subscriber]
    adapters: Mapping[str, float]  # the LoRA adapters that all its rows have, with their scales

    def commit(self, path: Sequence[int]) -> None:
        """Append these rows, a path from the root, to the history, and drop all others."""

    def flush(self) -> None:
        """Fold in what is pending, and evaluate whatever is still lazy."""


Part = TypeVar("Part", int, str)


def nested(parts: Iterable[tuple[Part, Tensors]]) -> Tensors:
    """Several parts' tensors as one set, each under its part's name."""
    return {f"{part}/{name}": array for part, tensors in parts for name, array in tensors.items()}


def unnested(tensors: Tensors) -> defaultdict[str, Tensors]:
    parts: defaultdict[str, Tensors] = defaultdict(dict)
    for path, array in tensors.items():
        part, _, name = path.partition("/")
        parts[part][name] = array
    return parts


def evaluate_by_layer(copies: Sequence[Tensors]) -> None:
    """Evaluate copies so that each layer's source is freed before the next one's is copied."""
    for name in dict.fromkeys(name for tensors in copies for name in tensors):
        mx.eval([tensors[name] for tensors in copies if name in tensors])
