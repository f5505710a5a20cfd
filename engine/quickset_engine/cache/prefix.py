"""A sequence's first tokens, who may reuse their state, and the secrets that follow from both."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]
Scope = bytes  # a digest


def shared_length(one: Tokens, other: Tokens) -> int:
    size = min(len(one), len(other))
    differs = one[:size] != other[:size]
    return int(differs.argmax()) if differs.any() else size


@dataclass(frozen=True)
class Prefix:
    """Within a scope, any run of first tokens is shared.

    The first `opening` tokens also belong to a second scope, which is named by a hash of all of
    them. So another client reaches them only with the same opening, whole, and a guess that is
    nearly right finds as little as one that is far off.
    """

    tokens: Tokens
    scope: Scope
    opening: int
    opening_scope: Scope

    @staticmethod
    def of(tokens: Tokens, scope: str = "", opening: int = 0, adapters: str = "") -> "Prefix":
        """Nothing is shared between different `adapters`."""
        opening = max(0, min(int(opening), len(tokens)))
        lead = adapters.encode()
        own = hashlib.sha256(lead + b"scope " + scope.encode(errors="surrogatepass"))
        common = hashlib.sha256(lead + b"opening " + tokens[:opening].tobytes())
        return Prefix(tokens, own.digest(), opening, common.digest())

    def __len__(self) -> int:
        return len(self.tokens)

    def until(self, length: int | None) -> "Prefix":
        return replace(self, tokens=self.tokens[:length])

    def shared_with(self, other: "Prefix") -> int:
        """Count the tokens that the two have in common and may share."""
        if self.scope == other.scope:
            return shared_length(self.tokens, other.tokens)
        is_same_opening = self.opening_scope == other.opening_scope
        return min(self.opening, len(self), len(other)) if is_same_opening else 0

    def digest(self, length: int) -> "hashlib._Hash":
        """Hash the scope and so many tokens. Only someone who has both can work out the result."""
        return hashlib.sha256(self.scope + self.tokens[:length].tobytes())

    def secrets(self, lengths: Iterable[int]) -> Iterator[bytes]:
        """Yield that hash at each of some rising lengths, in one pass over the tokens."""
        digest, done = self.digest(0), 0
        for length in lengths:
            digest.update(self.tokens[done:length].tobytes())
            done = length
            yield digest.digest()

    def snapshot_keys(self, lengths: list[int]) -> Iterator[bytes]:
        """Name snapshots in memory. The one that ends an opening is for all who share it."""
        for length, secret in zip(lengths, self.secrets(lengths), strict=True):
            yield self.opening_scope if length == self.opening else secret
