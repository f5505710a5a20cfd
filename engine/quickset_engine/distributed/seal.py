"""Proves that all ranks share a secret, and keeps their messages from anyone who does not."""

import hashlib
import hmac
import itertools
import secrets
import struct
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_BYTES = 32
COUNTER = struct.Struct("<IQ")  # the cipher's nonce: a rank, and how many messages it has sent


def new_nonce() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


class Seal:
    """One rank's keys. They depend on a nonce from every rank, so nothing of another run fits."""

    def __init__(self, secret: str, nonces: Sequence[bytes], rank: int) -> None:
        # A stranger who joins gets a proof to test guesses on, and scrypt makes each guess slow.
        salt = b"".join([b"quickset ranks 1", *nonces])
        keys = hashlib.scrypt(secret.encode(), salt=salt, n=1 << 14, r=8, p=1, dklen=2 * KEY_BYTES)
        self._proof_key, self._cipher = keys[:KEY_BYTES], AESGCM(keys[KEY_BYTES:])
        self._rank, self._left = rank, (rank - 1) % len(nonces)
        self._sent, self._received = itertools.count(), itertools.count()

    def proof(self, rank: int) -> bytes:
        return hmac.digest(self._proof_key, str(rank).encode(), "sha256")

    def strangers(self, proofs: Sequence[bytes]) -> list[int]:
        """Return the ranks whose proof is not the one that the secret gives."""
        ranks = range(len(proofs))
        return [rank for rank in ranks if not hmac.compare_digest(proofs[rank], self.proof(rank))]

    def close(self, message: bytes) -> bytes:
        """Encrypt the next message for the rank on the right."""
        return self._cipher.encrypt(COUNTER.pack(self._rank, next(self._sent)), message, None)

    def open(self, sealed: bytes) -> bytes | None:
        """Return None unless this is the next message from the left, as it was sent."""
        try:
            nonce = COUNTER.pack(self._left, next(self._received))
            return self._cipher.decrypt(nonce, sealed, None)
        except InvalidTag:
            return None
