"""What LoRA adapters cost: in one pass, and in a batch whose requests each have their own.

    python benchmarks/adapters.py [MODEL] [--quantize 4] [--rank 16]

The adapters are random and change all projections. They are too faint to change much of a reply,
so that drafting does as well with them as without.
"""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import mlx.core as mx

from quickset_engine import Engine, Options, Request
from quickset_engine.loading import catalog
from quickset_engine.loading.plan import LoadPlan
from quickset_engine.models import Segment
from quickset_engine.models.lora import Sizes
from quickset_engine.tree import Tree

NAMES = "a", "b", "c", "d"
TOPICS = "tides", "compilers", "sourdough", "glaciers"
TOKENS, TURNS = 64, 3


def write_adapter(folder: Path, sizes: Sizes, rank: int) -> str:
    tensors = {}
    for key, (outputs, inputs) in sizes.items():
        tensors[f"model.{key}.lora_A.weight"] = mx.random.normal((rank, inputs)) * inputs**-0.5
        tensors[f"model.{key}.lora_B.weight"] = mx.random.normal((outputs, rank)) * 1e-4
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), tensors)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def pass_ms(engine: Engine, rows: int, adapters: dict[str, float]) -> float:
    target, start = engine.model.target, time.perf_counter()
    (cache := target.new_cache()).adapters = adapters
    mx.eval(target.forward([Segment(cache, Tree.branching(rows), rows)]))
    return 1e3 * (time.perf_counter() - start)


def throughput(engine: Engine, turn: int, is_adapted: bool) -> float:
    start, seqs = time.perf_counter(), []
    for name, topic in zip(NAMES, TOPICS, strict=True):
        chat = [{"role": "user", "content": f"Explain {topic} in {turn + 2} paragraphs."}]
        prompt = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        fields = {"scope": f"{turn} {name}", "adapters": {name: 1.0} if is_adapted else {}}
        seqs.append(engine.submit(Request(prompt, max_tokens=TOKENS, ignore_eos=True, **fields)))
    while not all(seq.finish_reason for seq in seqs):
        engine.step()
    return len(seqs) * TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=catalog.DEFAULT_MODEL)
    parser.add_argument("--quantize", type=int)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    sizes = LoadPlan.alone(catalog.find(args.model), Options()).linear_sizes
    with TemporaryDirectory() as folder:
        adapters = {name: write_adapter(Path(folder, name), sizes, args.rank) for name in NAMES}
        engine = Engine(args.model, Options(quantize=args.quantize, adapters=adapters))
        engine.model.adapters.load(NAMES)
        for rows in 1, 4, 16:
            times = [[pass_ms(engine, rows, own) for own in ({}, {"a": 1.0})] for _ in range(15)]
            base, ratio = median(ms for ms, _ in times), median(own / ms for ms, own in times)
            print(
                f"A pass of {rows} rows: {base:.1f} ms, and {ratio:.2f} times that with an adapter"
            )
        rates = defaultdict(list)
        for turn in range(TURNS):
            for is_adapted in False, True:
                rates[is_adapted].append(throughput(engine, turn, is_adapted))
    base, own = median(rates[False]), median(rates[True])
    print(f"Four requests: {base:.1f} tokens/s, and {own / base:.2f} of that with four adapters")


if __name__ == "__main__":
    main()
