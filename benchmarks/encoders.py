"""Embeddings and rerank over HTTP, against sentence-transformers in its own process.

    python benchmarks/encoders.py RIVAL_PYTHON [--embedder MODEL] [--reranker MODEL] [--texts N]

RIVAL_PYTHON is an interpreter that has sentence-transformers. The texts are this project's manual.
Both sides cut what is too long. They run one after the other, and the best of three runs counts.
"""

import argparse
import base64
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import ask, serving

DOCS = Path(__file__).parent.parent / "docs"
QUERIES = ["How is memory divided?", "Which drafter is chosen?", "Does it run without a GPU?"]

Embed = Callable[[list[str]], Any]
Rerank = Callable[[str, list[str]], Any]


def measure(embed: Embed, rerank: Rerank, count: int, runs: int) -> dict[str, Any]:
    """For each workload, its items a second and its results."""
    manual = "\n\n".join(path.read_text() for path in sorted(DOCS.glob("*.md")))
    paragraphs = list(dict.fromkeys(p for p in manual.split("\n\n") if len(p) > 80))
    sentences = [s for s in re.split(r"(?<=\.)\s+", manual) if 20 < len(s) < 200]
    documents = paragraphs[: count // 4]
    workloads = {
        "embed paragraphs in one request": lambda: embed(paragraphs[:count]),
        "embed sentences in one request": lambda: embed(sentences[: 4 * count]),
        "embed sentences one at a time": lambda: [embed([s])[0] for s in sentences[:count]],
        "rerank paragraphs": lambda: [rerank(query, documents) for query in QUERIES],
    }
    embed(QUERIES), rerank(QUERIES[0], QUERIES)
    measured = {}
    for name, work in workloads.items():
        seconds = []
        for _ in range(runs):
            start = time.perf_counter()
            results = np.array(work())
            seconds.append(time.perf_counter() - start)
        items = results.size if name.startswith("rerank") else len(results)
        measured[name] = items, items / min(seconds), results.tolist()
    return measured


def rival(args: argparse.Namespace) -> dict[str, Any]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    embedder, reranker = SentenceTransformer(args.embedder), CrossEncoder(args.reranker)

    def rerank(query: str, documents: list[str]) -> Any:
        return reranker.predict([(query, document) for document in documents])

    return measure(embedder.encode, rerank, args.texts, args.runs)


def quickset(args: argparse.Namespace) -> dict[str, Any]:
    with serving(args.embedder, "--offer", args.reranker, "--truncate", seconds=600) as server:
        connection = server.connect()

        def post(path: str, **body: Any) -> Any:
            status, reply = ask(connection, path, body)
            assert status == 200, reply
            return json.loads(reply)

        def embed(texts: list[str]) -> Any:
            data = post("/v1/embeddings", input=texts, encoding_format="base64")["data"]
            return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data]

        def rerank(query: str, documents: list[str]) -> Any:
            results = post("/v1/rerank", query=query, documents=documents)["results"]
            return [r["relevance_score"] for r in sorted(results, key=lambda r: r["index"])]

        return measure(embed, rerank, args.texts, args.runs)


def agreement(name: str, ours: Any, theirs: Any) -> str:
    if name.startswith("rerank"):
        same = np.argsort(ours, kind="stable") == np.argsort(theirs, kind="stable")
        return f"{same.sum()} of {same.size} in the same place"
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return f"least cosine {(np.multiply(ours, theirs).sum(axis=1) / lengths).min():.7f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=100)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--as-rival", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rival:
        print(json.dumps(rival(args)))
        return
    theirs = json.loads(subprocess.check_output([args.python, *sys.argv, "--as-rival"]))
    print("| Work | Texts | Quickset, a second | sentence-transformers | Ratio | Agreement |")
    print("|---" * 6 + "|")
    for name, (items, speed, results) in quickset(args).items():
        _, their_speed, their_results = theirs[name]
        speeds = f"{speed:.0f} | {their_speed:.0f} | {speed / their_speed:.2f}"
        print(f"| {name} | {items} | {speeds} | {agreement(name, results, their_results)} |")


if __name__ == "__main__":
    main()
