"""Good, bad and abandoned requests to a tiny dense and a tiny hybrid model, with little memory.

Long replies force preemption. For one tenth of the run, no file of the server's can grow, as on a
full disk. At the end, a sample of the replies is compared with plain decoding's.

Usage: python benchmarks/soak.py [REQUESTS [FAMILY...]]    (the families share the requests)
"""

import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from harness import CHAT, Server, ask, serving, tiny_model

from quickset_engine import Engine, Options
from quickset_engine.options import default_home

Json = dict[str, Any]

CLIENTS = 8
PARTS = 10
FULL_DISK_PART = 4
SAMPLE = 300
LONG, LONG_EVERY = 560, 1000  # tokens, and requests from one pair of such replies to the next
TOPICS = "rain", "trains", "bread", "chess", "owls", "tides", "maps", "violins"
BAD = {"temperature": -1}, {"messages": []}, {"stop": 5}, {"max_tokens": "many"}
EXTRAS = (
    {"n": 3},
    {"presence_penalty": 1},
    {"stop": ["a", "red"]},
    {"logprobs": True, "top_logprobs": 2},
    {"json_schema": {"type": "array", "items": {"enum": ["red", "ok"]}}},
    {"prediction": {"type": "content", "content": "red fox ran"}},
)
EXPECTED = {"good 200", "long 200", "bad 400", "malformed 400", "abandoned"}


def make_request(seed: int) -> tuple[str, str, Json]:
    """Its kind, path and body. Prompts share their beginnings, so that caches are reused."""
    rng = random.Random(seed)
    question = f"On {' and '.join(rng.choices(TOPICS, k=2))}: {rng.randrange(99)}?"
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": rng.randint(1, 4)}
    body |= {"stream": rng.random() < 0.3, "temperature": rng.choice([0, 0.8]), "seed": seed}
    if seed % LONG_EVERY < 2:
        return "long", CHAT, body | {"max_tokens": LONG, "ignore_eos": True, "stream": False}
    kind = rng.choices(["good", "bad", "malformed", "abandoned"], [6, 2, 1, 1])[0]
    if kind == "bad":
        return kind, CHAT, body | rng.choice(BAD)
    others = {"/v1/messages": {}, "/v1/completions": {"prompt": question}}
    if rng.random() < 0.2:
        return kind, (path := rng.choice(list(others))), body | others[path]
    return kind, CHAT, body | (rng.choice(EXTRAS) if rng.random() < 0.3 else {})


def texts(reply: bytes) -> list[str]:
    return [choice["message"]["content"] for choice in json.loads(reply)["choices"]]


def send(server: Server, connection: HTTPConnection, seed: int, replies: Json) -> str:
    kind, path, body = make_request(seed)
    if kind == "malformed":
        return f"{kind} {ask(connection, path, random.Random(seed).randbytes(50))[0]}"
    if kind == "abandoned":
        leaving = server.connect()
        leaving.request("POST", path, json.dumps(body | {"max_tokens": 300}))
        time.sleep(seed % 10 / 200)
        leaving.close()
        return kind
    status, reply = ask(connection, path, body)
    if status == 200 and b'"error"' in reply:
        return f"{kind} failed in its stream"
    if status == 200 and path == CHAT and not body["stream"]:
        replies[str(seed)] = texts(reply)
    return f"{kind} {status}"


def soak(server: Server, requests: int, replies: Json) -> Counter[str]:
    def client(seeds: range) -> Counter[str]:
        connection = server.connect()
        return Counter(send(server, connection, seed, replies) for seed in seeds)

    outcomes, size = Counter[str](), requests // PARTS
    for part in range(PARTS):
        is_full = part == FULL_DISK_PART
        most = 0 if is_full else resource.RLIM_INFINITY
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY))
        seeds = range(part * size, (part + 1) * size)
        with ThreadPoolExecutor(CLIENTS) as pool:
            outcomes = sum(pool.map(client, (seeds[i::CLIENTS] for i in range(CLIENTS))), outcomes)
        time.sleep(0.5)
        left = server.metric("num_requests_running") + server.metric("num_requests_waiting")
        print(
            f"{seeds.stop} requests{' (full disk)' * is_full}: {server.megabytes():.0f} MB,"
            f" {server.metric('num_preemptions_total'):.0f} preemptions, {left:.0f} unfinished",
            flush=True,
        )
        outcomes["unfinished"] += int(left)
    return +outcomes


def tight_memory(model: str) -> int:
    """Room for two long replies as they begin, and not as they end."""
    limit = 1 << 28
    for _ in range(6):  # the working buffers shrink with the limit
        memory = Engine(model, Options(memory=limit, drafter="lookup", rows=8)).model.memory
        limit += int(2.1 * memory.needed(320)) - memory.for_caches
    return limit


def run(family: str, requests: int) -> bool:
    print(f"{family}:")
    replies: Json = {}
    with tiny_model(family, num_hidden_layers=2) as model, tempfile.TemporaryDirectory() as home:
        flags = ["--home", home, "--memory", str(tight_memory(model))]
        Path(home, "kernels").symlink_to(default_home() / "kernels")
        with serving(model, *flags, seconds=120 + requests / 10) as server:
            outcomes = soak(server, requests, replies)
            preemptions = server.metric("num_preemptions_total")
        long = [seed for seed in replies if make_request(int(seed))[0] == "long"]
        sample = {*long[:20], *random.Random(0).sample(list(replies), min(SAMPLE, len(replies)))}
        with serving(model, "--drafter", "none", "--max-batch", "1", seconds=300) as plain:
            same = sum(
                texts(plain.ask(CHAT, make_request(int(seed))[2])[1]) == replies[seed]
                for seed in sample
            )
    print(f"{dict(sorted(outcomes.items()))}\n{same} of {len(sample)} equal plain decoding's")
    return outcomes.keys() <= EXPECTED and preemptions > 0 and same == len(sample)


def main(requests: str = "2000", *families: str) -> None:
    families = families or ("llama", "qwen3_5")
    passed = [run(family, int(requests) // len(families)) for family in families]
    sys.exit(0 if all(passed) else "The soak has failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
