"""A stored response's input, as the pages of GET /v1/responses/ID/input_items."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic_core import from_json

from ...chat.conversation import Json
from ...http.bodies import Schema
from ...http.errors import ApiError
from .responses_store import History

# What a listed part has, where a request may leave it out.
DEFAULTS: dict[str, Json] = {"output_text": {"annotations": []}, "input_image": {"detail": "auto"}}


class Listing(Schema):
    after: str = ""
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"

    def page(self, history: History) -> Json:
        by_id: dict[str, Json] = {}
        for key, text in history.items():
            item = _in_full(from_json(text))
            if not isinstance(name := item.get("id"), str) or name in by_id:
                name = f"{'msg' if item['type'] == 'message' else 'item'}_{key.hex()[:32]}"
            by_id[name] = item | {"id": name}
        ids = list(by_id if self.order == "asc" else reversed(by_id))
        if self.after and self.after not in by_id:
            raise ApiError(404, f"the input has no item {self.after!r:.80}", param="after")
        rest = ids[ids.index(self.after) + 1 :] if self.after else ids
        shown = rest[: self.limit]
        return {
            "object": "list",
            "data": [by_id[name] for name in shown],
            "first_id": shown[0] if shown else None,
            "last_id": shown[-1] if shown else None,
            "has_more": len(rest) > len(shown),
        }


def _in_full(item: Json) -> Json:
    """A request may leave out an item's type and status, and give a message's one text bare."""
    item = {"type": "message", "status": "completed"} | {
        name: value for name, value in item.items() if value is not None
    }
    if item["type"] != "message":
        return item
    content, kind = item["content"], "output_text" if item["role"] == "assistant" else "input_text"
    parts = [
        {"type": kind, "text": part} if isinstance(part, str) else part
        for part in (content if isinstance(content, list) else [content])
    ]
    return item | {"content": [DEFAULTS.get(part["type"], {}) | part for part in parts]}
