"""What an agent's set-up is given, and what it returns."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx

from ..local import Endpoint

PATIENCE_MS = 30 * 60 * 1000  # the prefill of an agent's first prompt can take long
MAX_OUTPUT = 8192


class Setup(NamedTuple):
    arguments: list[str]  # ours and the user's
    environment: dict[str, str]


@dataclass(frozen=True)
class Run:
    server: Endpoint
    program: str
    arguments: list[str]  # the user's
    scratch: Path  # a folder that only the user can read, and that lasts as long as the agent

    @property
    def host(self) -> str:
        return httpx.URL(self.server.url).host

    @property
    def max_output(self) -> int:
        return min(MAX_OUTPUT, self.server.context // 4)

    @property
    def past_proxies(self) -> dict[str, str]:
        """The variables that keep requests to the server away from any proxy."""
        others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        hosts = "*" if others == "*" else ",".join(filter(None, [others, self.host]))
        return {"no_proxy": hosts, "NO_PROXY": hosts}

    def environment(self, variables: Mapping[str, str], *withheld: str) -> dict[str, str]:
        """Return our own with `variables`, and without the others that begin with `withheld`."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(withheld)}
        return {**kept, **self.past_proxies, **variables}

    def take(self, *flags: str) -> tuple[list[str], list[str]]:
        """Return the values that the user gives to these flags, and the other arguments."""
        values, others, words = [], [], iter(self.arguments)
        for word in words:
            name, _, value = word.partition("=")
            if word == "--":
                others += [word, *words]
            elif word in flags:
                values.append(next(words, ""))
            elif name in flags:
                values.append(value)
            elif word[:2] in flags:  # a short flag, with its value attached
                values.append(word[2:])
            else:
                others.append(word)
        return values, others

    def write(self, name: str, content: object) -> Path:
        (path := self.scratch / name).write_text(json.dumps(content))
        return path
