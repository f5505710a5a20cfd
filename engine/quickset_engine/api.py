"""All that the server may import of the engine. An import contract holds it to this module.

The public names come first. The others change freely, together with the server.
"""

from . import (
    Engine,
    Grammar,
    Image,
    LoadError,
    Logprob,
    ModelInfo,
    Options,
    Request,
    RequestError,
    Sampling,
    Stats,
    ThoughtBudget,
    Timings,
    Trace,
    Update,
    Vocabulary,
    distributed,
)
from .backends import machine, planned_traits
from .cache import usage
from .checkpoints import Checkpoint, library
from .encoders import Encoder, EncoderCheckpoint, Text
from .errors import one_line
from .host import (
    EncoderModel,
    EncoderWork,
    Finder,
    Host,
    Job,
    LanguageModel,
    ModelSettings,
    Offers,
    ServedModel,
    Updates,
    downloads,
)
from .host.finding import kind_of
from .images import ImageFormat
from .loading import catalog
from .loading.plan import LoadPlan
from .measure.benchmark import Benchmark
from .measure.diagnostics import examine
from .measure.stock import Stock
from .options import default_home
from .sampling.logprobs import MAX_TOP
from .sampling.output import partial_match
from .scheduling.memory import Memory, size_text
from .tree import MAX_ROWS
