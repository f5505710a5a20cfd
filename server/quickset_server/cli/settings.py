"""The settings file. It holds what the flags of `serve` hold, and a table for each model."""

import difflib
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from platformdirs import user_config_path
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from quickset_engine.api import LoadError, ModelSettings, Options, RequestError, Sampling

from ..serving import StartError
from . import options as flags

FORMAT = 1
Key = tuple[str, ...]


class Table(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class SamplingTable(Table):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None


class ModelTable(Table):
    source: str | None = None  # the table's name, if it is left out
    aliases: list[str] = Field([])
    drafter: str | None = None
    context: int | None = None
    quantize: int | None = None
    sampling: SamplingTable = SamplingTable()
    adapters: dict[str, str] = Field({})


OPTIONS = {"drafter", "context", "quantize"}


@dataclass
class SettingsFile:
    path: Path
    text: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)  # by the parameters' names
    tables: dict[str, ModelTable] = field(default_factory=dict)

    def read(self, parameters: Mapping[str, Any], command: typer.Context) -> None:
        try:
            self.text = self.path.read_text("utf-8-sig")
            stated = tomllib.loads(self.text)
        except (OSError, ValueError) as error:
            raise StartError(f"cannot read the settings in {self.path}: {error}") from error
        if stated.pop("format", FORMAT) != FORMAT:
            self._refuse(("format",), f"this release reads format {FORMAT}")
        if not isinstance(tables := stated.pop("models", {}), dict):
            self._refuse(("models",), "must be tables, such as [models.NAME]")
        self.tables = {name: self._table(name, table) for name, table in tables.items()}
        for key, value in stated.items():
            if not (parameter := parameters.get(key.replace("-", "_"))):
                self._refuse((key,), _unknown(key, [name.replace("_", "-") for name in parameters]))
            self.defaults[parameter.name] = self._flag(key, value, parameter, command)

    def models(self, default: str, given: Collection[str]) -> list[ModelSettings]:
        """`given` are the flags and variables that are set. --drafter is for the default alone."""
        models = []
        for name, table in self.tables.items():
            source = self._beside(table.source or name)
            is_default = default in (name, source, *table.aliases)
            beaten = set(given) - (set() if is_default else {"drafter"})
            options = table.model_dump(include=OPTIONS - beaten, exclude_none=True)
            options |= {"drafter": self._beside(options["drafter"])} if "drafter" in options else {}
            sampling = table.sampling.model_dump(exclude_none=True)
            adapters = {own: self._beside(where) for own, where in table.adapters.items()}
            models.append(ModelSettings(name, source, table.aliases, options, sampling, adapters))
        return models

    def _flag(self, key: str, value: Any, parameter: Any, command: typer.Context) -> Any:
        values = value if isinstance(value, list) and parameter.multiple else [value]
        if any(
            isinstance(v, list | dict) or isinstance(v, bool) != parameter.is_flag for v in values
        ):
            self._refuse(
                (key,),
                f"must be {'true or false' if parameter.is_flag else 'a string or a number'}",
            )
        typed = [v if parameter.is_flag else str(v) for v in values]
        typed = [self._beside(v) for v in typed] if parameter.name in flags.PLACES else typed
        try:
            parameter.process_value(command, typed if parameter.multiple else typed[0])
            if check := flags.LATE_CHECKS.get(parameter.name):
                check(typed[0])
        except (typer.BadParameter, LoadError) as error:
            self._refuse((key,), getattr(error, "message", str(error)))
        return typed if parameter.multiple else typed[0]

    def _table(self, name: str, stated: Any) -> ModelTable:
        key: Key = "models", name
        try:
            table = ModelTable.model_validate(stated)
            for option, value in table.model_dump(include=OPTIONS, exclude_none=True).items():
                key = "models", name, option
                Options(**{option: value})
            Sampling(**table.sampling.model_dump(exclude_none=True))
        except ValidationError as error:
            problem = error.errors()[0]
            inner = [part for part in problem["loc"] if isinstance(part, str)]
            known = (SamplingTable if inner[1:] else ModelTable).model_fields
            is_unknown = problem["type"] == "extra_forbidden"
            self._refuse(
                (*key, *inner), _unknown(inner[-1], known) if is_unknown else problem["msg"]
            )
        except RequestError as error:
            self._refuse(("models", name, "sampling", str(error.param)), str(error))
        except LoadError as error:
            self._refuse(key, str(error))
        return table

    def _beside(self, name: str) -> str:
        """A relative path begins at the file's folder."""
        is_path = name.startswith(".") or (self.path.parent / name).exists()
        return str(self.path.absolute().parent / name) if name and is_path else name

    def _refuse(self, key: Key, problem: str) -> NoReturn:
        raise StartError(f"{self.path}, line {self._line_of(key)}: {'.'.join(key)}: {problem}")

    def _line_of(self, key: Key) -> int:
        """Find the line after the longest start of the file that is valid and lacks the key."""
        lines, found = self.text.split("\n"), 1
        for count in range(len(lines)):
            with suppress(tomllib.TOMLDecodeError):
                table: Any = tomllib.loads("\n".join(lines[:count]))
                for part in key:
                    table = table.get(part) if isinstance(table, dict) else None
                found = count + 1 if table is None else found
        return found


def _unknown(key: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(key, known, 1)
    return "there is no such setting" + "".join(f". Did you mean {name}?" for name in close)


def default_path() -> Path:
    return user_config_path("quickset") / "settings.toml"


def take_settings(command: typer.Context, path: Path | None) -> Path | None:
    """Make the file's values the defaults of a command's flags, which variables then outweigh."""
    command.obj = file = SettingsFile(path.expanduser() if path else default_path())
    if path or file.path.exists():
        serve = command.find_root().command.commands["serve"]  # type: ignore[attr-defined]
        known = {p.name: p for p in serve.params if p.name not in ("name", "config")}
        file.read(known, command)
        own = {name: v for name, v in file.defaults.items() if name != "model"}
        command.default_map = file.defaults if command.command is serve else own
    return path


ConfigFile = Annotated[
    Path | None,
    flags.option(
        "config",
        "A settings file in TOML. Flags and variables outweigh it.",
        metavar="FILE",
        is_eager=True,
        callback=take_settings,
        show_default="settings.toml in your folder for Quickset's settings",
    ),
]
