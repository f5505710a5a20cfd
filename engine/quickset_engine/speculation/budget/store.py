"""Keeps a budget between runs, in one JSON file per set-up."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from ... import files
from ...tree import MAX_ROWS
from .budget import Budget
from .calibration import Calibration, Curve
from .costs import Costs
from .ledger import Ledger

log = logging.getLogger(__name__)

UNSTATED = {"caches": "16 bits"}  # what a file's set-up means if it leaves a fact out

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
    """`setup` names all that the figures depend on: model, drafter, kernels and machine."""

    def __init__(self, folder: Path, setup: dict[str, str]) -> None:
        self._setup = setup
        self.path = files.path_for(folder, setup)

    def load(self, counts: Sequence[int]) -> Budget | None:
        """Return the newest budget that was saved for this set-up, whatever its file is called."""
        for path in sorted(self.path.parent.glob("*.json"), key=os.path.getmtime, reverse=True):
            with suppress(OSError, ValidationError):
                saved = SavedBudget.model_validate_json(path.read_bytes())
                if (UNSTATED | saved.setup).items() >= self._setup.items():
                    self.path = path
                    return self._budget(saved, counts)
        if self.path.exists():
            log.warning("Ignoring the budget file %s: it is damaged or foreign", self.path)
        return None

    @staticmethod
    def _budget(saved: SavedBudget, counts: Sequence[int]) -> Budget:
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
        files.save(self.path, json.dumps(saved))
