"""How big a tree should be: calibration gives the gain, measurement the cost, one rule the size."""

from .budget import Budget
from .costs import MAX_ROWS, Costs, survey
from .store import BudgetFile

__all__ = ["MAX_ROWS", "Budget", "BudgetFile", "Costs", "survey"]
