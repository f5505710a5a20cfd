"""Format 2 of the disk cache: tensors in a file that only someone with its secret can open.

    salt | the header's size | the header, sealed | each tensor, sealed

The key comes from the secret and the file's own random salt, so the parts' numbers can serve as
nonces. A part that is altered, moved or taken from another file fails to open. The cipher is
AES in OCB mode, which authenticates in the same pass as it decrypts, since a resume waits for it.
"""

import hmac
import json
import os
from typing import Any, BinaryIO, NamedTuple

import mlx.core as mx
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESOCB3

from .interface import Tensors

FORMAT = "2"
KEY_BYTES, SALT_BYTES, SIZE_BYTES, NONCE_BYTES, TAG_BYTES = 16, 16, 3, 12, 16
DTYPES = {str(value): value for value in vars(mx).values() if isinstance(value, mx.Dtype)}

Notes = dict[str, Any]


class Header(NamedTuple):
    notes: Notes
    tensors: list[tuple[str, str, list[int]]]  # each one's name, type and shape


def name_for(secret: bytes) -> str:
    return hmac.digest(secret, b"name", "sha256")[:16].hex()


class Cipher:
    """Seals or opens one file's parts, in order."""

    def __init__(self, secret: bytes, salt: bytes) -> None:
        self._aes = AESOCB3(hmac.digest(secret, b"key" + salt, "sha256")[:KEY_BYTES])
        self._parts = 0

    def seal(self, plain: memoryview) -> bytes:
        return self._aes.encrypt(self._nonce(), plain, None)

    def open(self, sealed: memoryview, plain: memoryview) -> None:
        try:
            self._aes.decrypt_into(self._nonce(), sealed, None, plain)
        except InvalidTag:
            raise ValueError("its seal is broken") from None

    def _nonce(self) -> bytes:
        self._parts += 1
        return self._parts.to_bytes(NONCE_BYTES, "big")


def write(file: BinaryIO, secret: bytes, notes: Notes, tensors: Tensors) -> None:
    cipher = Cipher(secret, salt := os.urandom(SALT_BYTES))
    shapes = [(name, str(array.dtype), array.shape) for name, array in tensors.items()]
    header = json.dumps([notes, shapes]).encode()
    file.write(salt + len(header).to_bytes(SIZE_BYTES, "big") + cipher.seal(memoryview(header)))
    mx.eval(arrays := [mx.contiguous(array) for array in tensors.values()])
    for array in arrays:
        file.write(cipher.seal(_bytes_of(array)))


class Reader:
    """Opens a file's header at once, and its tensors on request. Damage is a `ValueError`."""

    def __init__(self, file: BinaryIO, secret: bytes) -> None:
        self._file = file
        self._cipher = Cipher(secret, file.read(SALT_BYTES))
        self._sealed = memoryview(bytearray())
        header = bytearray(int.from_bytes(file.read(SIZE_BYTES), "big"))
        self._open_next(memoryview(header))
        self.header = Header(*json.loads(header))

    def tensors(self) -> Tensors:
        """Decrypt straight into MLX's buffers, one for each tensor, so that each is freed alone."""
        arrays = {name: mx.zeros(shape, DTYPES[kind]) for name, kind, shape in self.header.tensors}
        mx.eval(arrays)
        for array in arrays.values():
            self._open_next(_bytes_of(array))
        return arrays

    def _open_next(self, plain: memoryview) -> None:
        size = len(plain) + TAG_BYTES
        if len(self._sealed) < size:
            self._sealed = memoryview(bytearray(size))
        if self._file.readinto(self._sealed[:size]) < size:  # type: ignore[attr-defined]
            raise ValueError("it is cut short")
        self._cipher.open(self._sealed[:size], plain)


def _bytes_of(array: mx.array) -> memoryview:
    return np.frombuffer(array, np.uint8).data  # type: ignore[call-overload, no-any-return]
