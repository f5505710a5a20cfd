"""Good, bad and abandoned requests against a server that this script starts on loopback.

Usage: python benchmarks/soak.py [MODEL [REQUESTS]]
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

PATH = "/v1/chat/completions"
TOPICS = "rain", "trains", "bread", "chess", "owls", "tides", "maps", "violins"
BAD = {"temperature": -1}, {"messages": []}, {"stop": 5}, {"max_tokens": "many"}


def one_request(client: httpx.Client, seed: int) -> str:
    rng = random.Random(seed)
    question = f"Say {rng.randrange(99)} words on {' and '.join(rng.choices(TOPICS, k=3))}."
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": rng.randint(1, 12)}
    body |= {"stream": rng.random() < 0.5, "temperature": rng.choice([0, 0.8])}
    kind = rng.choices(["good", "bad", "malformed", "abandoned"], [6, 1, 1, 2])[0]
    if kind == "malformed":
        return f"{kind} {client.post(PATH, content=rng.randbytes(50)).status_code}"
    if kind == "abandoned":
        try:
            with client.stream(
                "POST", PATH, json=body | {"max_tokens": 4000}, timeout=0.1
            ) as reply:
                return f"{kind} {reply.status_code}"
        except httpx.TimeoutException:
            return f"{kind} unanswered"
    reply = client.post(PATH, json=body | (rng.choice(BAD) if kind == "bad" else {}))
    failed = kind == "good" and '"error"' in reply.text
    return f"{kind} {'failed' if failed else reply.status_code}"


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", requests: str = "2000") -> None:
    command = [sys.executable, "-m", "quickset_server", "serve", "--model", model, "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (address := re.search(r"at (http://\S+)/v1", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.2)
            with httpx.Client(base_url=address[1], timeout=120, trust_env=False) as client:
                soak(client, int(requests))
        finally:
            server.terminate()


def soak(client: httpx.Client, requests: int) -> None:
    outcomes, part = Counter[str](), requests // 10
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, requests, part):
            outcomes.update(
                pool.map(lambda seed: one_request(client, seed), range(start, start + part))
            )
            time.sleep(0.5)
            metrics = dict(re.findall(r"(?m)^(\w+) (\S+)$", client.get("/metrics").text))
            resident = float(metrics.get("process_resident_memory_bytes", "nan")) / 1e6
            running = metrics["quickset_num_requests_running"]
            print(f"{start + part} requests: {resident:.0f} MB resident, {running} still running")
    print(dict(sorted(outcomes.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
