"""The fields by which a request says who may reuse its text, and whether it may be kept."""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic import Field
from pydantic_core import from_json

from ..chat.privacy import OnDisk, Privacy
from ..http.bodies import Schema

# Claude Code's older form of `metadata.user_id`. The newer one is a JSON object.
CLAUDE_CODE_USER = re.compile(r"(user_[^_]*_account_[^_]*)_session_.*")
CLAUDE_CODE_RUN = re.compile(r"cc_.*|.*session_id")  # that object's keys which vary between runs


class Private(Schema):
    cache_salt: str = ""
    user: str = ""
    safety_identifier: str = ""
    metadata: dict[str, Any] = Field({})
    cache_prompt: bool = True
    prompt_cache_retention: str = "24h"  # or "in_memory", which clients spell in several ways
    store: bool = True

    def privacy(self) -> Privacy:
        if self.cache_salt:
            return Privacy(f"salt {self.cache_salt}", shares_opening=False, on_disk=self._on_disk())
        user = self.user or self.safety_identifier or str(self.metadata.get("user_id") or "")
        return Privacy(user and f"user {_person(user)}", on_disk=self._on_disk())

    def _on_disk(self) -> OnDisk:
        if not self.cache_prompt or self.prompt_cache_retention != "24h":
            return "nothing"
        return "all" if self.store else "opening"


def _person(user: str) -> str:
    """Leave out the id of the conversation, which Claude Code writes into that of its user."""
    if older := CLAUDE_CODE_USER.fullmatch(user):
        return older[1]
    with suppress(ValueError):
        if isinstance(ids := from_json(user), dict) and "device_id" in ids:
            return json.dumps({key: ids[key] for key in ids if not CLAUDE_CODE_RUN.fullmatch(key)})
    return user
