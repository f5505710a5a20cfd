"""One sequence: its tokens, and exactly which of them the target has seen."""

from dataclasses import replace
from typing import Any

from .models import Cache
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

    def __init__(self, request: Request, cache: Cache, writer: Writer) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.cache = cache
        self.pend_path: list[int] = []
        self.sampler = Sampler(request.sampling)
        self.writer = writer
        self.drafting: dict[str, Any] = {}  # each drafter's own state, under its name
        self.timings = Timings()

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
    def is_prefilling(self) -> bool:
        return self.num_read < len(self.request.prompt)

    def commit(self) -> None:
        """Make the pending path history, and forget the other rows of its pass."""
        self.cache.commit(self.pend_path)
        self.pend_path = []

    def flush(self) -> None:
        """Commit, and finish all lazy work on the cache, so that it can be parked or stored."""
        self.commit()
        self.cache.flush()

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
        return Update(tokens, text, rows, replace(self.timings), self.finish_reason)
