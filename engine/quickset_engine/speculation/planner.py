"""The first half of a round: run the drafters while they pay, then choose each sequence's tree."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from ..models.long_rope import LongRopeCache
from ..request import ms_since
from ..seq import Seq, guarding
from ..tree import Tree
from .budget import Budget, BudgetFile
from .builder import Draft, Node
from .drafters import MAX_QUEUED, Ask, Drafter, Watch
from .drafters.interface import DraftsAhead
from .verdict import Verdict

FLOOR = 0.01  # a less probable node never pays for its row
LEAST_REACH, REACH_MEMORY = 7, 4  # depths, and rounds
STEADY = 8  # rounds without a guess worth a row, after which the next is not expected to have one


@dataclass
class Plan:
    """One round. `trees` is all that the verify pass needs; the rest is for learning from it."""

    seqs: Sequence[Seq]
    drafts: list[Draft]
    best: list[list[Node]]  # of each draft
    trees: list[Tree] = field(default_factory=list)
    is_queued: bool = False  # the device has this pass already, with one row for each sequence
    steps_ms: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def scores(self) -> list[float]:
        return sorted((node.score for nodes in self.best for node in nodes), reverse=True)


class Planner:
    """With `rows`, the budget decides nothing: every tree is filled to that size if it can be."""

    def __init__(
        self,
        drafters: Sequence[Drafter],
        budget: Budget,
        rows: int | None,
        chain: bool,
        file: BudgetFile | None = None,
    ) -> None:
        self.drafters = drafters
        self.budget = budget
        self._file = file
        self._rows = rows
        self._chain = chain
        self._max_nodes = (rows or budget.counts[-1]) - 1
        self._floor = 0.0 if rows else FLOOR
        self._reaches = deque([LEAST_REACH], REACH_MEMORY)
        self._plain_rounds = 0
        self._watch = Watch([drafter.name for drafter in drafters if not drafter.is_free])

    def save(self) -> None:
        if self._file:
            self._file.save(self.budget)

    def catch_up(self, seq: Seq) -> None:
        """Flush a sequence, and let the drafters that keep pace with the target catch up.

        Those are the free ones, and one for which the target's hidden states are piling up. A draft
        model waits until it is next asked, so that it never delays a first token.
        """
        seq.flush()
        for drafter in self.drafters:
            if seq.num_queued or drafter.is_free:
                self._catch_up(drafter, seq)

    def propose(self, seqs: Sequence[Seq]) -> Plan:
        for seq in seqs:
            if seq.num_queued > MAX_QUEUED:
                self.catch_up(seq)
            if len(seq.tokens) == len(seq.request.prompt) + 1:
                for ledger in self.budget.ledgers.values():
                    ledger.wake()
        plan = Plan(seqs, [self._new_draft(seq) for seq in seqs], [[] for _ in seqs])
        plan.is_queued = all(seq.ahead is not None for seq in seqs)
        for drafter in self.drafters:
            if plan.is_queued and not drafter.is_free:
                self.budget.ledgers[drafter.name].skipped += 1
            else:
                self._run(drafter, plan)
        if self._rows:
            plan.trees = [d.tree(nodes) for d, nodes in zip(plan.drafts, plan.best, strict=True)]
        else:
            spent_ms = sum(map(sum, plan.steps_ms.values()))
            rows = self.budget.choose_rows(plan.scores, len(seqs), spent_ms)
            self._plain_rounds = 0 if spent_ms or rows > len(seqs) else self._plain_rounds + 1
            plan.trees = self._share(plan, 0 if plan.is_queued else rows - len(seqs))
        return plan

    def stays_plain(self, plan: Plan) -> bool:
        """Whether the next round can be settled as one row each, before its anchors are known.

        If a free drafter has a good guess in it after all, speculation resumes one round later.
        """
        if self._rows:
            return self._rows == 1
        return self._plain_rounds >= STEADY and not any(
            self.budget.ledgers[drafter.name].is_due or seq.num_queued >= MAX_QUEUED
            for seq in plan.seqs
            for drafter in self.drafters
            if not drafter.is_free and drafter.name in seq.drafting
        )

    def draft_ahead(self, plan: Plan, choices: Sequence[mx.array]) -> None:
        """Queue the next round's drafting behind this round's pass, if it is expected to pay."""
        seqs, depths = plan.seqs, min(self._max_nodes, max(self._reaches))
        for drafter in self.drafters:
            has_run = all(drafter.name in d.root.asked for d in plan.drafts)
            is_ready = has_run and all(drafter.name in seq.drafting for seq in seqs)
            if not (is_ready and isinstance(drafter, DraftsAhead)):
                continue
            if self._rows or self.budget.pays_alone(drafter.name, len(seqs)):
                with guarding(drafter.name, *seqs):
                    drafter.queue(seqs, [*map(Verdict.of, plan.trees, choices)], depths)

    def learn(self, plan: Plan, emitted: Sequence[list[int]], verify_ms: float | None) -> None:
        for seq, draft, tokens in zip(plan.seqs, plan.drafts, emitted, strict=True):
            draft.learn(tokens)
            for source, error in draft.failures.items():
                seq.drop_drafter(source, error)
            if not seq.sampler.needs_paths:  # a grammar or a bias can foil any drafter
                self._watch.observe(draft.root, tokens[0])
        # Trees go deeper than usual only while the reply follows them most of the way.
        self._reaches.append(max(LEAST_REACH, 2 * (max(map(len, emitted)) - 1)))
        if not self._rows:
            rows, total = sum(map(len, plan.trees)), sum(map(len, emitted))
            self.budget.record(rows, verify_ms, plan.steps_ms, total)

    def _new_draft(self, seq: Seq) -> Draft:
        mode = ["greedy" if seq.sampler.is_greedy else "sampled", *sorted(seq.request.adapters)]
        calibration = self.budget.calibrations[" with ".join(mode)]
        max_depth = min(seq.output.remaining - 1, self._max_nodes)
        if isinstance(seq.cache, LongRopeCache) and len(seq.tokens) <= seq.cache.switch:
            max_depth = min(max_depth, seq.cache.switch - len(seq.tokens))  # no tree lies across it
        guide = seq.sampler.guide
        draft = Draft(seq.tokens[-1], calibration, max_depth, self._chain, guide, seq.vocab)
        draft.root.reach = max_depth if self._rows else min(max_depth, max(self._reaches))
        return draft

    def _run(self, drafter: Drafter, plan: Plan) -> None:
        budgeted = not (self._rows or drafter.is_free)
        decide = self.budget.should_start
        while frontier := self._frontier(drafter, plan):
            asks = [Ask(plan.seqs[member], nodes) for member, nodes in frontier.items()]
            if budgeted:
                openings = [
                    node.score * (1 - sum(child.p for child in node.ranked))
                    for ask in asks
                    for node in ask.nodes
                ]
                is_paid = isinstance(drafter, DraftsAhead) and drafter.is_queued(asks[0].seq)
                if not (is_paid or decide(drafter.name, plan.scores, openings, len(plan.seqs))):
                    return
                decide = self.budget.should_continue
            for seq, nodes in asks:
                if nodes[0].parent is None:
                    if budgeted:
                        seq.most_unread = self.budget.backlog(drafter.name, seq.output.remaining)
                    self._catch_up(drafter, seq)
            start = time.perf_counter()
            self._step(drafter, [ask for ask in asks if drafter.name in ask.seq.drafting])
            for member in frontier:
                plan.best[member] = plan.drafts[member].best(self._max_nodes, self._floor)
            if budgeted:
                plan.steps_ms[drafter.name].append(ms_since(start))
                self._note_yield(drafter, plan.drafts[next(iter(frontier))], asks[0].nodes[0])
            if not drafter.breadth:
                return

    @staticmethod
    def _catch_up(drafter: Drafter, seq: Seq) -> None:
        if drafter.name in seq.drafting:
            with guarding(drafter.name, seq):
                drafter.catch_up(seq)

    @staticmethod
    def _step(drafter: Drafter, asks: list[Ask]) -> None:
        if asks:
            with guarding(drafter.name, *(seq for seq, _ in asks)):  # any may be half changed
                drafter.step(asks)
        for _, nodes in asks if drafter.breadth else ():
            for node in nodes:
                if drafter.name not in node.asked:  # or it would be asked for ever
                    node.asked.append(drafter.name)

    def _frontier(self, drafter: Drafter, plan: Plan) -> dict[int, list[Node]]:
        """For each sequence, the most probable nodes that the drafter has not looked below.

        They include other sources' guesses, so one step can check a whole run of those. A node that
        would get no row is left out, since a step costs more for each node.
        """
        frontier = {}
        least = 0.0 if self._rows else self.budget.least_score(plan.scores, len(plan.seqs))
        for member, (draft, best) in enumerate(zip(plan.drafts, plan.best, strict=True)):
            # The children of a full tree's last node would not get a row.
            inner = [draft.root, *(n for n in best[: self._max_nodes - 1] if n.score >= least)]
            nodes = [n for n in inner if drafter.name not in n.asked and n.depth < draft.max_depth]
            if nodes and drafter.name in plan.seqs[member].drafting:
                frontier[member] = nodes[: drafter.breadth or 1]
        return frontier

    def _note_yield(self, drafter: Drafter, draft: Draft, node: Node) -> None:
        if drafter.breadth:
            shares = [child.p for child in draft.children(node) if drafter.name in child.sources]
        else:
            shares = [n.score for n in draft.best(self._max_nodes) if drafter.name in n.sources]
        self.budget.ledgers[drafter.name].add_yield(shares)

    @staticmethod
    def _share(plan: Plan, rows: int) -> list[Tree]:
        """Give the rows to the most probable nodes, whichever sequence they belong to."""
        ranking = sorted((-n.score, member) for member, best in enumerate(plan.best) for n in best)
        shares = Counter(member for _, member in ranking[:rows])
        padding = max(0, rows - len(ranking))
        return [
            draft.tree(best[: shares[member]], padding if member == 0 else 0)
            for member, (draft, best) in enumerate(zip(plan.drafts, plan.best, strict=True))
        ]
