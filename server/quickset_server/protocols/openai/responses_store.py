"""The latest responses, in memory, for requests that refer to them."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from quickset_engine.api import RequestError

from ...chat.conversation import Json
from ...http.errors import ApiError
from ...http.limits import MAX_BODY_BYTES, Totals
from ..parameters import MAX_MESSAGES
from .responses_items import Item, Reference
from .responses_schema import ResponseRequest

MAX_RESPONSES = 10_000
MAX_BYTES = 128 << 20
NODE_BYTES = 256  # what Python spends on a node, beside its item
SERIAL = 32  # characters of a response's id, with which its items' ids go on after their prefix
FORGOTTEN = "is not stored here. Only the latest are kept, until the server stops"

ITEMS = TypeAdapter(list[Item])

# A conversation's items as JSON, in order. Each key is a hash of the items up to its own.
History = dict[bytes, bytes]


@dataclass(slots=True)
class Node:
    """An input item. Conversations form a tree, in which those that begin alike share nodes."""

    parent: bytes  # its key, which is empty before the first item
    item: bytes
    holders: int = 0  # its children, and the responses whose input ends with it


class Stored(NamedTuple):
    """A response, as JSON so that its size is known."""

    response: bytes
    output: dict[str, bytes]  # by id
    last_input: bytes  # the key of a node

    @property
    def nbytes(self) -> int:
        return len(self.response) + sum(map(len, self.output.values()))


class ResponseStore:
    """The least recently used make room. Any thread may use it.

    A conversation's items are held once, whether each request names the response before it or
    sends them all again. They stay while any response has them as its input.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._nodes: dict[bytes, Node] = {}
        self._lock = threading.RLock()

    def add(self, response: Json, history: History) -> None:
        output = {item["id"]: to_json(item) for item in response["output"]}
        stored = Stored(to_json(response), output, next(reversed(history)))
        with self._lock:
            self._hold(history)
            self._stored[response["id"]] = stored
            self.nbytes += stored.nbytes
            while self.nbytes > MAX_BYTES or len(self._stored) > MAX_RESPONSES:
                self.remove(next(iter(self._stored)))

    def get(self, name: str) -> Stored | None:
        with self._lock:
            if stored := self._stored.get(name):
                self._stored.move_to_end(name)
            return stored

    def remove(self, name: str) -> Stored | None:
        with self._lock:
            if stored := self._stored.pop(name, None):
                self.nbytes -= stored.nbytes
                self._release(stored.last_input)
            return stored

    def history(self, name: str) -> History | None:
        """Return all that a response had as its input."""
        with self._lock:
            if not (stored := self.get(name)):
                return None
            items, key = [], stored.last_input
            while key:
                items.append((key, self._nodes[key].item))
                key = self._nodes[key].parent
            return dict(reversed(items))

    def resolve(self, body: ResponseRequest) -> History:
        """Put the whole conversation in the request's `input`, and return it for `add`."""
        earlier, parts = self._earlier(body.previous_response_id)
        parts += [
            self._item(item.id) if isinstance(item, Reference) else to_json(sent)
            for item, sent in zip(body.input, body.input_as_sent, strict=True)
        ]
        whole = [*earlier.values(), *parts]
        if sum(map(len, whole)) > MAX_BODY_BYTES:
            raise ApiError(413, f"the conversation is larger than {MAX_BODY_BYTES >> 20} MiB")
        if len(whole) > MAX_MESSAGES:
            raise RequestError(f"the conversation has more than {MAX_MESSAGES} items", "input")
        if earlier or any(isinstance(item, Reference) for item in body.input):
            Totals().add(text := b"[%s]" % b",".join(whole))
            body.input = ITEMS.validate_python(from_json(text))
        return _extended(earlier, parts)

    def _hold(self, history: History) -> None:
        parent = b""
        for key, item in history.items():
            if key not in self._nodes:
                self._nodes[key] = Node(parent, item)
                self.nbytes += len(item) + NODE_BYTES
                if parent:
                    self._nodes[parent].holders += 1
            parent = key
        self._nodes[parent].holders += 1

    def _release(self, key: bytes) -> None:
        while key:
            node = self._nodes[key]
            node.holders -= 1
            if node.holders:
                return
            del self._nodes[key]
            self.nbytes -= len(node.item) + NODE_BYTES
            key = node.parent

    def _earlier(self, name: str | None) -> tuple[History, list[bytes]]:
        """Return a response's input and its output."""
        if not name:
            return {}, []
        with self._lock:
            if (stored := self.get(name)) and (history := self.history(name)):
                return history, [*stored.output.values()]
        problem = f"the response {name!r:.80} {FORGOTTEN}"
        raise RequestError(problem, "previous_response_id", "previous_response_not_found")

    def _item(self, name: str) -> bytes:
        stored = self.get(f"resp_{name.partition('_')[2][:SERIAL]}")
        if not (stored and name in stored.output):
            raise ApiError(404, f"the item {name!r:.80} {FORGOTTEN}", param="input")
        return stored.output[name]


def _extended(history: History, items: Sequence[bytes]) -> History:
    history, key = dict(history), next(reversed(history), b"")
    for item in items:
        key = hashlib.sha256(key + item).digest()
        history[key] = item
    return history
