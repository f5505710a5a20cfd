"""Checks at the start that all ranks have the same model, options and code."""

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..backends import Traits, machine
from ..checkpoints.weights import weight_files
from ..errors import LoadError
from ..options import Options

Facts = dict[str, Any]

OWN_OPTIONS = {"memory", "wire", "home", "disk_cache"}  # which are each machine's own affair
SAMPLE = 4096  # bytes, from the start, the middle and the end of each tensor


def facts_of(folder: Path, options: Options, traits: Traits) -> Facts:
    facts = {f"{name} version": version(name) for name in ("quickset", "mlx", "mlx-lm")}
    for name, value in asdict(options).items():
        if name not in OWN_OPTIONS:
            facts[f"--{name.replace('_', '-')}"] = "unset" if value is None else str(value)
    return facts | {
        "weights": _weights_digest(folder),
        "config.json": _digest(json.dumps(_config(folder), sort_keys=True).encode()),
        "build of Quickset": machine.build(),
        "kind of device and kernels": _digest(repr(traits).encode()),
    }


def require_agreement(ranks: list[Facts]) -> None:
    first, differences = ranks[0], []
    for rank, facts in enumerate(ranks):
        if names := [name for name in first | facts if facts.get(name) != first.get(name)]:
            listed = ", ".join(f"{n} ({facts.get(n)}, not {first.get(n)})" for n in names)
            differences.append(f"rank {rank} differs from rank 0 in its {listed}")
    if differences:
        raise LoadError("; ".join(differences))


def _config(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_bytes())


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def _weights_digest(folder: Path) -> str:
    """Hash samples of each tensor, since training or converting changes a tensor all over."""
    tensors = {}
    for path in weight_files(folder):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            base = file.tell()
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                size, parts = (
                    min(SAMPLE, end - start),
                    [f"{entry['dtype']}{entry['shape']}".encode()],
                )
                for offset in start, (start + end - size) // 2, end - size:
                    file.seek(base + offset)
                    parts.append(file.read(size))
                tensors[name] = _digest(*parts)
    return _digest(json.dumps(tensors, sort_keys=True).encode())
