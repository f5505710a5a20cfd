"""One sequence: its tokens, and exactly which of them the target has seen."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import mlx.core as mx
import numpy as np

from .cache import Cache, Subscriber, Tensors
from .cache.interface import nested, unnested
from .cache.kv import ROOM, capacity_for
from .cache.prefix import Prefix
from .errors import one_line
from .request import Request, Timings, Update, ms_since
from .sampling.limits import Limit
from .sampling.logprobs import Logprob
from .sampling.output import FinishReason, OutputProcessor
from .sampling.prediction import Prediction
from .sampling.sampler import Sampler
from .trace import Trace
from .tree import MAX_ROWS
from .vision import Placement

log = logging.getLogger(__name__)

TARGET = "target"

States = tuple[Cache, dict[str, Any]]  # the target's, and each drafter's under its name


class Status(Enum):
    WAITING = auto()  # in the queue, perhaps after a preemption
    ADMITTED = auto()  # in the batch, but yet to look for a prefix
    RUNNING = auto()
    FINISHED = auto()


class Seq:
    """`tokens` is the prompt and then the reply. At all times it divides into three:

    - the first `cache.length` tokens are history, in the cache at consecutive positions;
    - the next `len(pend_path)` were computed by the last pass, in the rows that `pend_path` names,
      and become history at the next `commit`;
    - the rest are uncomputed. Once the prompt is through, that is one token: the anchor.

    In plain decoding the anchor's row may be under way already, with its logits in `ahead`. That is
    only a head start: any commit drops it.
    """

    def __init__(
        self,
        request: Request,
        output: OutputProcessor,
        new_cache: Callable[[], Cache],
        vocab: int,
        limits: Sequence[Limit] = (),
        images: Placement | None = None,
        adapter_key: str = "",
    ) -> None:
        """`adapter_key` tells apart the very weights and scales of the request's adapters."""
        self.request, self._adapter_key = request, adapter_key
        self.vocab = vocab
        self.images = images
        self.shift = images.shift if images else 0  # of the reply's positions in RoPE
        self.tokens = list(request.prompt)
        self.status = Status.WAITING
        self.finish_reason: FinishReason | None = None  # `finish` alone sets it
        self.pend_path: list[int] = []
        self.ahead: mx.array | None = None
        self._new_cache = new_cache
        self._new_states: dict[str, Callable[[], Any]] = {}
        self._reserved = 0
        self._is_whole = True
        self._adopt(new_cache(), {})
        self.sampler = Sampler(
            request.sampling, request.choice, request.prompt, request.grammar, limits
        )
        self.prediction = Prediction(request.prediction) if request.prediction else None
        self.prompt_logprobs: list[Logprob] = []
        self.output = output
        self.snapshot_at: list[int] = []  # the lengths at which prefill has yet to take a snapshot
        self.most_unread = sys.maxsize  # tokens that a draft model can afford to catch up on
        self.cached_tokens = 0  # of the prompt
        self.timings = Timings()
        self.error: Exception | None = None

    @property
    def reply(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def num_computed(self) -> int:
        return self.cache.length + len(self.pend_path)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_queued(self) -> int:
        """Commits whose hidden states a drafter has yet to take."""
        return max((len(reader.queued) for reader in self.cache.subscribers), default=0)

    @property
    def is_prefilling(self) -> bool:
        return self.num_uncomputed > 1 or len(self.tokens) == len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        """Whether prefill has to give logits for every row."""
        return self.request.prompt_logprobs and len(self.tokens) == len(self.request.prompt)

    @property
    def states(self) -> States:
        return self.cache, self.drafting

    @property
    def capacity(self) -> int:
        """The slots that its caches get, if they are made now."""
        return capacity_for(len(self.tokens) + ROOM)

    @property
    def is_cacheable(self) -> bool:
        """Not without a drafter that reads hidden states, which those who resume would lack too."""
        return self._is_whole

    def prefix(self, length: int | None = None) -> Prefix:
        """Return all that the state after so many tokens depends on, and who may reuse it."""
        tokens, request = np.array(self.tokens, np.int64), self.request
        if self.images:
            self.images.mark(tokens)
        opening = min(request.opening, len(request.prompt))
        return Prefix.of(tokens, request.scope, opening, self._adapter_key).until(length)

    def text(self, start: int) -> list[int]:
        """The tokens from `start` on, for a reader that cannot see."""
        return self.images.text(self.tokens, start) if self.images else self.tokens[start:]

    def commit(self) -> None:
        """Make the pending path history, and forget the other rows of its pass."""
        self.cache.commit(self.pend_path)
        self.pend_path, self.ahead = [], None
        if len(self.tokens) + MAX_ROWS > self._reserved:
            self._reserved = len(self.tokens) + ROOM
            self._each(lambda state: state.reserve(self._reserved))

    def flush(self) -> None:
        """Commit, and finish all lazy work on the cache, so that it can be cached."""
        self.commit()
        self.cache.flush()

    def slots(self, start: int, end: int) -> Tensors:
        return self._each(lambda state: state.slots(start, end))

    def snapshot(self) -> Tensors:
        return self._each(lambda state: state.snapshot())

    def add_drafter(self, name: str, new_state: Callable[[], Any]) -> None:
        self._new_states[name] = new_state
        with guarding(name, self):
            self._adopt(self.cache, self.drafting | {name: new_state()})

    def drop_drafter(self, name: str, error: Exception) -> None:
        """Go on without a drafter that has failed. The reply gets slower, and stays the same."""
        cause = f"{type(error).__name__}: {one_line(error)}"
        log.warning("A reply goes on without the %s drafter, which failed with %s", name, cause)
        self.cache.commit(self.pend_path)  # its pass kept hidden states for the old subscribers
        self._is_whole &= not isinstance(self.drafting.get(name), Subscriber)
        self._adopt(self.cache, {other: s for other, s in self.drafting.items() if other != name})

    def resume(self, length: int, tensors: Tensors) -> None:
        """Take the first `length` tokens as computed, from their slots and snapshot."""
        parts = unnested(tensors)
        names = {id(self.cache): TARGET} | {id(state): n for n, state in self.drafting.items()}
        self._each(lambda state: state.restore(length, parts[names[id(state)]]))
        self.cached_tokens = self.cached_tokens if self.reply else length

    def take_over(self, states: States) -> None:
        """Go on where a finished sequence stopped."""
        cache, drafting = states
        self._adopt(cache, {name: drafting.get(name, own) for name, own in self.drafting.items()})
        self._reserved = 0
        self.cached_tokens = self.cached_tokens if self.reply else cache.length

    def forget(self) -> None:
        """Give up all state but the tokens, which can be prefilled again."""
        self._adopt(self._new_cache(), {})
        self._reserved, self._is_whole, self.snapshot_at = 0, True, []
        for name, new_state in self._new_states.items() if not self.finish_reason else ():
            self.add_drafter(name, new_state)

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        """An error outweighs the reason that came first. Nothing else does."""
        if error or not self.finish_reason:
            self.status, self.finish_reason, self.error = Status.FINISHED, reason, error

    def fail(self, error: Exception) -> Update:
        self.finish("error", error.with_traceback(None))  # which holds the failed pass's arrays
        self.forget()
        return self.report([], [])

    def emit(self, tokens: list[int]) -> tuple[list[int], list[str]]:
        """Append tokens as far as the reply goes. Returns those that were taken, and their text."""
        pieces = []
        for token in self.sampler.valid(tokens):
            piece, reason = self.output.push(token)
            pieces.append(piece)
            if reason:
                self.finish(reason)
                break
        tokens = tokens[: len(pieces)]
        self.tokens += tokens
        self.sampler.advance(tokens)
        if self.prediction:
            self.prediction.advance(tokens)
        if self.sampler.guide and (error := self.sampler.guide.error):
            self.finish("error", error)  # the batch is not to blame
        return tokens, pieces

    def report(
        self,
        tokens: list[int],
        pieces: list[str],
        logprobs: Sequence[Logprob] = (),
        rows: int = 0,
        trace: Trace | None = None,
    ) -> Update:
        if self.timings.rounds:
            self.timings.decode_ms = ms_since(self.request.arrival) - self.timings.ttft_ms
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        return Update(
            tokens,
            "".join(pieces),
            rows,
            replace(self.timings),
            self.finish_reason,
            self.cached_tokens,
            pieces,
            logprobs,
            prompt_logprobs,
            self.prediction.accepted if self.prediction else 0,
            self.error,
            trace,
            self.output.stop,
        )

    def _each(self, work: Callable[[Any], Tensors | None]) -> Tensors:
        """The tensors that `work` gets from each state. A drafter's failure only drops it."""
        parts = {TARGET: work(self.cache) or {}}
        for name, state in self.drafting.items():
            with guarding(name, self):
                parts[name] = work(state) or {}
        return nested(parts.items())

    def _adopt(self, cache: Cache, drafting: dict[str, Any]) -> None:
        self.cache, cache.adapters = cache, self.request.adapters
        self.drafting = drafting  # each drafter's own state, under its name
        self.pend_path, self.ahead = [], None
        cache.subscribers = [state for state in drafting.values() if isinstance(state, Subscriber)]


@contextmanager
def guarding(drafter: str, *seqs: Seq) -> Iterator[None]:
    """Whatever a drafter raises, these sequences go on without it."""
    try:
        yield
    except Exception as error:
        for seq in seqs:
            seq.drop_drafter(drafter, error)
