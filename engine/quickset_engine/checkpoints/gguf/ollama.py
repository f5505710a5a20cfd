"""Reads Ollama's store of models, and never writes to it."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import LoadError

REGISTRY, LIBRARY, LATEST = "registry.ollama.ai", "library", "latest"
LAYER = "application/vnd.ollama.image."
SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty")}
SAMPLING["repeat_penalty"] = "repetition_penalty"


@dataclass(frozen=True)
class Manifest:
    """A GGUF file, and what a Modelfile has added to it."""

    weights: Path
    system: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)  # as generation_config.json has it
    stops: tuple[str, ...] = ()
    has_template: bool = False  # in Go's language, which only Ollama reads


def stores() -> list[Path]:
    """List the stores on this machine: the user's, and that of Ollama's system service."""
    chosen = os.environ.get("OLLAMA_MODELS")
    usual = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    return [*filter(is_store, [Path(chosen).expanduser()] if chosen else usual)]


def is_store(folder: Path) -> bool:
    return all(os.access(folder / inner, os.R_OK) for inner in ("manifests", "blobs"))


def is_manifest(path: Path) -> bool:
    return len(path.parents) > 4 and path.parents[3].name == "manifests" and path.is_file()


def manifests(store: Path) -> Iterator[Path]:
    return filter(is_manifest, sorted(store.glob("manifests/*/*/*/[!.]*")))


def name_of(manifest: Path) -> str:
    """Return the name as `ollama list` shows it."""
    name = "/".join(manifest.parts[-4:-1]).removeprefix(f"{REGISTRY}/")
    return f"{name.removeprefix(f'{LIBRARY}/')}:{manifest.name}"


def find(name: str) -> Path | None:
    wanted = name.strip().lower(), f"{name.strip().lower()}:{LATEST}"
    known = (manifest for store in stores() for manifest in manifests(store))
    return next((manifest for manifest in known if name_of(manifest).lower() in wanted), None)


def read_manifest(path: Path, name: str) -> Manifest:
    folder = path.parents[4] / "blobs"
    blobs = {
        layer["mediaType"].removeprefix(LAYER): folder
        / Path(layer["digest"].replace(":", "-")).name
        for layer in json.loads(path.read_bytes())["layers"] or ()
    }
    if "model" not in blobs:
        raise LoadError(f"{name} has no GGUF file in Ollama's store")
    for kind in "adapter", "messages":
        if kind in blobs:
            raise LoadError(f"cannot serve {name}: Quickset does not apply its Modelfile's {kind}")
    stated = json.loads(blobs["params"].read_bytes()) if "params" in blobs else {}
    return Manifest(
        blobs["model"],
        blobs["system"].read_text("utf-8") if "system" in blobs else "",
        {ours: stated[theirs] for theirs, ours in SAMPLING.items() if theirs in stated},
        tuple(stated.get("stop", ())),
        "template" in blobs,
    )
