"""A `LoadedModel` on rank 0, whose later layers are on the other ranks."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from ..backends import Backend, load_backend, machine
from ..cache.prefixes import PrefixStore
from ..loaded import LoadedModel
from ..models import Checkpoint, Model
from ..models.vision import image_format
from ..options import Options
from ..request import ms_since
from ..scheduling.fit import Fit, open_checkpoint
from ..scheduling.memory import Footprint, Memory, size_text
from .agreement import facts_of, require_agreement
from .leader import Leader
from .link import Message
from .model import RingModel
from .plan import RingFit, RingMemory
from .store import RingTiers

log = logging.getLogger(__name__)

TIMED_ROWS = 16


class SplitModel(LoadedModel):
    memory: RingMemory

    def __init__(
        self, leader: Leader, name: str, options: Options, backend: Backend | None = None
    ) -> None:
        self.leader = leader
        backend = backend or load_backend(options.kernels, options.home)
        facts = facts_of(open_checkpoint(name, options).folder, options, backend.traits)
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
        super().__init__(name, replace(options, disk_cache=0), backend)
        if image_format(self.checkpoint):
            log.warning("Images are off, because only hidden states of text go round the ring")
        for rank, (layers, plan) in enumerate(
            zip(self.memory.split, self.memory.ranks, strict=True)
        ):
            sizes = size_text(plan.weights), size_text(plan.limit)
            log.info("Rank %d: layers %d to %d, %s of %s", rank, layers[0], layers[-1], *sizes)

    def new_store(self) -> PrefixStore:
        store = super().new_store()
        store.tiers = RingTiers(self.leader, self.memory)
        return store

    def _new_fit(self, checkpoint: Checkpoint) -> RingFit:
        self._fit = RingFit(checkpoint, self.options, self.backend.traits, self._ranks["limits"])
        return self._fit

    def _load_target(self) -> Model:
        split, extras = self._fit.fix_split(), self._fit.layers.extra_outputs
        ends = [(layers.start, layers.stop) for layers in split]
        self.leader.trip(Message({"kind": "load", "split": ends, "extra_outputs": extras}))
        target = RingModel.load(self.checkpoint, self.backend, split[0], extras)
        self._weights = self.leader.trip(Message({"kind": "weigh", "weights": []})).fields[
            "weights"
        ]
        target.connect(self.leader, self._fit.run_of(split[0]))
        return target

    def _plan_memory(self, fit: Fit, weights: int, footprints: Sequence[Footprint]) -> Memory:
        return self._fit.measured([weights, *self._weights], footprints)

    def _budget_setup(self) -> dict[str, str]:
        """Costs that were measured over a much faster or slower link would mislead."""
        ms = max(1.0, min(self._time_trip() for _ in range(5)))
        ranks = zip(self._ranks["machines"], self.memory.split, strict=True)
        return super()._budget_setup() | {
            "machine": "; ".join(f"{len(layers)} layers on {name}" for name, layers in ranks),
            "trip": f"up to {2 ** math.ceil(math.log2(ms))} ms",
        }

    def _time_trip(self) -> float:
        rows, start = mx.zeros((TIMED_ROWS, self._fit.shape.width), mx.float16), time.perf_counter()
        self.leader.trip(Message({"kind": "beat"}, {"rows": rows}))
        return ms_since(start)
