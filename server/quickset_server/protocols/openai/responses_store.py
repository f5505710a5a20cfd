"""The latest responses, in memory, for requests that refer to them."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from pydantic import TypeAdapter
from pydantic_core import to_json

from quickset_engine.api import RequestError

from ...chat.conversation import Json
from ...http.errors import ApiError
from ...http.limits import MAX_BODY_BYTES, Totals
from ..parameters import MAX_MESSAGES
from .responses_items import Item, Reference
from .responses_schema import ResponseRequest

MAX_RESPONSES = 10_000
MAX_BYTES = 128 << 20
SERIAL = 32  # characters of a response's id, with which its items' ids go on after their prefix
FORGOTTEN = "is not stored here. Only the latest are kept, until the server stops"

ITEMS = TypeAdapter(list[Item])


class Stored(NamedTuple):
    """As JSON, so that its size is known. It has its whole history, and outlives its ancestors."""

    response: bytes
    history: bytes  # the items of its input, without the brackets round them
    output: dict[str, bytes]  # by id

    @property
    def nbytes(self) -> int:
        return len(self.response) + len(self.history) + sum(map(len, self.output.values()))


class ResponseStore:
    """The least recently used make room. Any thread may use it."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def add(self, response: Json, history: bytes) -> None:
        output = {item["id"]: to_json(item) for item in response["output"]}
        stored = Stored(to_json(response), history, output)
        with self._lock:
            self._stored[response["id"]] = stored
            self._nbytes += stored.nbytes
            while self._nbytes > MAX_BYTES or len(self._stored) > MAX_RESPONSES:
                self._nbytes -= self._stored.popitem(last=False)[1].nbytes

    def get(self, name: str) -> Stored | None:
        with self._lock:
            if stored := self._stored.get(name):
                self._stored.move_to_end(name)
            return stored

    def remove(self, name: str) -> Stored | None:
        with self._lock:
            if stored := self._stored.pop(name, None):
                self._nbytes -= stored.nbytes
            return stored

    def resolve(self, body: ResponseRequest) -> bytes:
        """Put the whole conversation in the request's `input`. Returns it as a history to store."""
        parts = self._earlier(body.previous_response_id) if body.previous_response_id else []
        parts += [
            self._item(item.id)
            if isinstance(item, Reference)
            else item.model_dump_json(exclude_unset=True).encode()
            for item in body.input
        ]
        if sum(map(len, parts)) > MAX_BODY_BYTES:
            raise ApiError(413, f"the conversation is larger than {MAX_BODY_BYTES >> 20} MiB")
        history = b",".join(parts)
        if body.previous_response_id or any(isinstance(item, Reference) for item in body.input):
            Totals().add(history)
            body.input = ITEMS.validate_json(b"[%s]" % history)
        if len(body.input) > MAX_MESSAGES:
            raise RequestError(f"the conversation has more than {MAX_MESSAGES} items", "input")
        return history

    def _earlier(self, name: str) -> list[bytes]:
        if not (stored := self.get(name)):
            problem = f"the response {name!r:.80} {FORGOTTEN}"
            raise RequestError(problem, "previous_response_id", "previous_response_not_found")
        return [stored.history, *stored.output.values()]

    def _item(self, name: str) -> bytes:
        stored = self.get(f"resp_{name.partition('_')[2][:SERIAL]}")
        if not (stored and name in stored.output):
            raise ApiError(404, f"the item {name!r:.80} {FORGOTTEN}", param="input")
        return stored.output[name]
