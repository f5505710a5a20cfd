"""Loads all that an engine runs on."""

import logging
import time
from collections.abc import Sequence

import mlx.core as mx

from .backends import load_ops, machine, on_cpu
from .errors import LoadError
from .models import Checkpoint, Model, Segment, load_model
from .options import Options
from .request import ModelInfo, ms_since
from .sampling.sampler import recommended
from .scheduling.memory import Memory
from .speculation.budget import Budget, BudgetFile, Costs, survey
from .speculation.drafters import Drafter, load_drafters
from .speculation.planner import Planner
from .tree import Tree

log = logging.getLogger(__name__)


class Parts:
    def __init__(self, model: str, options: Options) -> None:
        self.checkpoint = checkpoint = Checkpoint(model)
        if options.quantize:
            checkpoint.quantize(options.quantize)
        if (context := options.context or checkpoint.context) > checkpoint.context:
            raise LoadError(f"the context of {model} is {checkpoint.context}, not {context}")
        self.tokenizer = checkpoint.tokenizer
        self.ops = ops = load_ops(options.kernels, options.home)
        self.memory = memory = Memory(options.memory, checkpoint, context, ops)
        memory.require(checkpoint.weight_bytes)
        if options.wire:
            machine.wire_memory(memory.limit)

        self.target = target = load_model(checkpoint, ops)
        if target.no_trees:
            log.warning("Serving %s by plain decoding, because %s", model, target.no_trees)
        choice = "none" if target.no_trees else options.drafter
        drafter, drafters = load_drafters(choice, checkpoint, target, ops, memory)
        ops.trials.close()
        holders: list[Model | Drafter] = [target, *drafters]
        memory.settle(lambda tokens, rows: sum(h.footprint(tokens, rows) for h in holders))
        self.info = ModelInfo(
            checkpoint.name,
            drafter,
            context,
            memory.capacity,
            checkpoint.vocab,
            ops.backend,
            ops.fallbacks,
            recommended(checkpoint.folder),
        )
        self.special = special = {
            i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        rewinds = all(holder.rewinds for holder in holders)
        self.boundaries: set[int] = set() if rewinds else special | self.tokenizer.eos_token_ids

        rows = options.rows if drafters else 1
        self._budget_file = None if rows else self._open_budget_file(options)
        counts = machine.row_counts(on_cpu(), target.has_experts)
        self.planner = Planner(drafters, self._load_budget(counts), rows, options.chain)

    def save_budget(self) -> None:
        if self._budget_file:
            self._budget_file.save(self.planner.budget)

    def time_pass(self, rows: int) -> float:
        """The ms that the target takes for a tree of so many rows, with no history."""
        tree, start = Tree.branching(rows), time.perf_counter()
        (logits,) = self.target.forward([Segment(self.target.new_cache(), tree, rows)])
        mx.eval(self.ops.top(logits, 1)[0])
        return ms_since(start)

    def _open_budget_file(self, options: Options) -> BudgetFile:
        checkpoint = self.checkpoint
        setup = {
            "model": str(checkpoint.folder.resolve()),
            "weights": f"{checkpoint.weight_bytes} bytes, {checkpoint.bits} bits",
            "drafter": self.info.drafter + (" as a chain" if options.chain else ""),
            "kernels": " without ".join([self.info.kernels, *self.info.fallbacks]),
            "machine": machine.describe(),
            "versions": machine.versions(),
        }
        return BudgetFile(options.home / "budgets", setup)

    def _load_budget(self, counts: Sequence[int]) -> Budget:
        if not self._budget_file:
            return Budget(counts, Costs({1: 1.0}))  # only its calibration is used
        if budget := self._budget_file.load(counts):
            return budget
        log.info("Measuring what each size of tree costs on this machine")
        return Budget(counts, Costs(survey(self.time_pass, counts)))
