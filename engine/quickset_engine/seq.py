"""One sequence: its tokens, and exactly which of them the target has seen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .cache.prefixes import Prefix, as_array
from .logprobs import Logprob
from .models import Cache
from .request import Request, Timings, Update, ms_since
from .sampling.output import FinishReason, Writer
from .sampling.sampler import Sampler
from .speculation.prediction import Prediction
from .trace import Trace


class Seq:
    """`tokens` is the prompt and then the reply. At all times it divides into three:

    - the first `cache.length` tokens are history, in the cache at consecutive positions;
    - the next `len(pend_path)` were computed by the last pass, in the rows that `pend_path` names,
      and become history at the next `commit`;
    - the rest are unread. Once the prompt is through, that is one token: the anchor.
    """

    def __init__(
        self, request: Request, writer: Writer, cache: Cache, drafting: dict[str, Any]
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.cache = cache
        self.pend_path: list[int] = []
        self.sampler = Sampler(request.sampling, request.choice, request.prompt, request.grammar)
        self.prediction = Prediction(request.prediction) if request.prediction else None
        self.prompt_logprobs: list[Logprob] = []
        self.writer = writer
        self.drafting = drafting  # each drafter's own state, under its name
        self.marks: list[int] = []  # the lengths at which prefill has yet to stop and mark
        self.cached_tokens = 0  # of the prompt
        self.timings = Timings()
        self.error: Exception | None = None

    @property
    def reply(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.writer.finish_reason

    @property
    def num_read(self) -> int:
        return self.cache.length + len(self.pend_path)

    @property
    def num_unread(self) -> int:
        return len(self.tokens) - self.num_read

    @property
    def is_prefilling(self) -> bool:
        return self.num_unread > 1 or len(self.tokens) == len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        """Whether prefill has to give logits for every row."""
        return self.request.prompt_logprobs and len(self.tokens) == len(self.request.prompt)

    def commit(self) -> None:
        """Make the pending path history, and forget the other rows of its pass."""
        self.cache.commit(self.pend_path)
        self.pend_path = []

    def flush(self) -> None:
        """Commit, and finish all lazy work on the cache, so that it can be parked or stored."""
        self.commit()
        self.cache.flush()

    def mark(self) -> None:
        """Let other sequences resume from here."""
        del self.marks[0]
        for state in self.cache, *self.drafting.values():
            state.mark()

    def as_prefix(self) -> Prefix:
        return Prefix(as_array(self.tokens[: self.num_read]), self.cache, self.drafting)

    def resume(self, prefix: Prefix, length: int) -> None:
        """Take the first `length` tokens as read, with the state that `prefix` had there."""
        self.cache = prefix.cache.fork(length)
        self.drafting = {name: state.fork(length) for name, state in prefix.drafting.items()}
        self.pend_path = []
        if not self.reply:
            self.cached_tokens = length

    def forget(self) -> None:
        """Give up all state but the tokens, which can be read again."""
        self.resume(self.as_prefix(), 0)

    def fail(self, error: Exception) -> Update:
        # Without its traceback, which holds the arrays of the failed pass.
        self.error, self.writer.finish_reason = error.with_traceback(None), "error"
        self.forget()
        return self.report([], [])

    def emit(self, tokens: list[int]) -> tuple[list[int], list[str]]:
        """Append tokens as far as the reply goes. Returns those that were taken, and their text."""
        pieces = []
        for token in tokens:
            pieces.append(self.writer.push(token))
            if self.finish_reason:
                break
        tokens = tokens[: len(pieces)]
        self.tokens += tokens
        self.sampler.advance(tokens)
        if self.prediction:
            self.prediction.advance(tokens)
        if self.sampler.guide and (error := self.sampler.guide.error):
            self.error, self.writer.finish_reason = error, "error"  # the batch is not to blame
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
            self.writer.stop,
        )
