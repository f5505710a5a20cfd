"""Codex. `-c` outranks its files, except for managed ones. Its own `.env` outranks variables."""

import base64
import json
import os
import re
import tomllib
from pathlib import Path

from . import outranking
from .outranking import Settings
from .run import PATIENCE_MS, Run, Setup

# Each of these calls its maker's hosts, GitHub, or a collector that a file names.
QUIET = {
    "cli_auth_credentials_store": "ephemeral",  # so this run is signed in to no account
    "web_search": "disabled",
    "check_for_update_on_startup": False,
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    "otel": dict.fromkeys(["exporter", "trace_exporter", "metrics_exporter"], "none"),
    "features": dict.fromkeys(["apps", "plugins", "remote_plugin", "image_generation"], False),
}
ASSIGNMENT = re.compile(r"(?m)^\s*(?:export\s+)?(\w+)\s*=\s*[\"']?([^\"'#\n]*)")


def set_up(run: Run) -> Setup:
    server = run.server
    route = {
        "model_provider": "quickset",
        "model_providers": {"quickset": {"base_url": f"{server.url}/v1"}},
    }
    _check_outranking_files(run, route | {"otel": QUIET["otel"]})
    provider = {
        "name": "Quickset",
        "wire_api": "responses",
        "env_key": "QUICKSET_API_KEY",
        "stream_idle_timeout_ms": PATIENCE_MS,
    }
    model = {
        "model": server.model,
        "model_context_window": server.context,
        "model_providers": {"quickset": provider},
    }
    # The values are TOML, which writes these strings, numbers and switches as JSON does.
    pairs = [
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for settings in (route, model, QUIET)
        for name, value in outranking.flatten(settings).items()
    ]
    # Some versions forget each -c before a subcommand if one follows it, so all go in front.
    given, arguments = run.take("-c", "--config")
    flags = [word for pair in (*pairs, *given) for word in ("-c", pair)]
    return Setup([*flags, *arguments], run.environment({"QUICKSET_API_KEY": server.key}))


def _check_outranking_files(run: Run, ours: Settings) -> None:
    folder = outranking.ROOT / "etc/codex"
    files = folder / "managed_config.toml", folder / "requirements.toml"
    sources = list(outranking.read(files, tomllib.loads))
    for path, profile in outranking.profiles("com.openai.codex"):
        texts = [profile.get(f"{kind}_toml_base64", "") for kind in ("config", "requirements")]
        sources += [(path, tomllib.loads(base64.b64decode(text).decode())) for text in texts]
    for source, settings in sources:
        names = outranking.contradictions(settings, ours)
        if "quickset" not in settings.get("allowed_model_providers", ["quickset"]):
            names.append("allowed_model_providers")
        outranking.stop_at(names, source)
    home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    for source, variables in outranking.read([home / ".env"], ASSIGNMENT.findall):
        outranking.stop_at(outranking.proxied(variables, run.host), source)
