"""The facts that `quickset doctor` shows. A part that fails says why, and the others go on."""

import os
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import NamedTuple, cast

from ..backends import Backend, load_backend, machine
from ..backends.autotune import Tuning
from ..engine import Engine
from ..errors import LoadError, one_line
from ..loading.loaded import LoadedModel
from ..models import Segment, audit
from ..options import Options
from ..request import Request
from ..scheduling.memory import size_text
from ..tree import Tree
from .kernels import try_kernels
from .stepping import logits_after

PROMPTS = ("The capital of France is", "def fibonacci(n):")
REPLY_TOKENS = 24
ROW_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64)
TIMING_SECONDS = 30


class Line(NamedTuple):
    text: str
    is_fault: bool = False


class Section(NamedTuple):
    title: str
    lines: Iterator[Line]  # found as they are read, so a crash or a hang leaves the earlier ones


def examine(model: str | None, options: Options) -> Iterator[Section]:
    """Read each section's lines before asking for the next section."""
    yield _section("Machine", _machine)
    backends: list[Backend] = []
    yield _section("Kernels", partial(_kernels, options, backends.append))
    if model is None:
        return
    if not backends:  # the model can be checked without the kernels
        options = replace(options, kernels="reference")
    kept: list[LoadedModel] = []
    yield _section("Model", partial(_load, model, options, kept.append))
    for loaded in kept:
        yield _section("Trees against plain decoding", partial(_exactness, loaded))
        yield _section("Cost of a pass, with no history", partial(_costs, loaded))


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


def _kernels(options: Options, keep: Callable[[Backend], None]) -> Iterator[Line]:
    keep(backend := load_backend(options.kernels, options.home))
    yield Line(f"back end: {backend.name}")
    for tuning in try_kernels(backend):
        yield from _tuning_lines(tuning, can_lose=backend.name == "metal")


def _tuning_lines(tuning: Tuning, can_lose: bool) -> Iterator[Line]:
    name = f"{tuning.op} ({tuning.variant})" if tuning.variant else tuning.op
    yield Line(f"{name}: {tuning.failure or 'ok'}", is_fault=bool(tuning.failure))
    for size, timing in tuning.timings.items():
        times = f"{timing.kernel_ms:8.3f} ms, reference {timing.reference_ms:8.3f} ms"
        verdict = "; slower, so not used" if can_lose and not timing.pays else ""
        yield Line(f"  {size!s:30}{times}{verdict}")


def _load(model: str, options: Options, keep: Callable[[LoadedModel], None]) -> Iterator[Line]:
    yield Line(f"name: {model}")
    keep(loaded := LoadedModel.load(model, replace(options, drafter="none")))
    config, bits = loaded.checkpoint.config, loaded.checkpoint.bits
    yield Line(f"family: {config['model_type']}{f', {bits} bits' if bits else ''}")
    yield Line(f"weights: {size_text(loaded.memory.weights)} in memory")
    yield Line(f"context: {loaded.info.context} tokens, of which {loaded.info.capacity} fit")
    for tuning in loaded.backend.autotuner.done.values():
        yield from _tuning_lines(tuning, can_lose=True)


def _exactness(loaded: LoadedModel) -> Iterator[Line]:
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
    for text in PROMPTS:
        prompt = loaded.tokenizer.encode(text)
        request = Request(prompt, max_tokens=REPLY_TOKENS, ignore_eos=True)
        plain = [token for update in Engine(loaded).generate(request) for token in update.tokens]
        rows, trees = (logits_after(loaded, prompt, plain[:-1], flag) for flag in (False, True))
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
