"""The facts that `quickset doctor` shows. A part that fails says why, and the others go on."""

import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from statistics import geometric_mean
from typing import NamedTuple, cast

import mlx.core as mx

from ..backends import Backend, load_backend, machine
from ..backends.autotune import Tuning
from ..checkpoints.locating import offline
from ..engine import Engine
from ..errors import LoadError, one_line
from ..loading import catalog
from ..loading.loaded import LoadedModel
from ..models import Segment, audit
from ..options import Options
from ..request import Request
from ..scheduling.memory import size_text
from ..speculation.budget import Budget, Costs
from ..speculation.planner import Planner
from ..tree import Tree
from .kernels import try_kernels
from .stepping import logits_after
from .stock import Stock

PROMPTS = ("The capital of France is", "def fibonacci(n):")
REPLY_TOKENS, RACE_TOKENS = 24, 128
RACE_PROMPTS = "Count to twenty.", "Write a binary search in Python.", "Why is the sea salty?"
ROW_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64)
TIMING_SECONDS = 30


class Line(NamedTuple):
    text: str
    is_fault: bool = False


class Section(NamedTuple):
    title: str
    lines: Iterator[Line]  # found as they are read, so a crash or a hang leaves the earlier ones


@dataclass
class Findings:
    """What the earlier sections leave for the later ones. None means that it was not checked."""

    backend: Backend | None = None
    loaded: LoadedModel | None = None
    wrong_kernels: list[str] = field(default_factory=list)
    same_bits: bool | None = None
    speed: float | None = None  # as a multiple of stock mlx-lm's


def examine(model: str | None, options: Options) -> Iterator[Section]:
    """Read each section's lines before asking for the next section.

    On a Mac it checks a model even if none is named: the default one if that is downloaded.
    """
    found = Findings()
    yield _section("Machine", _machine)
    yield _section("Kernels", partial(_kernels, options, found))
    if not found.backend:  # the model can be checked without the kernels
        options = replace(options, kernels="reference")
    is_gpu = bool(found.backend and found.backend.traits.stock_is_fast)
    if model := model or (_at_hand() if is_gpu else None):
        options = replace(options, drafter="auto" if is_gpu else "lookup")
        yield _section("Model", partial(_load, model, options, found))
    if loaded := found.loaded:
        yield _section("Trees against plain decoding", partial(_exactness, loaded, found))
        yield _section("Cost of a pass, with no history", partial(_costs, loaded))
        if is_gpu:
            yield _section("Against stock mlx-lm", partial(_race, loaded, found))
    yield _section("Verdict", partial(_verdict, found))


def _at_hand() -> str:
    with suppress(LoadError), offline():
        return catalog.find(catalog.DEFAULT_MODEL).name
    return catalog.FALLBACK


def _section(title: str, find: Callable[[], Iterator[Line]]) -> Section:
    def lines() -> Iterator[Line]:
        try:
            yield from find()
        except Exception as error:
            cause = str(error) if isinstance(error, LoadError) else one_line(error)
            yield Line(cause, is_fault=True)

    return Section(title, lines())


def _machine() -> Iterator[Line]:
    release = platform.mac_ver()[0]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield Line(f"chip: {machine.describe()}")
    yield Line(f"device: {machine.device()}")
    yield Line(f"system: {f'macOS {release}' if release else platform.platform()}")
    yield Line(f"memory: {size_text(total)}; by default {size_text(machine.safe_memory())} at most")
    yield Line(f"versions: {machine.versions()}, transformers {version('transformers')}")
    yield Line(f"python: {platform.python_version()}")


def _kernels(options: Options, found: Findings) -> Iterator[Line]:
    found.backend = backend = load_backend(options.kernels, options.home)
    yield Line(f"back end: {backend.name}")
    for tuning in try_kernels(backend):
        found.wrong_kernels += [tuning.op] * bool(tuning.failure)
        yield from _tuning_lines(tuning, can_lose=backend.name == "metal")


def _tuning_lines(tuning: Tuning, can_lose: bool) -> Iterator[Line]:
    name = f"{tuning.op} ({tuning.variant})" if tuning.variant else tuning.op
    yield Line(f"{name}: {tuning.failure or 'ok'}", is_fault=bool(tuning.failure))
    for size, timing in tuning.timings.items():
        times = f"{timing.kernel_ms:8.3f} ms, reference {timing.reference_ms:8.3f} ms"
        verdict = "; slower, so not used" if can_lose and not timing.pays else ""
        yield Line(f"  {size!s:30}{times}{verdict}")


