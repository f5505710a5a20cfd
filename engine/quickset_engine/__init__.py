"""Exact tree speculation on MLX, as a synchronous library.

The names in `__all__` are the public Python surface; docs/python.md lists their public members.
"""

from .engine import Engine
from .errors import LoadError, RequestError
from .images import Image
from .options import Options
from .request import ModelInfo, Request, Stats, Timings, Update
from .sampling import Sampling
from .sampling.grammar import Grammar, Vocabulary
from .sampling.limits import ThoughtBudget
from .sampling.logprobs import Logprob
from .seq import Seq
from .trace import Trace

__all__ = [
    "Engine",
    "Grammar",
    "Image",
    "LoadError",
    "Logprob",
    "ModelInfo",
    "Options",
    "Request",
    "RequestError",
    "Sampling",
    "Seq",
    "Stats",
    "ThoughtBudget",
    "Timings",
    "Trace",
    "Update",
    "Vocabulary",
]
