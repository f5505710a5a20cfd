"""Finds the settings that outrank ours, such as an administrator's, and stops at any that leak."""

import getpass
import plistlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...serving import StartError

Settings = dict[str, Any]

ROOT = Path("/")


def read(paths: Iterable[Path], parse: Callable[[str], Any]) -> Iterator[tuple[Path, Settings]]:
    """Yield the settings in each of these files that exists, and stop at one that is unreadable."""
    for path in paths:
        try:
            text = path.read_text("utf-8-sig")
            yield path, dict(parse(text)) if text.strip() else {}
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, TypeError) as error:
            raise StartError(f"cannot read {path}, which outranks our settings: {error}") from error


def profiles(domain: str) -> Iterator[tuple[Path, Settings]]:
    """Yield what a Mac's device management sets for an application."""
    folder = ROOT / "Library/Managed Preferences"
    for path in folder / f"{domain}.plist", folder / getpass.getuser() / f"{domain}.plist":
        if path.exists():
            yield path, plistlib.loads(path.read_bytes())


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Return each value by its dotted name. An empty table has none."""
    flat: Settings = {}
    for name, value in settings.items():
        is_table = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if is_table else {prefix + name: value}
    return flat


def contradictions(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    """Return the dotted names at which their settings replace one of ours with something else."""
    wanted = flatten(ours)
    return [
        name
        for name, value in flatten(theirs).items()
        if wanted.get(name, value) != value or any(name.startswith(f"{own}.") for own in wanted)
    ]


def proxied(variables: Mapping[str, Any], host: str) -> list[str]:
    """Return the variables that would take `host` off the list of those that skip a proxy."""
    return [
        f"{name} without {host}"
        for name in ("NO_PROXY", "no_proxy")
        if not {host, "*"} & {*str(variables.get(name, host)).replace(",", " ").split()}
    ]


def stop_at(names: Iterable[str], source: object) -> None:
    if listed := ", ".join(names):
        raise StartError(
            f"{source} sets {listed}, which `launch` cannot override, and which could take your"
            " text off this machine. Change that, or ask whoever manages it"
        )
