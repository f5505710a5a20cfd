"""Runs one model on several machines, as a pipeline of layers over `mx.distributed`."""

from .following import follow
from .joining import addresses, is_launched, join
from .leader import Leader
from .link import PipelineError
from .plan import PipelineMemory, PipelinePlan
from .served import ServedPipeline
from .split_model import PipelineModel
