"""One sequence: its tokens, and exactly which of them the target has seen."""

from dataclasses import replace
from typing import Any

from .models import Cache
from .prefixes import Prefix, as_array
from .request import Request, Timings, Update, ms_since
from .sampling import Sampler
from .stopping import FinishReason, Writer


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
        self.sampler = Sampler(request.sampling)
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
        return self.report([], "")

    def emit(self, tokens: list[int]) -> tuple[list[int], str]:
        """Append tokens as far as the reply goes. Returns those that were taken, and their text."""
        text = ""
        for count, token in enumerate(tokens, 1):
            text += self.writer.push(token)
            if self.finish_reason:
                tokens = tokens[:count]
                break
        self.tokens += tokens
        return tokens, text

    def report(self, tokens: list[int], text: str, rows: int = 0) -> Update:
        if self.timings.rounds:
            self.timings.decode_ms = ms_since(self.request.arrival) - self.timings.ttft_ms
        return Update(
            tokens, text, rows, replace(self.timings), self.finish_reason, self.cached_tokens
        )
