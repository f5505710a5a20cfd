"""Claude Code. Its settings files outrank variables, `--settings` those, and managed ones all."""

import json
import sys
from pathlib import Path

from . import outranking
from .outranking import Settings
from .run import PATIENCE_MS, Run, Setup

SWITCH = "CLAUDE_CODE_USE_"
PROVIDERS = "BEDROCK VERTEX FOUNDRY MANTLE ANTHROPIC_AWS ANTHROPIC_GOOGLE_CLOUD GATEWAY"
TIERS = "FABLE", "OPUS", "SONNET", "HAIKU"
OFF = (
    *(SWITCH + provider for provider in PROVIDERS.split()),
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_ENABLE_TELEMETRY",
    "ENABLE_BETA_TRACING_DETAILED",
)
MANAGED = (
    "Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "etc/claude-code"
)


def set_up(run: Run) -> Setup:
    _check_managed_settings(run)
    server = run.server
    # Every tier is the same model, or a background request would load the server's default.
    models = ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
    models += [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in TIERS]
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.key,
        # With this it takes no provider from a settings file, not even one that is newer than OFF.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        # It keeps this much of the context free. With its own limit it compacts without end.
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(run.max_output),
        "API_TIMEOUT_MS": str(PATIENCE_MS),
        "ENABLE_TOOL_SEARCH": "false",
        **dict.fromkeys(models, server.model),
        **run.past_proxies,
    }
    # Only the last --settings counts, so the user's own go into ours.
    given, arguments = run.take("--settings")
    settings = _read(given[-1]) if given else {}
    withheld = *OFF, "ANTHROPIC_API_KEY"
    settings["env"] = settings.get("env", {}) | dict.fromkeys(withheld, "") | variables
    settings["skipWebFetchPreflight"] = True  # it tells Anthropic each site that the model visits
    # That mode has a hosted classifier judge each action. Without it, Claude Code asks the user.
    settings["permissions"] = settings.get("permissions", {}) | {"disableAutoMode": "disable"}
    return Setup(
        ["--settings", str(run.write("settings.json", settings)), *arguments],
        run.environment(variables, SWITCH, *withheld),
    )


def _read(json_or_path: str) -> Settings:
    is_json = json_or_path.lstrip().startswith("{")
    try:
        return dict(json.loads(json_or_path if is_json else Path(json_or_path).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"quickset: cannot read --settings: {error}")


def _check_managed_settings(run: Run) -> None:
    folder = outranking.ROOT / MANAGED
    files = [folder / "managed-settings.json", *sorted(folder.glob("managed-settings.d/*.json"))]
    sources = *outranking.read(files, json.loads), *outranking.profiles("com.anthropic.claudecode")
    for source, settings in sources:
        variables = settings.get("env") or {}
        names = outranking.contradictions(variables, {"ANTHROPIC_BASE_URL": run.server.url})
        names += outranking.proxied(variables, run.host)
        names += [
            name
            for name, value in variables.items()
            if name.startswith((SWITCH, *OFF)) and str(value).lower() not in ("", "0", "false")
        ]
        # These take the settings, or the provider, from somewhere that cannot be read here.
        hidden = {"policyHelper", "policyHelpers", "forceLoginGatewayUrl"} & settings.keys()
        outranking.stop_at([*(f"env.{name}" for name in names), *sorted(hidden)], source)
