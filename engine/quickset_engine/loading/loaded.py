"""A model in memory, with its tokenizer and its drafters."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import mlx.core as mx

from ..backends import Backend, load_backend, machine
from ..cache.disk import Disk
from ..cache.folders import folder_for, remove_stale
from ..cache.prefixes import PrefixStore
from ..cache.setup import files_stamp, setup_key
from ..errors import LoadError, RequestError
from ..models import Model, Segment
from ..models.lora import Adapters
from ..models.seam import bytes_saved, unpacked_layers
from ..models.tree_model import TreeModel
from ..options import Options
from ..request import ms_since
from ..scheduling.memory import Footprint, Memory, size_text
from ..speculation.budget import Budget, BudgetFile, Costs, measure_costs
from ..speculation.drafters import Drafter
from ..speculation.planner import Planner
from ..tree import MAX_ROWS, Tree
from ..vision import Family, VisionTower
from .adapters import adapter_for
from .drafters import DrafterPlan, load_drafters
from .packed_weights import load_packed
from .plan import LoadPlan, describe, plan_load

log = logging.getLogger(__name__)


class LoadedModel:
    """A model that holds no sequence, so that engines can share its weights."""

    def __init__(self, plan: LoadPlan, backend: Backend | None = None) -> None:
        """Carry out a plan."""
        self.options, self.checkpoint = options, checkpoint = plan.options, plan.checkpoint
        self.backend = backend = backend or load_backend(options.kernels, options.home)
        self._stamp = files_stamp(checkpoint.files)  # before any weight is read
        self.tokenizer, self.vocabulary = checkpoint.tokenizer, checkpoint.vocabulary
        adapters = plan.adapters()
        self._linear_sizes = plan.linear_sizes if adapters else {}
        machine.limit_memory(plan.memory.limit, plan.memory.buffer_cache, options.wire)

        self.target = target = self._load_target()
        if reason := target.no_trees:
            log.warning("Serving %s by plain decoding, because %s", checkpoint.name, reason)
            plan = replace(plan, drafter=DrafterPlan())
        plan, self.drafters = plan.settle(
            lambda d: load_drafters(d, checkpoint, target, backend, options)
        )
        self._drafter = plan.drafter
        if options.kv_bits:
            if not isinstance(target, TreeModel):
                raise LoadError(f"--kv-bits cannot go with {checkpoint.name}, because {reason}")
            target.quantize_caches()
            self.time_pass(2)  # so that the kernels meet such slots before any request does
        same_bits = self._pin()
        backend.autotuner.close()
        self.adapters: Adapters | None = None
        if adapters:
            if not (isinstance(target, TreeModel) and target.is_whole):
                raise LoadError(f"{checkpoint.name} takes no adapters: {reason or 'it is split'}")
            self.adapters = target.offer(adapters)

        holders: list[Model | Drafter] = [target, *self.drafters]
        # The weights go by their headers, since MLX's count also moves as other models are freed.
        weights = plan.memory.weights - bytes_saved(target.module)
        self.memory = memory = self._memory(plan, weights, [h.footprint for h in holders])
        memory.require_room()
        if memory.capacity < memory.context:
            limit = size_text(memory.limit)
            log.warning("%s of memory holds %d tokens of context", limit, memory.capacity)
        slow = unpacked_layers(target.module) if backend.traits.packs_weights else {}
        for kind, paths in slow.items():
            log.warning("%s layers have no kernel, so they run on MLX's slow ops: %s", kind, paths)
        info = describe(checkpoint, options)
        family = info.vision if type(target) is TreeModel else None
        self.tower = VisionTower(family, backend) if isinstance(family, Family) else None
        self.info = replace(
            info,
            drafter=plan.drafter.name,
            capacity=memory.capacity,
            kernels=backend.name,
            fallbacks=backend.fallbacks,
            vision=family,
            slow_layers=slow,
            same_bits=same_bits,
        )
        self.row_counts = range(1, MAX_ROWS + 1)
        self.special = {i for i, t in self.tokenizer.added_tokens_decoder.items() if t.special}
        # Where messages end, files are cut, and state that cannot be trimmed has its snapshots.
        self._is_trimmable = all(holder.is_trimmable for holder in holders)
        self.boundaries: set[int] = self.special | self.tokenizer.eos_token_ids

    @property
    def shares_passes(self) -> bool:
        """Whether a prompt's chunk may ride in a round's pass."""
        splits_rows = self.adapters and not self.backend.traits.prefill_records
        return not (self.target.no_trees or self.backend.autotuner.is_pinned or splits_rows)

    def adapter_key(self, scales: Mapping[str, float]) -> str:
        """Name these adapters' very weights. One that is not loaded is taken as it is now."""
        if unknown := scales.keys() - self.options.adapters.keys():
            raise RequestError(f"{self.info.name} has no adapter {min(unknown)!r:.100}", "lora")
        if not (scales and (adapters := self.adapters)):
            return ""
        known = adapters.checkpoints
        for name in scales.keys() - adapters.used_at.keys():
            if known[name].identity != known[name].current_identity():
                source = str(known[name].path)
                known[name] = adapter_for(self.checkpoint.name, self._linear_sizes, source)
        return setup_key([(known[name].identity, float(scales[name])) for name in sorted(scales)])

    @staticmethod
    def load(name: str, options: Options, backend: Backend | None = None) -> "LoadedModel":
        return LoadedModel(plan_load(name, options, backend.traits if backend else None), backend)

    def new_planner(self) -> Planner:
        """Make the planner that the options ask for, with the budget that the last run saved."""
        drafters, chain = list(self.drafters), self.options.chain
        if rows := self.options.rows if drafters else 1:
            calibration_only = Budget(self.row_counts, Costs({1: 1.0}))
            return Planner(drafters, calibration_only, rows, chain)
        file = BudgetFile(self.options.home / "budgets", self._budget_setup())
        if not (budget := file.load(self.row_counts)):
            log.info("Measuring what each size of tree costs on this machine")
            budget = Budget(self.row_counts, self.measure_costs())
        return Planner(drafters, budget, None, chain, file)

    def new_store(self) -> PrefixStore:
        options, disk = self.options, None
        remove_stale(options.home)
        if options.disk_cache:
            info, draft = self.info, self._drafter.checkpoint
            drafter = draft and (files_stamp(draft.files), self._drafter.kind, self._drafter.bits)
            facts = self._stamp, self.checkpoint.bits, options.kv_bits, self.target.no_trees
            key = setup_key([*facts, drafter, info.kernels, sorted(info.fallbacks)])
            disk = Disk(folder_for(options.home, key), info.name, options.disk_cache)
        return PrefixStore(not self._is_trimmable, disk, self.boundaries)

    def measure_costs(self) -> Costs:
        return Costs(measure_costs(self.time_pass, self.backend.traits.timed_rows))

    def time_pass(self, rows: int) -> float:
        """Return the ms that the target takes for a tree of so many rows, with no history."""
        tree, start = Tree.branching(rows), time.perf_counter()
        (logits,) = self.target.forward([Segment(self.target.new_cache(), tree, rows)])
        mx.eval(self.backend.top(logits, 1)[0])
        return ms_since(start)

    def _pin(self) -> bool:
        """Return whether a row's logits are independent of the tree and the batch."""
        target, backend = self.target, self.backend
        if not isinstance(target, TreeModel):
            return False
        if not backend.traits.can_pin_bits:
            return bool(backend.tapes)
        if not (self.drafters and target.is_whole):
            return False
        if not (is_pinned := target.pin()):
            log.warning("On this machine, a near-tie in a reply can depend on the size of a tree")
        return is_pinned

    def _load_target(self) -> Model:
        return load_packed(self.checkpoint, self.backend, self.options)

    def _memory(self, plan: LoadPlan, weights: int, footprints: Sequence[Footprint]) -> Memory:
        """Plan the memory again, from what was loaded and for the kernels that passed."""
        return replace(plan, traits=self.backend.traits).memory_with(weights, footprints)

    def _budget_setup(self) -> dict[str, str]:
        checkpoint = self.checkpoint
        return {
            "model": str(checkpoint.path.resolve()),
            "weights": f"{checkpoint.weight_bytes} bytes, {checkpoint.bits} bits",
            "caches": f"{self.options.kv_bits or 16} bits",
            "drafter": self.info.drafter + (" as a chain" if self.options.chain else ""),
            "kernels": " without ".join([self.info.kernels, *self.info.fallbacks]),
            "machine": machine.describe(),
        }
