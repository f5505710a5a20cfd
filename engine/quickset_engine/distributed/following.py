"""Runs a rank other than 0: it introduces itself, loads its layers, and runs passes."""

import logging
from contextlib import suppress

import mlx.core as mx

from ..backends import load_backend, machine
from ..errors import LoadError, one_line
from ..loading import catalog
from ..models import Segment
from ..options import Options
from ..tree import Tree
from .agreement import facts_of
from .follower import Follower
from .link import Link, Message, PipelineError
from .stage import Stage

log = logging.getLogger(__name__)

PATIENCE = 1.5  # stall timeouts without a message: one slow trip, and the wait for a beat
SLACK_S = 2.0


def follow(link: Link, name: str, options: Options) -> None:
    """Follow until rank 0 stops. Raise `PipelineError` if any rank fails, this one included."""
    rank = Rank(link, name, options)
    try:
        last = rank.run()
    except PipelineError:
        raise
    except Exception as error:
        if not isinstance(error, LoadError):
            log.exception("Rank %d has failed", link.rank)
        last = Message({"kind": "fault", "cause": f"on rank {link.rank}, {one_line(error)}"})
    # Leaving at once would break the link before the message has come round.
    with suppress(PipelineError), link.within(rank.patience):
        link.send(last)
        while True:
            link.receive()
    if last.fields["kind"] == "fault":
        raise PipelineError(last.fields["cause"])


class Rank:
    def __init__(self, link: Link, name: str, options: Options) -> None:
        self.patience: float | None = None  # unlimited, until all ranks have loaded
        self._link, self._name, self._options = link, name, options
        self.follower: Follower | None = None
        self._weights = 0

    def run(self) -> Message:
        """Pass each message on with this rank's part in it. Returns the last, which is not sent."""
        link, options = self._link, self._options
        self._checkpoint = catalog.find(self._name)
        if options.quantize:
            self._checkpoint.quantize(options.quantize)
        self._backend = load_backend(options.kernels, options.home)
        self._limit = options.memory or machine.safe_memory()
        facts = facts_of(self._checkpoint.path, options, self._backend.traits)
        while True:
            with link.within(self.patience):
                message = link.receive()
            fields = message.fields
            self.patience = fields.get("stall_s") and PATIENCE * fields["stall_s"] + SLACK_S
            match fields["kind"]:
                case "stop" | "fault":
                    return message
                case "hello":
                    fields["facts"].append(facts)
                    fields["limits"].append(self._limit)
                    fields["machines"].append(machine.describe())
                case "weigh":
                    fields["weights"].append(self._weights)
                case "pass" if self.follower:
                    message = self.follower.run_pass(message)
            with link.within(self.patience):
                link.send(message)
            if fields["kind"] == "load":  # now, so that all ranks load at once
                self._load(range(*fields["split"][link.rank]), fields)

    def _load(self, own: range, fields: dict[str, list[int | None]]) -> None:
        backend, options = self._backend, self._options
        buffer_cache = min(self._limit // 32, backend.traits.buffer_cache)
        machine.limit_memory(self._limit, buffer_cache, options.wire)
        before = mx.get_active_memory()
        stage = Stage.load(self._checkpoint, backend, own, fields["extra_outputs"])
        if options.kv_bits:
            stage.quantize_caches()
            mx.eval(stage.forward([Segment(stage.new_cache(), Tree.branching(2), 2)]))
        backend.autotuner.close()
        self._weights = max(0, mx.get_active_memory() - before)
        self.follower = Follower(stage)
        log.info("Rank %d holds layers %d to %d", self._link.rank, own[0], own[-1])
