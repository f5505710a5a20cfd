"""The entrants of a race: a mode of the local engine, stock mlx-lm, or another server."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import httpx

from quickset_engine.api import Benchmark, Request, Sampling, Stock, Timings, one_line

from .prompts import BenchError, Prompt


@dataclass(frozen=True)
class Task:
    prompt: Prompt
    tokens: list[int]
    sampling: Sampling
    length: int

    def request(self) -> Request:
        return Request(self.tokens, sampling=self.sampling, max_tokens=self.length, ignore_eos=True)


@dataclass(frozen=True)
class Result:
    """One reply. Another server's has no `tokens`, and only `ttft_ms` and `decode_ms`."""

    task: Task
    count: int
    timings: Timings
    tokens: list[int] = field(default_factory=list)

    @property
    def tokens_per_s(self) -> float:
        return (self.count - 1) / self.timings.decode_ms * 1e3


@dataclass
class Runner:
    name: str
    results: list[Result] = field(default_factory=list, init=False)
    seconds: float = field(default=0.0, init=False)
    expected_tokens: float = field(default=0.0, init=False)
    peak_bytes: int = field(default=0, init=False)

    def run(self, tasks: Sequence[Task]) -> None:
        """Run the tasks at the same time."""
        start = time.perf_counter()
        self.results += self._results(tasks)
        self.seconds += time.perf_counter() - start

    def warm_up(self, task: Task) -> None:
        self._results([task])
        self.expected_tokens = 0.0

    def _results(self, tasks: Sequence[Task]) -> list[Result]:
        raise NotImplementedError


@dataclass
class Local(Runner):
    benchmark: Benchmark

    def _results(self, tasks: Sequence[Task]) -> list[Result]:
        run = self.benchmark.run(self.name, [task.request() for task in tasks])
        self.expected_tokens += run.expected_tokens
        self.peak_bytes = max(self.peak_bytes, run.peak_bytes)
        pairs = zip(tasks, run.replies, strict=True)
        return [
            Result(task, len(reply.tokens), reply.timings, reply.tokens) for task, reply in pairs
        ]


@dataclass
class Rival(Runner):
    stock: Stock

    def _results(self, tasks: Sequence[Task]) -> list[Result]:
        pairs = zip(tasks, self.stock.run([task.request() for task in tasks]), strict=True)
        return [Result(task, len(r.tokens), r.timings, r.tokens) for task, r in pairs]


class Remote(Runner):
    """Any OpenAI-compatible server. A user name and password in the URL are sent, not shown."""

    def __init__(self, url: str) -> None:
        try:
            base = httpx.URL(url.rstrip("/").removesuffix("/v1") + "/v1")
            super().__init__(base.netloc.decode())
            self._client = httpx.Client(base_url=base, timeout=httpx.Timeout(900, connect=10))
            self._model = self._client.get("/models").raise_for_status().json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise BenchError(f"--against: cannot list the models: {one_line(error)}") from error

    def _results(self, tasks: Sequence[Task]) -> list[Result]:
        try:
            with ThreadPoolExecutor(len(tasks)) as pool:
                return list(pool.map(self._result, tasks))
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise BenchError(f"{self.name} failed: {one_line(error)}") from error

    def _result(self, task: Task) -> Result:
        body: dict[str, Any] = {
            "model": self._model,
            "messages": task.prompt.messages,
            "max_tokens": task.length,
            "ignore_eos": True,
            "temperature": task.sampling.temperature,
            "top_p": task.sampling.top_p,
            "seed": task.sampling.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        start, first, count = time.perf_counter(), 0.0, 0
        with self._client.stream("POST", "/chat/completions", json=body) as reply:
            if reply.is_error:
                raise ValueError(f"{reply.status_code} {reply.read()!r}")
            for line in reply.iter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    chunk = json.loads(data)
                    count = (chunk.get("usage") or {}).get("completion_tokens", count)
                    deltas = [choice["delta"] for choice in chunk["choices"]]
                    if any(value for d in deltas for key, value in d.items() if key != "role"):
                        first = first or time.perf_counter()
        if count < 2 or not first:
            raise ValueError("its stream had no usage, or fewer than two tokens")
        decode_ms = (time.perf_counter() - first) * 1e3
        return Result(task, count, Timings(ttft_ms=(first - start) * 1e3, decode_ms=decode_ms))
