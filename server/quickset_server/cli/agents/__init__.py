"""How each coding agent is held to our server for one run, with none of its files changed.

Each agent has a module, which says what outranks what there. `tests/real_agents` checks them
against the agents themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

from . import aider, claude, codex, opencode
from .run import Run, Setup


class Agent(NamedTuple):
    set_up: Callable[[Run], Setup]
    install: str
    least_context: int = 32768  # below which its own instructions take up most of it


AGENTS = {
    "claude": Agent(claude.set_up, "npm install -g @anthropic-ai/claude-code"),
    "codex": Agent(codex.set_up, "npm install -g @openai/codex"),
    "opencode": Agent(opencode.set_up, "npm install -g opencode-ai"),
    "aider": Agent(aider.set_up, "uv tool install aider-chat", 8192),
}
