"""Two conversations take turns, on two models that do not fit the memory together.

It counts failed requests, turns that resumed from their prefix, and memory after each switch.

Usage: python benchmarks/switches.py [SWITCHES [MODEL]]    (the rival is a copy of MODEL)
"""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from harness import CHAT, Server, serving

from quickset_engine import Options
from quickset_engine.loading import catalog
from quickset_engine.loading.plan import plan_load
from quickset_engine.options import default_home

CONTEXT = 2048
OPENING = " ".join(f"Shelf {n} holds {n * 37 % 101} jars." for n in range(30))


def converse(server: Server, names: list[str], switches: int) -> None:
    talks = {name: [{"role": "system", "content": f"You are {name}. {OPENING}"}] for name in names}
    earlier = dict.fromkeys(names, 0)  # the length of each one's last prompt
    failed, resumed, later_turns = 0, 0, 0
    active, other = [], []
    for turn in range(switches):
        name = names[turn % 2]
        talks[name].append({"role": "user", "content": f"How many jars are on shelf {turn // 2}?"})
        status, body = server.ask(CHAT, {"model": name, "messages": talks[name], "max_tokens": 8})
        if status != 200:
            failed += 1
            continue
        reply = json.loads(body)
        talks[name].append(reply["choices"][0]["message"])
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        later_turns += bool(earlier[name])
        resumed += 0 < earlier[name] <= cached
        earlier[name] = reply["usage"]["prompt_tokens"]
        active.append(server.metric('memory_bytes{kind="mlx_active"}') / 1e6)
        other.append(server.megabytes() - active[-1])

    log = server.log.read_text()
    print(f"{switches} requests, {failed} failed, {log.count('Unloading')} unloads")
    print(f"{resumed} of {later_turns} later turns found all of their last prompt in the cache")
    print(f"The conversations ended at {' and '.join(map(str, earlier.values()))} tokens")
    for what, sizes in ("MLX's active memory", active), ("Other resident memory", other):
        tens = [statistics.mean(sizes[start : start + 10]) for start in range(0, len(sizes), 10)]
        print(f"{what}, the mean of each ten switches: {', '.join(f'{s:.0f}' for s in tens)} MB")
    peak = server.metric('memory_bytes{kind="mlx_peak"}')
    print(f"MLX's peak: {peak / 1e6:.0f} of {server.metric('memory_limit_bytes') / 1e6:.0f} MB")


def main(switches: str = "50", model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    found = catalog.find(model)
    name, folder = found.name, found.path
    plan = plan_load(name, Options(drafter="lookup", context=CONTEXT)).memory
    limit = plan.peak(CONTEXT) + plan.weights // 2
    with tempfile.TemporaryDirectory() as scratch:
        rival = shutil.copytree(folder, Path(scratch, "rival"))
        (home := Path(scratch, "home")).mkdir()
        (kernels := default_home() / "kernels").mkdir(parents=True, exist_ok=True)
        (home / "kernels").symlink_to(kernels)
        flags = f"--offer={rival}", f"--memory={limit}", f"--context={CONTEXT}", f"--home={home}"
        with serving(name, *flags, "--drafter=lookup", seconds=900) as server:
            converse(server, ["rival", name], int(switches))


if __name__ == "__main__":
    main(*sys.argv[1:])
