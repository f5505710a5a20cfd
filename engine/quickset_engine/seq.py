"""One sequence: its tokens, and exactly which of them the target has seen."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

import mlx.core as mx

from .cache import Cache, Subscriber
from .cache.prefixes import Prefix, as_array
from .errors import one_line
from .logprobs import Logprob
from .request import Request, Timings, Update, ms_since
from .sampling.limits import Limit
from .sampling.output import FinishReason, OutputProcessor
from .sampling.sampler import Sampler
from .speculation.prediction import Prediction
from .trace import Trace

log = logging.getLogger(__name__)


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
        cache: Cache,
        vocab: int,
        limits: Sequence[Limit] = (),
    ) -> None:
        self.request = request
        self.vocab = vocab
        self.tokens = list(request.prompt)
        self.status = Status.WAITING
        self.finish_reason: FinishReason | None = None  # `finish` alone sets it
        self.pend_path: list[int] = []
        self.ahead: mx.array | None = None
        self._adopt(cache, {})
        self.sampler = Sampler(
            request.sampling, request.choice, request.prompt, request.grammar, limits
        )
        self.prediction = Prediction(request.prediction) if request.prediction else None
        self.prompt_logprobs: list[Logprob] = []
        self.output = output
        self.snapshot_at: list[int] = []  # the lengths at which prefill has yet to take a snapshot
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

    def commit(self) -> None:
        """Make the pending path history, and forget the other rows of its pass."""
        self.cache.commit(self.pend_path)
        self.pend_path, self.ahead = [], None

    def flush(self) -> None:
        """Commit, and finish all lazy work on the cache, so that it can be parked or stored."""
        self.commit()
        self.cache.flush()

    def snapshot(self) -> None:
        """Let other sequences resume from here."""
        del self.snapshot_at[0]
        self.cache.snapshot()
        for name, state in self.drafting.items():
            try:
                state.snapshot()
            except Exception as error:
                self.drop_drafter(name, error)

    def add_drafter(self, name: str, new_state: Callable[[], Any]) -> None:
        try:
            self._adopt(self.cache, self.drafting | {name: new_state()})
        except Exception as error:
            self.drop_drafter(name, error)

    def drop_drafter(self, name: str, error: Exception) -> None:
        """Go on without a drafter that has failed. The reply gets slower, and stays the same."""
        cause = f"{type(error).__name__}: {one_line(error)}"
        log.warning("A reply goes on without the %s drafter, which failed with %s", name, cause)
        self.commit()  # the last pass tapped hidden states for the present subscribers
        self._adopt(self.cache, {other: s for other, s in self.drafting.items() if other != name})

    def as_prefix(self) -> Prefix:
        return Prefix(as_array(self.tokens[: self.num_computed]), self.cache, self.drafting)

    def resume(self, prefix: Prefix, length: int) -> None:
        """Take the first `length` tokens as computed, with the state that `prefix` had there."""
        # If the prefix has lost a drafter, that starts afresh, unless it needs the hidden states.
        fresh = {
            name: state
            for name, state in self.drafting.items()
            if name not in prefix.drafting and not isinstance(state, Subscriber)
        }
        self._adopt(prefix.cache.fork(length), fresh)
        for name, state in prefix.drafting.items():
            self.add_drafter(name, partial(state.fork, length))
        if not self.reply:
            self.cached_tokens = length

    def forget(self) -> None:
        """Give up all state but the tokens, which can be prefilled again."""
        self.resume(self.as_prefix(), 0)

    def trim(self) -> None:
        """Give up the cache's room to grow."""
        self._adopt(self.cache.fork(self.cache.length), self.drafting)
        self.flush()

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
        for token in tokens:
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

    def _adopt(self, cache: Cache, drafting: dict[str, Any]) -> None:
        self.cache = cache
        self.drafting = drafting  # each drafter's own state, under its name
        self.pend_path, self.ahead = [], None
        cache.subscribers = [state for state in drafting.values() if isinstance(state, Subscriber)]
