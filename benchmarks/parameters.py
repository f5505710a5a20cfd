"""What penalties, logprobs, a schema and a prediction do to the speed of a running server.

Usage: python benchmarks/parameters.py URL PLAIN_URL, the second one served with --drafter none.
"""

import sys
from statistics import geometric_mean
from typing import Any

import httpx

from quickset_server.bench.prompts import BUILT_IN, read_prompts

FIELDS = {"name": "string", "country": "string", "population": "integer", "known_for": "string"}
CITY = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
CITIES = {"type": "array", "items": CITY, "minItems": 4}
UNITS = ["mile", "yard", "foot", "inch", "league", "fathom", "furlong", "chain", "rod", "hand"]
FILE = "".join(
    f'def {unit}_to_metres(amount):\n    """Convert a length, given as {unit} count."""\n'
    f"    factor = FACTORS[{unit!r}]\n    return round(amount * factor, {index % 4 + 1})\n\n\n"
    for index, unit in enumerate(UNITS)
)


def speed(url: str, messages: Any, tokens: int = 128, **fields: Any) -> float:
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    body = {"messages": messages, "temperature": 0, "max_tokens": tokens} | fields
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=900)
    reply = response.raise_for_status().json()
    return float((reply["usage"]["completion_tokens"] - 1) / reply["timings"]["decode_ms"] * 1e3)


def compare(name: str, target: float, url: str, prompts: list[Any], **fields: Any) -> None:
    ratios = []
    for index, prompt in enumerate(prompts):
        order = [{}, fields] if index % 2 else [fields, {}]
        speeds = {bool(extra): speed(url, prompt, **extra) for extra in order}
        ratios.append(speeds[True] / speeds[False])
    print(f"{name}: {geometric_mean(ratios):.2f} of the speed without (target {target})")


def main(url: str, plain_url: str) -> None:
    prompts = [prompt.messages for prompt in read_prompts(BUILT_IN)]
    speed(url, "List the days of the week.", 24, logprobs=True)
    compare("penalties", 0.9, url, prompts, frequency_penalty=0.2, presence_penalty=0.2)
    compare("logprobs", 0.9, url, prompts, logprobs=True, top_logprobs=5)
    questions = [
        f"List four cities of {place} as a JSON array of objects with the keys {', '.join(FIELDS)}."
        for place in ("Europe", "Asia", "Africa", "South America", "Canada", "Australia")
    ]
    schema = {"type": "json_schema", "json_schema": {"name": "cities", "schema": CITIES}}
    compare("schema", 1, url, questions, response_format=schema)

    task = f"Rename `amount` to `length`. Reply with the whole file.\n\n```python\n{FILE}```"
    predicted = speed(url, task, 600, prediction={"type": "content", "content": FILE})
    print(f"prediction: {predicted / speed(plain_url, task, 600):.1f} times plain (target 3)")


if __name__ == "__main__":
    main(*sys.argv[1:])
