"""`quickset bench`."""

import json
import os
import platform
import resource
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from quickset_engine.api import MAX_ROWS, Engine, Options, catalog, machine

from ..bench import report
from ..bench.prompts import BUILT_IN, BenchError, read_prompts
from ..bench.race import Race, Rules
from ..bench.runners import Remote
from . import options as flags
from .options import option

Prompts = Annotated[
    Path | None,
    option(
        "prompts",
        'One prompt per line: plain text, or JSONL with "prompt" or "messages", and "kind".',
        metavar="FILE",
        show_default="built in",
    ),
]
Tokens = Annotated[int, option("tokens", "The length of every reply.", metavar="N", min=2)]
Temperature = Annotated[float, option("temperature", "0 is greedy.", metavar="T", min=0, max=2)]
ContextLength = Annotated[
    int,
    option("context-length", "Lengthen each prompt to about so many tokens.", metavar="N", min=0),
]
Concurrency = Annotated[
    int, option("concurrency", "Requests at a time.", metavar="N", min=1, max=MAX_ROWS)
]
Repeats = Annotated[
    int, option("repeats", "How often to go through the prompts.", metavar="N", min=1)
]
Against = Annotated[
    list[str] | None,
    option("against", "An OpenAI-compatible server to add to the race. Repeatable.", metavar="URL"),
]
Output = Annotated[Path, option("output", "Writes NAME.json and NAME.svg.", metavar="NAME")]


def bench(
    model: flags.Model = catalog.DEFAULT_MODEL,
    drafter: flags.Drafter = "auto",
    rows: flags.Rows = "auto",
    quantize: flags.Quantize = None,
    kernels: flags.KernelChoice = "auto",
    prompts: Prompts = None,
    tokens: Tokens = 128,
    temperature: Temperature = 0.0,
    context_length: ContextLength = 0,
    concurrency: Concurrency = 1,
    repeats: Repeats = 1,
    against: Against = None,
    output: Output = Path("quickset-bench"),
    memory: flags.Memory = None,
    home: flags.Home = None,
) -> None:
    """Race speculation off, as a chain and as a tree.

    It also checks that the replies are the same. On a Mac, stock mlx-lm races too.
    """
    chosen, remotes = read_prompts(prompts or BUILT_IN), [Remote(url) for url in against or ()]
    stem = str(output).removesuffix(".json").removesuffix(".svg")
    if not os.access(folder := Path(stem).parent, os.W_OK):
        raise BenchError(f"--output: {folder} is not a folder that you can write to")
    options = Options(
        drafter=drafter,
        rows=flags.parse_rows(rows),
        quantize=quantize,
        kernels=kernels,
        max_batch=concurrency,
        memory=memory,
        home=flags.parse_home(home),
    )
    engine, rules = (
        Engine(model, options),
        Rules(tokens, temperature, context_length, concurrency, repeats),
    )
    race = Race(engine, rules, remotes)
    race.run(chosen)

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    setup = {"model": model, "quantize": quantize, "drafter": engine.info.drafter, "rows": rows}
    setup |= {"kernels": engine.info.kernels, "machine": machine.describe()}
    setup["system"] = platform.platform(terse=True)
    setup |= {"versions": machine.versions(), **asdict(rules)}
    setup["peak_resident_mb"] = round(resident * (1 if sys.platform == "darwin" else 1024) / 1e6)
    modes = [report.summarise(runner, race.runners[0]) for runner in race.runners]
    result = {"format": 1, "setup": setup, "modes": modes, "audit": race.audit()}
    result["hardware"] = race.hardware()
    report.show(result)
    Path(f"{stem}.json").write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    Path(f"{stem}.svg").write_text(report.chart(result), encoding="utf-8")
    print(f"Wrote {stem}.json and {stem}.svg. To share the result, paste this:\n")
    print(report.to_paste(result))
