"""What a draft model keeps for one sequence: the opening and the recent text, in its own tokens."""

from collections.abc import Iterable
from typing import cast

import mlx.core as mx

from ...cache import Cache, Tensors
from ...tree import MAX_ROWS, Path, Tree


class Window:
    """`cache` holds the first of `tokens`, and then the uncommitted rows of `tree`.

    The tree begins with a trunk of the other tokens. Its last is the root of all paths.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.tokens: list[int] = []
        self.tail: list[int] = []  # tokens after those, which more text may yet cut differently
        self.num_read = 0  # of the target's tokens
        self.tree = Tree((), ())
        self._rows: dict[Path, int] = {}

    def slots(self, start: int, end: int) -> Tensors:
        return {}

    def snapshot(self) -> Tensors:
        if not self.cache.length:
            return {}
        self.commit()
        numbers = [self.cache.length, self.num_read, len(self.tail), *self.tail, *self.tokens]
        own = self.cache.slots(0, self.cache.length) | self.cache.snapshot()
        return own | {"numbers": mx.array(numbers, mx.int32)}

    def restore(self, length: int, tensors: Tensors) -> None:
        """Without a snapshot, or with one that has read further, it reads the text afresh."""
        if "numbers" not in tensors:
            return
        computed, num_read, tail, *tokens = cast(list[int], tensors.pop("numbers").tolist())
        if num_read <= length:
            self.tail, self.tokens, self.num_read = tokens[:tail], tokens[tail:], num_read
            self.cache.restore(computed, tensors)

    def reserve(self, tokens: int) -> None:
        pass

    def commit(self) -> None:
        """Keep the rows that came true. The last token runs again, since its logits are needed."""
        if self.tree:
            come_true = self.tokens[self.cache.length : -1]
            self.cache.commit(self.tree.follow(come_true[1:]) if come_true else [])
            self.tree, self._rows = Tree((), ()), {}

    def grow(self, paths: Iterable[Path], room: int = MAX_ROWS) -> list[Path]:
        """Give up to `room` new rows to the tokens on these paths. Returns their paths."""
        known = len(self._rows)
        if not self.tree:
            self.tree = Tree.chain(self.tokens[self.cache.length :])
            self._rows = {(): len(self.tree) - 1}
        tokens, parents = list(self.tree.tokens), list(self.tree.parents)
        for path in paths:
            for end, token in enumerate(path, 1):
                if path[:end] not in self._rows and len(self._rows) - known < room:
                    self._rows[path[:end]] = len(tokens)
                    tokens.append(token)
                    parents.append(self._rows[path[: end - 1]])
        self.tree = Tree(tuple(tokens), tuple(parents))
        return list(self._rows)[known:]
