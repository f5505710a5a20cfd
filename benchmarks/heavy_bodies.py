"""What one heavy body, within or past the limits, does to /health and to a running stream.

The model is tiny, with a context of 262,144 tokens. Each body meets a server of its own.

Usage: python benchmarks/heavy_bodies.py [WORD]    (only the bodies whose name has WORD in it)
"""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from harness import CHAT, Server, ask, serving, tiny_model

MIB = 1 << 20
HELLO = [{"role": "user", "content": "Hello"}]
PROSE = "The ferry leaves at nine, or later. "


def calls(messages: int, each: int, arguments: str = "{}") -> dict[str, Any]:
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call] * each}] * messages}


def chat(**fields: Any) -> tuple[str, dict[str, Any]]:
    return CHAT, {"messages": HELLO, "max_tokens": 1} | fields


def bodies() -> Iterator[tuple[str, tuple[str, Any]]]:
    yield "600 messages of 512 calls", chat(**calls(600, 512))
    yield "64 messages of 512 calls", chat(**calls(64, 512))
    yield "5M objects in arguments", chat(**calls(1, 1, f'{{"a":[{"{}," * 5_000_000}0]}}'))
    yield "10,000 messages", chat(messages=[{"role": "user", "content": PROSE * 40}] * 10_000)
    yield "249,000 fields", chat(**{f"field{index}": index for index in range(249_000)})
    yield (
        "1.4M faults",
        ("/v1/messages", {"messages": [{"role": "user", "content": [7] * 1_400_000}]}),
    )
    yield "15 MiB prompt", ("/v1/completions", {"prompt": PROSE * (15 * MIB // len(PROSE))})
    yield "3 MiB message", chat(messages=[{"role": "user", "content": "é日本 " * (MIB // 3)}])
    yield "128 long prompts", ("/v1/completions", {"prompt": [PROSE * 3000] * 128})
    yield "1.4M token ids", ("/v1/completions", {"prompt": [257] * 1_400_000})
    yield "2M lone surrogates", (CHAT, b'{"messages": "%s"}' % (b"\\ud83d" * 2_000_000))
    yield "8M escapes", chat(messages=[{"role": "user", "content": "\\" * 8_000_000}])
    yield "6 MiB regex", chat(json_schema={"type": "string", "pattern": "[ab]?" * (6 * MIB // 5)})
    yield "5,000 optional parts", chat(json_schema={"pattern": "^" + "a?" * 4990}, n=4)
    yield "n=128, 20 logprobs", chat(n=128, max_tokens=32, logprobs=True, top_logprobs=20)
    yield "detokenize 1M", ("/detokenize", {"tokens": [257] * MIB})
    yield "17 MiB", (CHAT, b" " * (17 * MIB))


class Gaps(threading.Thread):
    """The longest time that any call of `work` takes."""

    def __init__(self, work: Callable[[], object], pause: float = 0) -> None:
        super().__init__(daemon=True)
        self.work, self.pause, self.longest, self.is_on = work, pause, 0.0, True
        self.start()

    def run(self) -> None:
        while self.is_on:
            start = time.perf_counter()
            self.work()
            self.longest = max(self.longest, time.perf_counter() - start)
            time.sleep(self.pause)

    def stop(self) -> float:
        self.is_on = False
        self.join()
        return self.longest


def measure(server: Server, path: str, body: bytes) -> str:
    streaming, probing = server.connect(), server.connect()
    endless = {"prompt": "a", "max_tokens": 200_000, "stream": True, "logit_bias": {"257": 100}}
    streaming.request("POST", "/v1/completions", json.dumps(endless))
    events = (line for line in streaming.getresponse() if line.startswith(b"data"))
    next(events)
    server.reset_peak()
    before, start = server.megabytes(), time.perf_counter()
    health, stream = Gaps(lambda: ask(probing, "/health"), 0.02), Gaps(lambda: next(events))
    status, _ = server.ask(path, body)
    took, grew = time.perf_counter() - start, server.megabytes("VmHWM") - before
    return f"{status} | {took:.2f} | {grew:.0f} | {health.stop():.2f} | {stream.stop():.2f}"


def main(word: str = "") -> None:
    print("| Body | Status | Answer, s | Memory, MB | /health, s | Stream's pause, s |")
    print("|---|---|---|---|---|---|")
    with tiny_model(max_position_embeddings=262_144) as model:
        for name, (path, body) in bodies():
            if word in name:
                data = body if isinstance(body, bytes) else json.dumps(body).encode()
                with serving(model, "--drafter", "none", seconds=120) as server:
                    print(f"| {name} | {measure(server, path, data)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