def _load(model: str, options: Options, found: Findings) -> Iterator[Line]:
    yield Line(f"name: {model}")
    found.loaded = loaded = LoadedModel.load(model, options)
    found.wrong_kernels += loaded.backend.fallbacks
    config, bits = loaded.checkpoint.config, loaded.checkpoint.bits
    yield Line(f"family: {config['model_type']}{f', {bits} bits' if bits else ''}")
    yield Line(f"weights: {size_text(loaded.memory.weights)} in memory")
    yield Line(f"context: {loaded.info.context} tokens, of which {loaded.info.capacity} fit")
    for tuning in loaded.backend.autotuner.done.values():
        yield from _tuning_lines(tuning, can_lose=not loaded.backend.autotuner.is_pinned)


def _exactness(loaded: LoadedModel, found: Findings) -> Iterator[Line]:
    model = loaded.target
    if model.no_trees:
        yield Line(
            f"none: it is served by plain decoding, because {model.no_trees}",
            model.no_trees.startswith(audit.MISMATCH),
        )
        return
    (logits,) = model.forward([Segment(model.new_cache(), Tree.chain([0]), 1)])
    limit = audit.tolerance(logits.dtype, loaded.checkpoint.bits)
    error = audit.tree_error(model, model)
    yield Line(f"logits: off by {error:.2g} of their spread (limit {limit})", not error < limit)
    found.same_bits = audit.has_same_bits(model)
    for text in PROMPTS:
        prompt = loaded.tokenizer.encode(text)
        request = Request(prompt, max_tokens=REPLY_TOKENS, ignore_eos=True)
        plain = [token for update in _plain(loaded).generate(request) for token in update.tokens]
        rows, trees = (logits_after(loaded, prompt, plain[:-1], flag) for flag in (False, True))
        found.same_bits &= bool(mx.array_equal(rows, trees))
        plain, reply = (cast(list[int], x.argmax(axis=-1).tolist()) for x in (rows, trees))
        if reply == plain:
            yield Line(f"reply to {text!r}: the same {len(plain)} tokens")
            continue
        at = next(i for i, token in enumerate(reply) if token != plain[i])
        gap = float((rows[at][plain[at]] - rows[at][reply[at]]) / rows[at].std())
        is_tie = gap < 2 * limit  # either logit may be off by the limit
        verdict = f"{'a near-tie' if is_tie else 'no tie'} ({gap:.2g} of the spread)"
        yield Line(f"reply to {text!r}: differs at token {at + 1}, {verdict}", not is_tie)


def _costs(loaded: LoadedModel) -> Iterator[Line]:
    deadline, one_row = time.monotonic() + TIMING_SECONDS, 0.0
    for rows in ROW_COUNTS[: 1 if loaded.target.no_trees else None]:
        if time.monotonic() > deadline:
            yield Line(f"stopped after {TIMING_SECONDS} seconds")
            return
        ms = min(loaded.time_pass(rows) for _ in range(3))
        one_row = one_row or ms
        yield Line(f"{rows:2} row{'s' if rows > 1 else ' '} {ms:9.2f} ms {ms / one_row:6.2f}x")


def _plain(loaded: LoadedModel) -> Engine:
    return Engine(loaded, planner=Planner([], Budget((1,), Costs({1: 1.0})), 1, False))


def _race(loaded: LoadedModel, found: Findings) -> Iterator[Line]:
    runners = Engine(loaded), Stock(loaded)
    ratios = []
    for turn, text in enumerate(RACE_PROMPTS):
        request = Request(_as_chat(loaded, text), max_tokens=RACE_TOKENS, ignore_eos=True)
        *_, last = runners[0].generate(request)
        (stock,) = runners[1].run([request])
        ours, theirs = (
            (RACE_TOKENS - 1) / t.decode_ms * 1e3 for t in (last.timings, stock.timings)
        )
        if turn:  # the first only warms both up
            ratios.append(ours / theirs)
            yield Line(f"{text!r}: {ours:.1f} tokens/s, and mlx-lm {theirs:.1f}")
    found.speed = geometric_mean(ratios)


def _as_chat(loaded: LoadedModel, text: str) -> list[int]:
    if not (tokenizer := loaded.tokenizer).chat_template:
        return list(tokenizer.encode(text))
    messages = [{"role": "user", "content": text}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True))


def _verdict(found: Findings) -> Iterator[Line]:
    """Faults that earlier lines have shown are not counted again."""
    wrong = ", ".join(dict.fromkeys(found.wrong_kernels))
    right = f"no ({wrong})" if wrong else "yes" if found.backend else "no, they were not built"
    yield Line(f"kernels right: {right}")
    if not (loaded := found.loaded):
        yield Line("No model was checked; name one with --model.")
        return
    is_promised = loaded.backend.name != "reference" and found.same_bits is not None
    answer = {True: "yes", False: "no", None: "not checked"}[found.same_bits]
    yield Line(f"same bits in any tree and batch: {answer}", is_promised and not found.same_bits)
    if found.speed:
        yield Line(f"speed against mlx-lm: {found.speed:.2f} times, with {loaded.info.drafter}")
