"""How each coding agent is pointed at a server for one run, with none of its files changed."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .local import Endpoint

PATIENCE_MS = 30 * 60 * 1000  # the prefill of an agent's first prompt can take long
MAX_OUTPUT = 8192


class Setup(NamedTuple):
    arguments: list[str]
    variables: dict[str, str | None]  # None takes one away


def claude(server: Endpoint, _scratch: Path) -> Setup:
    """Every tier is the same model, or a background request would load the server's default."""
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU")]
    clouds = [f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")]
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.key,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(PATIENCE_MS),
        "ENABLE_TOOL_SEARCH": "false",
        **dict.fromkeys(["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers], server.model),
        **dict.fromkeys(["ANTHROPIC_API_KEY", *clouds]),
    }
    return Setup([], variables)


def codex(server: Endpoint, _scratch: Path) -> Setup:
    provider = {
        "name": "Quickset",
        "base_url": f"{server.url}/v1",
        "wire_api": "responses",
        "env_key": "QUICKSET_API_KEY",
        "stream_idle_timeout_ms": PATIENCE_MS,
    }
    settings = {
        "model": server.model,
        "model_provider": "quickset",
        "model_context_window": server.context,
        "web_search": "disabled",
        **{f"model_providers.quickset.{key}": value for key, value in provider.items()},
    }
    # The values are TOML, which writes these strings and numbers as JSON does.
    pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return Setup(
        [word for pair in pairs for word in ("-c", pair)], {"QUICKSET_API_KEY": server.key}
    )


def opencode(server: Endpoint, _scratch: Path) -> Setup:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Quickset",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": server.key},
        "models": {server.model: {"limit": {"context": server.context, "output": _output(server)}}},
    }
    model = f"quickset/{server.model}"
    config = {"model": model, "small_model": model, "provider": {"quickset": provider}}
    return Setup([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def aider(server: Endpoint, scratch: Path) -> Setup:
    model, file = f"openai/{server.model}", scratch / "models.json"
    limits = {"max_input_tokens": server.context, "max_output_tokens": _output(server)}
    file.write_text(json.dumps({model: limits | {"litellm_provider": "openai", "mode": "chat"}}))
    arguments = [
        *(f"--{role}={model}" for role in ("model", "weak-model", "editor-model")),
        f"--openai-api-base={server.url}/v1",
        f"--model-metadata-file={file}",
        "--no-show-model-warnings",
    ]
    return Setup(arguments, {"AIDER_OPENAI_API_KEY": server.key})


def _output(server: Endpoint) -> int:
    return min(MAX_OUTPUT, server.context // 4)


class Agent(NamedTuple):
    set_up: Callable[[Endpoint, Path], Setup]
    install: str


AGENTS = {
    "claude": Agent(claude, "npm install -g @anthropic-ai/claude-code"),
    "codex": Agent(codex, "npm install -g @openai/codex"),
    "opencode": Agent(opencode, "npm install -g opencode-ai"),
    "aider": Agent(aider, "uv tool install aider-chat"),
}
