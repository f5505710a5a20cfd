"""A `LoadedModel` on rank 0, whose later layers are on the other ranks."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from ..backends import Backend, load_backend, machine
from ..cache.prefixes import PrefixStore
from ..loading import catalog
from ..loading.loaded import LoadedModel
from ..loading.plan import LoadPlan
from ..models import Model
from ..options import Options
from ..request import ms_since
from ..scheduling.memory import Footprint, Memory, size_text
from ..vision import image_format
from .agreement import facts_of, require_agreement
from .leader import Leader
from .link import Message
from .model import FirstStage
from .plan import PipelineMemory, PipelinePlan
from .store import PipelineTiers

log = logging.getLogger(__name__)

TIMED_ROWS = 16


class PipelineModel(LoadedModel):
    memory: PipelineMemory

    def __init__(
        self, leader: Leader, name: str, options: Options, backend: Backend | None = None
    ) -> None:
        self.leader = leader
        backend = backend or load_backend(options.kernels, options.home)
        checkpoint = catalog.find(name)
        facts = facts_of(checkpoint.path, options, backend.traits)
        own = {
            "facts": [facts],
            "limits": [options.memory or machine.safe_memory()],
            "machines": [machine.describe()],
        }
        self._ranks = leader.trip(Message({"kind": "hello", **own})).fields
        require_agreement(self._ranks["facts"])
        if options.disk_cache:
            log.info("The disk cache is off, because each rank holds a part of every prefix")
        # A pass returns only after its trip, so none can be queued behind it.
        backend = replace(backend, traits=replace(backend.traits, queues_ahead=False))
        alone = LoadPlan.alone(checkpoint, replace(options, disk_cache=0), backend.traits)
        plan = PipelinePlan.of(alone, self._ranks["limits"]).with_drafter()
        plan.memory.require_room()
        # The split suits the best drafter, and stays if that one then fails to load.
        self._plan = replace(plan, split=plan.memory.split)
        super().__init__(self._plan, backend)
        if image_format(self.checkpoint):
            log.warning("Images are off, because only hidden states of text pass between ranks")
        for rank, share in enumerate(self.memory.ranks):
            layers = self.memory.split[rank]
            sizes = size_text(share.weights), size_text(share.limit)
            log.info("Rank %d: layers %d to %d, %s of %s", rank, layers[0], layers[-1], *sizes)

    def new_store(self) -> PrefixStore:
        store = super().new_store()
        store.tiers = PipelineTiers(self.leader, self.memory)
        return store

    def _load_target(self) -> Model:
        split, extras = self._plan.memory.split, self._plan.layers.extra_outputs
        ends = [(layers.start, layers.stop) for layers in split]
        self.leader.trip(Message({"kind": "load", "split": ends, "extra_outputs": extras}))
        target = FirstStage.load(self.checkpoint, self.backend, split[0], extras)
        self._ranks |= self.leader.trip(Message({"kind": "weigh", "weights": []})).fields
        target.connect(self.leader, self._plan.run_of(split[0]))
        return target

    def _memory(self, plan: LoadPlan, weights: int, footprints: Sequence[Footprint]) -> Memory:
        each = [weights, *self._ranks["weights"]]
        return self._plan.memory_of(self._plan.memory.split, each, footprints)

    def _budget_setup(self) -> dict[str, str]:
        """Name the link too, since costs measured over a much faster or slower one mislead."""
        ms = max(1.0, min(self._time_trip() for _ in range(5)))
        ranks = zip(self._ranks["machines"], self.memory.split, strict=True)
        return super()._budget_setup() | {
            "machine": "; ".join(f"{len(layers)} layers on {name}" for name, layers in ranks),
            "trip": f"up to {2 ** math.ceil(math.log2(ms))} ms",
        }

    def _time_trip(self) -> float:
        rows, start = (
            mx.zeros((TIMED_ROWS, self._plan.shape.width), mx.float16),
            time.perf_counter(),
        )
        self.leader.trip(Message({"kind": "beat"}, {"rows": rows}))
        return ms_since(start)
