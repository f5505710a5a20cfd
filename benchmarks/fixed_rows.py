"""The budget against fixed tree sizes, and trees against chains.

The entrants take turns round by round, so that a change of load hits them all alike.
Usage: python benchmarks/fixed_rows.py BITS ROWS..., such as: 16 auto 4 6 8 8-chain
"""

import copy
import sys
import time
from collections import Counter, defaultdict
from statistics import geometric_mean

from quickset_engine import Engine, Options, Request, Seq
from quickset_engine.loading.catalog import DEFAULT_MODEL
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.speculation.budget import Budget
from quickset_engine.speculation.planner import Planner
from quickset_server.bench.prompts import BUILT_IN, read_prompts
from quickset_server.bench.race import WARM_UP

TOKENS = 128


def decode(engines: dict[str, Engine], seqs: dict[str, Seq]) -> dict[str, float]:
    """Each entrant's seconds after its first token. Whoever has written least goes next."""
    seconds: dict[str, float] = defaultdict(float)
    while running := [name for name, seq in seqs.items() if not seq.finish_reason]:
        name = min(running, key=lambda name: len(seqs[name].reply))
        is_decoding, start = bool(seqs[name].reply), time.perf_counter()
        engines[name].step()
        seconds[name] += is_decoding * (time.perf_counter() - start)
    return seconds


def main(bits: str, *names: str) -> None:
    model = LoadedModel.load(DEFAULT_MODEL, Options(quantize=None if bits == "16" else int(bits)))
    drafters, counts = model.drafters, model.row_counts
    costs, engines = model.measure_costs(), {}
    for name in names:
        rows, _, chain = name.partition("-")
        budget, size = Budget(counts, copy.deepcopy(costs)), None if rows == "auto" else int(rows)
        engines[name] = Engine(model, planner=Planner(drafters, budget, size, bool(chain)))

    speeds, rounds = defaultdict(list), Counter[str]()
    for prompt in WARM_UP, *read_prompts(BUILT_IN):
        ids = prompt.encode(model.tokenizer)
        request = Request(ids, max_tokens=24 if prompt is WARM_UP else TOKENS, ignore_eos=True)
        seqs = {name: entrant.submit(request) for name, entrant in engines.items()}
        for name, seconds in decode(engines, seqs).items():
            if prompt is not WARM_UP:
                speeds[name].append((TOKENS - 1) / seconds)
                rounds[name] += seqs[name].timings.rounds
    for name, results in speeds.items():
        per_round = len(results) * (TOKENS - 1) / rounds[name]
        print(f"{name}: {geometric_mean(results):.1f} tokens/s, {per_round:.2f} tokens per round")


if __name__ == "__main__":
    main(*sys.argv[1:])
