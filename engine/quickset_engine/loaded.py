"""A model in memory, with its tokenizer and its drafters."""

import logging
import time
from collections.abc import Iterable, Sequence

import mlx.core as mx

from .backends import Backend, load_backend, machine
from .cache.disk import Disk, root_under
from .cache.prefixes import PrefixStore
from .cache.setup import files_stamp, setup_key
from .errors import LoadError
from .models import Checkpoint, Model, Segment, catalog, load_model
from .models.seam import bytes_saved, unpacked_layers
from .models.tree_model import TreeModel
from .models.vision import Encoder, image_format
from .options import Options
from .request import ModelInfo, ms_since
from .sampling.settings import recommended
from .scheduling.fit import Choice, Fit, open_checkpoint
from .scheduling.memory import Footprint, Memory, size_text
from .speculation.budget import Budget, BudgetFile, Costs, measure_costs
from .speculation.drafters import Drafter, load_drafters
from .speculation.planner import Planner
from .tree import MAX_ROWS, Tree

log = logging.getLogger(__name__)


class LoadedModel:
    """It holds no sequence, so engines can share it. Its weights go when the last of them does."""

    def __init__(self, name: str, options: Options, backend: Backend | None = None) -> None:
        self.options = options
        outline = open_checkpoint(name, options, config_only=True)
        self.backend = backend = backend or load_backend(options.kernels, options.home)
        if not outline.weight_bytes:  # refuse before a download
            self._new_fit(outline).alone.require_room()
        self.checkpoint = checkpoint = open_checkpoint(name, options)
        self._stamp = files_stamp(checkpoint.folder)  # before any weight is read
        self.tokenizer = tokenizer = checkpoint.tokenizer
        self.vocabulary = checkpoint.vocabulary
        fit = self._new_fit(checkpoint)
        fit.alone.require_room()
        mx.set_cache_limit(fit.alone.buffer_cache)  # or freed buffers stay until memory is full
        if options.wire:
            machine.wire_memory(fit.alone.limit)

        self.target = target = self._load_target()
        if target.no_trees:
            log.warning("Serving %s by plain decoding, because %s", name, target.no_trees)
        choices = [fit.plain] if target.no_trees else fit.choices()
        self._choice, self.drafters = self._load_drafters(choices, fit.plain)
        if options.kv_bits:
            if not isinstance(target, TreeModel):
                raise LoadError(f"--kv-bits cannot go with {name}, because {target.no_trees}")
            target.quantize_caches()
            self.time_pass(2)  # so that the kernels meet such slots before any request does
        backend.trials.close()
        holders: list[Model | Drafter] = [target, *self.drafters]
        # The weights go by their headers, since MLX's count also moves as other models are freed.
        weights = self._choice.memory.weights - bytes_saved(target.module)
        self.memory = memory = self._plan_memory(fit, weights, [h.footprint for h in holders])
        memory.require_room()
        if memory.capacity < memory.context:
            limit = size_text(memory.limit)
            log.warning("%s of memory holds %d tokens of context", limit, memory.capacity)
        family = image_format(checkpoint) if type(target) is TreeModel else None
        self.encoder = Encoder(family, backend) if family else None
        slow = unpacked_layers(target.module) if backend.traits.packs_weights else {}
        for kind, paths in slow.items():
            log.warning("%s layers have no kernel, so they run on MLX's slow ops: %s", kind, paths)
        self.row_counts = range(1, MAX_ROWS + 1)
        self.info = ModelInfo(
            checkpoint.name,
            self._choice.drafter,
            memory.context,
            memory.capacity,
            checkpoint.vocab,
            backend.name,
            backend.fallbacks,
            recommended(checkpoint.folder, catalog.preset_for(checkpoint.name)),
            family,
            slow,
        )
        self.special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._rewinds = rewinds = all(holder.rewinds for holder in holders)
        self.boundaries: set[int] = set() if rewinds else self.special | tokenizer.eos_token_ids

    def new_planner(self) -> Planner:
        """As the options ask, with the budget that the last run saved."""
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
        if options.disk_cache:
            info, names = self.info, [d.name for d in self.drafters if not d.is_free]
            drafter = files_stamp(Checkpoint(info.drafter).folder) if names else None
            facts = self._stamp, self.checkpoint.bits, options.kv_bits, self.target.no_trees
            kernels = info.kernels, sorted(info.fallbacks), machine.arithmetic(), machine.versions()
            key = setup_key([*facts, *kernels, names, drafter, self._choice.bits])
            disk = Disk(root_under(options.home), key, info.name, options.disk_cache)
        return PrefixStore(not self._rewinds, disk)

    def measure_costs(self) -> Costs:
        return Costs(measure_costs(self.time_pass, self.backend.traits.timed_rows))

    def time_pass(self, rows: int) -> float:
        """The ms that the target takes for a tree of so many rows, with no history."""
        tree, start = Tree.branching(rows), time.perf_counter()
        (logits,) = self.target.forward([Segment(self.target.new_cache(), tree, rows)])
        mx.eval(self.backend.top(logits, 1)[0])
        return ms_since(start)

    def _new_fit(self, checkpoint: Checkpoint) -> Fit:
        return Fit(checkpoint, self.options, self.backend.traits)

    def _load_target(self) -> Model:
        return load_model(self.checkpoint, self.backend)

    def _plan_memory(self, fit: Fit, weights: int, footprints: Sequence[Footprint]) -> Memory:
        return Memory(self.options, self.backend.traits, fit.shape, weights, footprints)

    def _load_drafters(
        self, choices: Iterable[Choice], plain: Choice
    ) -> tuple[Choice, list[Drafter]]:
        for choice in choices:
            name, bits, memory = choice
            try:
                memory.require_room()
                return choice, load_drafters(name, bits, self.checkpoint, self.target, self.backend)
            except LoadError as error:
                if self.options.drafter != "auto":
                    raise
                log.warning("Not drafting with %s: %s", name, error)
        return plain, []

    def _budget_setup(self) -> dict[str, str]:
        checkpoint = self.checkpoint
        setup = {
            "model": str(checkpoint.folder.resolve()),
            "weights": f"{checkpoint.weight_bytes} bytes, {checkpoint.bits} bits",
            "drafter": self.info.drafter + (" as a chain" if self.options.chain else ""),
            "kernels": " without ".join([self.info.kernels, *self.info.fallbacks]),
            "machine": machine.describe(),
            "versions": machine.versions(),
        }
        return setup | ({"caches": "8 bits"} if self.options.kv_bits else {})
