"""Counts what a Mac would run for Qwen3.5-4B at 4 bits and its drafter, beside stock mlx-lm.

The real engine runs on the Metal back end at full size, but no weight exists and nothing is
computed. Every kernel is taken to win its race. Usage: python benchmarks/on_paper.py
"""

import json
import logging
import shutil
import statistics
import struct
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import qwen_pair
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.models import qwen3_5
from paper_device import PaperDevice, count_bytes, count_launches, fused

from quickset_engine import Engine, Options, Request, Sampling
from quickset_engine.backends.autotune import Tuning
from quickset_engine.backends.metal import metal_backend
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.speculation.budget import Budget, Costs
from quickset_engine.speculation.drafters.trained import block
from quickset_engine.speculation.drafters.trained.config import BlockConfig
from quickset_engine.speculation.planner import Planner

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # any will do
MEMORY = 10_300_000_000  # of a 16 GB Mac
CONTEXT, LONG_CONTEXT, LONG_PROMPT = 1100, 8000, 30_000
SAMPLED = Sampling(temperature=1.0, top_k=20, top_p=0.95, seed=0)
TYPES = {mx.bfloat16: "BF16", mx.uint32: "U32"}


def write_hollow(folder: Path, config: dict[str, Any], module: nn.Module) -> int:
    """A checkpoint whose weights are a hole in the file. Returns their size."""
    module.set_dtype(mx.bfloat16)
    header, end = {}, 0
    for name, array in tree_flatten(module.parameters()):
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": TYPES[array.dtype], "shape": array.shape, "data_offsets": offsets}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(file.tell() + end)
    return end


def write_pair(folder: Path) -> int:
    config = qwen_pair.target()
    nn.quantize(model := qwen3_5.Model(qwen3_5.ModelArgs.from_dict(qwen_pair.target())), 64, 4)
    config["quantization"] = {"group_size": 64, "bits": 4}
    weights = write_hollow(folder / "target", config, model)
    for file in Path(snapshot_download(TOKENIZER, allow_patterns="tokenizer*")).glob("tokenizer*"):
        shutil.copy(file, folder / "target")
    drafter, _ = block.build(BlockConfig.read(qwen_pair.drafter()), {})
    write_hollow(folder / "drafter", qwen_pair.drafter(), drafter)
    return weights


def load(folder: Path, drafts: bool) -> Engine:
    drafter = str(folder / "drafter") if drafts else "none"
    options = Options(drafter=drafter, rows=1, memory=MEMORY, home=folder)
    backend = replace(metal_backend(), rms_norm=fused("rms_norm"), swiglu=fused("swiglu"))
    with (
        mock.patch("quickset_engine.backends.metal.tune", lambda op, *_: Tuning(op, "")),
        mock.patch("quickset_engine.models.audit.tree_error", lambda *_: 0.0),
        mock.patch("quickset_engine.models.audit.has_same_bits", lambda *_: True),
        mock.patch("mlx.core.array_equal", lambda *_: True),
    ):
        model = LoadedModel.load(str(folder / "target"), options, backend)
    if not drafts:
        return Engine(model)
    budget = Budget((1, 8), Costs({1: 20.0, 8: 20.0}))  # so that it chooses 8 rows
    budget.record = lambda *_: None
    budget.pays_alone = lambda *_: True
    return Engine(model, planner=Planner(model.drafters, budget, None, False))


def ours(
    folder: Path, drafts: bool, sampling: Sampling, context: int = CONTEXT
) -> Callable[[], Any]:
    engine = load(folder, drafts)
    prompt = list(range(2000, 2000 + context))
    seq = engine.submit(Request(prompt, sampling=sampling, ignore_eos=True))
    while seq.is_prefilling:
        engine.step()

    def step() -> None:
        ((_, update),) = engine.step()
        assert update.rows == (8 if drafts else 1), update

    return step


def stock(folder: Path, context: int = CONTEXT) -> Callable[[], Any]:
    """A step of mlx-lm's `generate_step`, greedy."""
    model, _ = utils.load_model(folder / "target", lazy=True)
    cache, tokens = model.make_cache(), [mx.arange(context)]

    def step() -> None:
        logits = model(tokens.pop()[None], cache=cache)[:, -1, :]
        tokens.append(mx.argmax(logits - mx.logsumexp(logits, keepdims=True), axis=-1))
        mx.async_eval(tokens)

    return step


def per_round(start: Callable[[], Callable[[], Any]], count: Callable[..., Counter[str]]) -> Any:
    """What one more round adds to the graph."""
    device = PaperDevice()

    def work() -> int:
        step = start()
        for _ in range(3):
            step()
        before = len(device.queued)
        step()
        return before

    before = device.run(work)
    return count(device.queued) - count(device.queued[:before])


def idling(start: Callable[[], Callable[[], Any]]) -> str:
    device = PaperDevice()

    def work() -> str:
        step, times = start(), []
        for _ in range(100):
            device.idle_ms, device.waits = 0.0, 0
            step()
            times.append(device.idle_ms)
        return f"{device.waits} wait(s) with nothing queued, for {statistics.median(times):.2f} ms"

    return device.run(work)


def chunks(folder: Path) -> list[int]:
    engine, sizes = load(folder, drafts=True), []
    seq = engine.submit(Request([2000] * LONG_PROMPT))
    while seq.is_prefilling:
        before = seq.num_computed
        engine.step()
        sizes.append(seq.num_computed - before)
    return sizes


def main() -> None:
    logging.getLogger("quickset_engine.loading").setLevel(logging.ERROR)  # each load's context
    with tempfile.TemporaryDirectory() as name:
        weights = write_pair(folder := Path(name))

        def plain() -> Callable[[], Any]:
            return ours(folder, False, Sampling())

        def drafted(sampling: Sampling = SAMPLED, context: int = CONTEXT) -> Callable[[], Any]:
            return ours(folder, True, sampling, context)

        theirs = per_round(partial(stock, folder), count_launches).total()
        print(f"Weights: {weights / 1e6:.0f} MB. A step of mlx-lm has {theirs} nodes")
        for label, start in ("plain", plain), ("drafted", drafted):
            nodes = per_round(start, count_launches)
            print(f"A {label} round: {nodes.total()} nodes, {nodes.total() / theirs:.2f} steps")
            print(f"  {idling(start)}; {dict(nodes.most_common(6))}")
        sizes = PaperDevice().run(lambda: chunks(folder))
        print(f"{LONG_PROMPT} tokens take {len(sizes)} chunks, of up to {max(sizes)} rows")

        mx.disable_compile()
        for context in CONTEXT, LONG_CONTEXT:
            step = per_round(partial(stock, folder, context), count_bytes).total()
            print(f"At {context} tokens, a step of mlx-lm moves {step / 1e6:.0f} MB")
            for label, sampling in ("greedy", Sampling()), ("top-k 20, top-p 0.95", SAMPLED):
                parts = per_round(partial(drafted, sampling, context), count_bytes)
                print(f"  A drafted 8-row round, {label}: {parts.total() / step:.2f} steps")
                print("   ", ", ".join(f"{k} {n / 1e6:.0f} MB" for k, n in parts.most_common(8)))


if __name__ == "__main__":
    main()
