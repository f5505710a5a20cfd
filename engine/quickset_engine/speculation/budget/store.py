"""Keeps a budget between runs, in one JSON file per set-up."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from ...errors import one_line
from ...tree import MAX_ROWS
from .budget import Budget
from .calibration import Calibration, Curve
from .costs import Costs
from .ledger import Ledger

log = logging.getLogger(__name__)

Weight = Annotated[float, Field(ge=-1e3, le=1e3)]
Amount = Annotated[float, Field(ge=0, le=1e9)]
Milliseconds = Annotated[float, Field(gt=0, le=1e9)]


class SavedLedger(BaseModel):
    yields: list[Amount]
    steps: list[Amount]


class SavedBudget(BaseModel):
    format: Literal[1]
    setup: dict[str, str]
    verify_ms: Annotated[list[Milliseconds], Field(min_length=MAX_ROWS, max_length=MAX_ROWS)]
    curves: dict[str, dict[str, tuple[Weight, Weight, Amount, Amount, Weight]]]
    drafters: dict[str, SavedLedger]


class BudgetFile:
    """`setup` names all that the figures depend on: model, drafter, kernels, machine, version."""

    def __init__(self, folder: Path, setup: dict[str, str]) -> None:
        self._setup = setup
        digest = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()
        self.path = folder / f"{digest[:16]}.json"

    def load(self, counts: Sequence[int]) -> Budget | None:
        try:
            saved = SavedBudget.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            log.warning("Ignoring the budget file %s: damaged, or of another format", self.path)
            return None
        if saved.setup != self._setup:
            log.warning("Ignoring the budget file %s: it belongs to another set-up", self.path)
            return None
        budget = Budget(counts, Costs(dict(enumerate(saved.verify_ms, 1))))
        for mode, curves in saved.curves.items():
            budget.calibrations[mode] = Calibration({key: Curve(*c) for key, c in curves.items()})
        for name, ledger in saved.drafters.items():
            budget.ledgers[name] = Ledger(ledger.yields, ledger.steps)
        return budget

    def save(self, budget: Budget) -> None:
        saved = {
            "format": 1,
            "setup": self._setup,
            "verify_ms": budget.costs.ms[1:],
            "curves": {
                mode: {key: astuple(curve) for key, curve in calibration.curves.items()}
                for mode, calibration in budget.calibrations.items()
            },
            "drafters": {
                name: {"yields": ledger.yields, "steps": ledger.steps}
                for name, ledger in budget.ledgers.items()
            },
        }
        partial = self.path.with_suffix(f".{os.getpid()}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(saved))
            partial.replace(self.path)
        except OSError as error:
            log.warning("Cannot save the budget: %s", one_line(error))
