"""One process against two ranks: on loopback, and in network namespaces with a delay between them.

Linux only. The delay needs root, and Debian's vde-switch and vde-wirefilter.
"""

import argparse
import hashlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx

from quickset_engine import Engine, Options, Request, distributed
from quickset_engine.distributed.link import Message
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.models import Segment
from quickset_engine.speculation.budget import Budget, Costs
from quickset_engine.speculation.planner import Planner
from quickset_engine.tree import Tree
from quickset_server.bench.prompts import BUILT_IN, read_prompts

LIMIT_S = 280  # for one set-up
PORTS = 32423, 32424
ADDRESSES = "10.213.0.1", "10.213.0.2"  # which exist only inside the namespaces

Facts = dict[str, Any]


def decode(engine: Engine, tokens: int) -> Facts:
    """The first built-in prompt of each kind but the agent's, one at a time."""
    leader = getattr(engine.model, "leader", None)
    count = ms = rounds = rows = trips = 0.0
    replies = []
    for prompt in read_prompts(BUILT_IN)[:8:2]:
        request = Request(prompt.encode(engine.tokenizer), max_tokens=tokens, ignore_eos=True)
        updates = engine.generate(request)
        first, before = next(updates), leader.trips if leader else 0
        later = list(updates)
        replies.append([token for update in [first, *later] for token in update.tokens])
        count, ms = count + tokens - 1, ms + later[-1].timings.decode_ms
        rounds, rows = rounds + len(later), rows + sum(update.rows for update in later)
        trips += leader.trips - before if leader else 0
    engine.scheduler.prefix_cache.shrink(0)
    return {"speed": count / ms * 1e3, "rows": rows / rounds, "trips": trips / rounds} | {
        "replies": replies
    }


def measure(model: LoadedModel, tokens: int) -> Facts:
    (logits,) = model.target.forward([Segment(model.target.new_cache(), Tree.branching(16), 16)])
    digest = hashlib.sha256(bytes(logits.astype(mx.float32))).hexdigest()
    no_drafter = Planner([], Budget(model.row_counts, Costs({1: 1.0})), 1, False)
    plain = decode(Engine(model, planner=no_drafter), tokens)
    return {"logits": digest, "plain": plain, "default": decode(Engine(model), tokens)}


def be_a_rank(arguments: argparse.Namespace) -> Facts:
    options = Options(home=arguments.home)
    if not distributed.is_launched():
        return measure(LoadedModel.load(arguments.model, options), arguments.tokens)
    if (link := distributed.join()).rank:
        distributed.follow(link, arguments.model, options)
        return {}
    leader = distributed.Leader(link)
    facts = measure(distributed.PipelineModel(leader, arguments.model, options), arguments.tokens)
    start = time.perf_counter()
    for _ in range(10):
        leader.trip(Message({"kind": "beat"}))
    facts["trip_ms"] = (time.perf_counter() - start) * 100
    leader.close()
    return facts


def run(hosts: Sequence[str], namespaces: Sequence[str] = ()) -> list[Facts]:
    """Each rank's facts. Only the kernels are kept from earlier runs, and no budget."""
    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        (kernels := Options().home / "kernels").mkdir(parents=True, exist_ok=True)
        Path(home, "kernels").symlink_to(kernels)
        addresses = [[f"{host}:{port}"] for host, port in zip(hosts, PORTS, strict=False)]
        (hostfile := Path(home, "hosts.json")).write_text(json.dumps(addresses))
        processes = []
        for rank in range(len(hosts)):
            inside = ["ip", "netns", "exec", namespaces[rank]] if namespaces else []
            command = [*inside, sys.executable, *sys.argv, "--home", home]
            env = os.environ | {"MLX_HOSTFILE": str(hostfile), "MLX_RANK": str(rank)}
            processes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
            stack.callback(processes[-1].kill)
        return [json.loads(process.communicate(timeout=LIMIT_S)[0]) for process in processes]


@contextmanager
def delayed(round_trip_ms: float) -> Iterator[list[str]]:
    """Two namespaces with a tap device each, and a wire between those that holds packets back."""
    names = [f"quickset-{os.getpid()}-{rank}" for rank in range(2)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        hub = f"{folder}/hub"
        programs = (
            ["vde_switch", "--hub", "--tap", "wire", "--sock", hub],
            ["wirefilter", "-v", f"{hub}:tap://wire", "-d", str(round_trip_ms / 2)],
        )
        for name, address, program in zip(names, ADDRESSES, programs, strict=True):
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
            for step in "tuntap add wire mode tap", f"addr add {address}/30 dev wire":
                subprocess.run(["ip", "-n", name, *step.split()], check=True)
            subprocess.run(["ip", "-n", name, "link", "set", "wire", "up"], check=True)
            command = ["ip", "netns", "exec", name, *program]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            time.sleep(0.5)
        yield names


def report(name: str, ranks: list[Facts], alone: Facts) -> None:
    facts = ranks[0]
    plain, default = facts["plain"], facts["default"]
    is_same = facts["logits"] == alone["logits"]
    is_same &= plain["replies"] == default["replies"] == alone["plain"]["replies"]
    peaks = ", ".join(f"{r['peak'] / 1e9:.2f} GB ({r['peak'] / alone['peak']:.2f})" for r in ranks)
    print(f"{name}: logits and replies {'identical' if is_same else 'DIFFER'}; peak {peaks}")
    for mode in "plain", "default":
        speed, rows, trips = (facts[mode][key] for key in ("speed", "rows", "trips"))
        print(
            f"  {mode:8}{speed:6.1f} tokens/s, {speed / alone[mode]['speed']:.2f} of one process's;"
            f" {rows:.1f} rows and {trips:.2f} trips a round"
        )
    trip = f"; an empty trip takes {facts['trip_ms']:.1f} ms" if ranks[1:] else ""
    print(f"  speculation gains {default['speed'] / plain['speed']:.2f}x{trip}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="of each reply")
    parser.add_argument("--round-trip", type=float, default=20, help="in ms; 0 leaves that out")
    parser.add_argument("--home", type=Path, help=argparse.SUPPRESS)
    if (arguments := parser.parse_args()).home:
        facts = be_a_rank(arguments)
        print(
            json.dumps(facts | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10})
        )
        return
    (alone,) = run(["127.0.0.1"])
    report("One process", [alone], alone)
    report("Two ranks on loopback", run(["127.0.0.1"] * 2), alone)
    if arguments.round_trip:
        with delayed(arguments.round_trip) as namespaces:
            report(f"Two ranks, {arguments.round_trip:g} ms", run(ADDRESSES, namespaces), alone)


if __name__ == "__main__":
    main()
