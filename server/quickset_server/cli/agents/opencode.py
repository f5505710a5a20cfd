"""opencode. OPENCODE_CONFIG_CONTENT outranks its files, but not managed settings.

Any of its agents and commands may name a model of its own. So opencode is first asked what all its
settings come to, which shows both their names and whatever outranks us.
"""

import json
import subprocess
from subprocess import DEVNULL

from . import outranking
from .outranking import Settings
from .run import Run, Setup

SDK = "@ai-sdk/openai-compatible"


def set_up(run: Run) -> Setup:
    server, model = run.server, f"quickset/{run.server.model}"
    limit = {"context": server.context, "output": run.max_output}
    # A model may name an SDK of its own, which need not heed our address.
    own_model: Settings = {"limit": limit, "provider": {"npm": SDK}}
    if server.sees:
        own_model |= {
            "attachment": True,
            "modalities": {"input": ["text", "image"], "output": ["text"]},
        }
    provider = {
        "npm": SDK,
        "name": "Quickset",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": server.key},
        "models": {server.model: own_model},
        "whitelist": [server.model],
    }
    guards = {
        "provider": {"quickset": provider},
        "enabled_providers": ["quickset"],  # so that any other model is an error
        "share": "disabled",
    }
    config = guards | {
        "model": model,
        "small_model": model,
        "disabled_providers": [],
        "experimental": {"openTelemetry": False},
    }
    resolved = _resolve(run, config)
    names = outranking.contradictions(resolved, guards)
    names = [name for name in names if not name.endswith(".apiKey")]  # which it shows masked
    outranking.stop_at(names, "opencode's managed config")
    for section in "agent", "mode", "command":
        config[section] = {  # a command is not valid without its template
            name: {"model": model} | ({"template": own["template"]} if section == "command" else {})
            for name, own in resolved.get(section, {}).items()
            if "model" in own
        }
    return Setup(run.arguments, _environment(run, config))


def _resolve(run: Run, config: Settings) -> Settings:
    """Return nothing if opencode cannot read its settings. It then says why as it starts."""
    with (path := run.scratch / "resolved.json").open("wb") as output:
        command, environment = [run.program, "debug", "config"], _environment(run, config)
        subprocess.call(command, env=environment, stdin=DEVNULL, stdout=output, stderr=DEVNULL)
    # A plugin may print around it. Only the outermost brace of the config begins a line.
    _, brace, rest = ("\n" + path.read_text("utf-8", "replace")).rpartition("\n{")
    return dict(json.JSONDecoder().raw_decode("{" + rest)[0]) if brace else {}


def _environment(run: Run, config: Settings) -> dict[str, str]:
    switches = [
        f"OPENCODE_DISABLE_{name}" for name in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")
    ]
    variables = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        **dict.fromkeys(switches, "1"),
        # It has no switch for fetching its own plugin package, and goes on if that is not found.
        "npm_config_@opencode-ai:registry": run.server.url,
    }
    return run.environment(variables, "OPENCODE_AUTO_SHARE", "OTEL_EXPORTER_")
