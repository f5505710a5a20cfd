"""Real ranks on loopback. As a program, it is one of them, and goes through a list of cases."""

import gc
import json
import os
import socket
import subprocess
import sys
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from conversations import OPEN_REPLY, drain, message
from helpers import floats, random_tree, run
from quickset_engine import Engine, Options, Request, Sampling, distributed
from quickset_engine.backends import load_backend
from quickset_engine.distributed import following
from quickset_engine.distributed.link import Message
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.models import Segment
from quickset_engine.tree import Tree


@contextmanager
def launched(folder, commands, env=None):
    """A process for each command, with its output in `log`."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in commands]
        hosts = [[f"127.0.0.1:{listener.getsockname()[1]}"] for listener in listeners]
    (hostfile := folder / "hosts.json").write_text(json.dumps(hosts))
    processes = []
    try:
        for rank, command in enumerate(commands):
            own = {"MLX_HOSTFILE": str(hostfile), "MLX_RANK": str(rank)} | (env or {})
            with (log := folder / f"rank{rank}.log").open("w") as output:
                process = subprocess.Popen(
                    command, stdout=output, stderr=output, env=os.environ | own
                )
            process.log = log
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def same_logits(split, whole):
    """Batches of random trees, with a chunk among them, and commits along random paths."""
    rng, models = np.random.default_rng(0), (split.target, whole.target)
    caches = [[model.new_cache() for _ in range(3)] for model in models]
    for _ in range(4):
        chunk = Tree.chain(rng.integers(256, size=rng.integers(1, 12)).tolist())
        trees = [random_tree(rng, int(rng.integers(1, 10))) for _ in range(2)]
        paths = [*(tree.path(int(rng.integers(len(tree)))) for tree in trees), range(len(chunk))]
        results, trips = [], split.leader.trips
        for model, own in zip(models, caches, strict=True):
            segments = [Segment(c, tree, len(tree)) for c, tree in zip(own, trees, strict=False)]
            logits = model.forward([*segments, Segment(own[2], chunk, 1, is_prefill=True)])
            results.append(np.concatenate(list(map(floats, logits))))
            for cache, path in zip(own, paths, strict=True):
                cache.commit(path)
        assert np.array_equal(*results)
        assert split.leader.trips == trips + 1


def same_guesses(split, whole):
    """The drafter's inputs are right if every tree is, also after resuming from a cached prefix."""
    traces = []
    for engine in Engine(split), Engine(whole):
        del engine.planner.drafters[0]  # lookup
        prompts = [message(0) + message(last) + OPEN_REPLY for last in (1, 2)]
        requests = [
            Request(prompt, max_tokens=8, ignore_eos=True, trace=True) for prompt in prompts
        ]
        updates = [update for request in requests for update in engine.generate(request)]
        traces.append([(update.tokens, update.trace) for update in updates])
        assert updates[-1].cached_tokens
        assert max(update.rows for update in updates) > 1
    assert traces[0] == traces[1]


def same_replies(split, whole):
    """Submit, cancel, evict, preempt and resume in any order."""
    rng, engine, cold, seqs = np.random.default_rng(1), Engine(split), Engine(whole), []
    scheduler, memory = engine.scheduler, split.memory
    room = memory.for_caches
    for _ in range(90):
        action = rng.choice(
            ["submit", "cancel", "evict", "squeeze", "step"], p=np.r_[5, 1, 1, 3, 20] / 30
        )
        if action == "submit":
            earlier = seqs[rng.integers(len(seqs))].tokens[:300] if seqs else []
            kept = earlier if rng.random() < 0.5 else earlier[: rng.integers(len(earlier) + 1)]
            prompt = kept + message(rng.integers(4), rng.integers(1, 90)) + OPEN_REPLY
            sampling = Sampling(temperature=0.8, seed=len(seqs))
            shares = {"scope": str(len(seqs) % 2), "opening": 20}
            seqs.append(engine.submit(Request(prompt, sampling=sampling, max_tokens=12, **shares)))
        elif action == "cancel" and seqs:
            engine.cancel(rng.choice(seqs[-4:]))
        elif action == "evict":
            scheduler.prefix_cache.shrink(scheduler.prefix_cache.nbytes // 3)
        else:
            scheduler.limit, trips = 1 if action == "squeeze" else room, split.leader.trips
            engine.step()
            assert split.leader.trips <= trips + 1
    scheduler.limit = room
    drain(engine)
    assert scheduler.preemptions
    assert sum(seq.cached_tokens > 0 for seq in seqs) > 2
    for seq in seqs:
        cold.scheduler.prefix_cache.shrink(0)
        expected = run(cold, seq.request.prompt, sampling=seq.request.sampling, max_tokens=12)[0]
        assert seq.reply == (
            expected[: len(seq.reply)] if seq.finish_reason == "abort" else expected
        )
    scheduler.prefix_cache.shrink(0)


def lead(leader, backend, check, model, options):
    """What went wrong, if anything."""
    try:
        split = distributed.PipelineModel(leader, model, options, backend)
        globals()[check](split, LoadedModel.load(model, options, backend))
        gc.collect()
        split.time_pass(1)  # which takes along the last commands
    except Exception:
        return traceback.format_exc()
    finally:
        left = leader.trip(Message({"kind": "stop", "left": []})).fields["left"]
    return f"caches and blocks left: {left}" if check == "same_replies" and max(left) > 1 else None


def main(cases, home):
    link, backend, outcomes = distributed.join(), load_backend("auto", home), {}
    following.load_backend = lambda *_: backend
    for name, (check, model, fields) in json.loads(cases.read_text()).items():
        options = Options(home=home, **fields)
        if not link.rank:
            outcomes[name] = lead(distributed.Leader(link), backend, check, model, options)
            cases.with_name("outcomes.json").write_text(json.dumps(outcomes))
            continue
        last = (rank := following.Rank(link, model, options)).run()
        held = rank.follower and len(rank.follower.caches) + len(rank.follower.stored)
        last.fields["left"].append(held or 0)
        link.send(last)
    if link.rank:
        distributed.follow(link, model, options)
    else:
        distributed.Leader(link).close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
