"""How big a tree should be: calibration gives the gain, measurement the cost, one rule the size."""

from .budget import Budget
from .costs import Costs, measure_costs
from .store import BudgetFile
