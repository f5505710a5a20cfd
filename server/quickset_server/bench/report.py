"""A race's figures: as plain values, as tables, as text to paste, and as a chart."""

from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from pathlib import PurePath
from statistics import geometric_mean, median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .race import RIVAL
from .runners import Result, Runner

Json = dict[str, Any]

ROWS = {
    "tokens_per_s": ("tokens/s", ".1f"),
    "ratio": ("  against off", ".2f"),
    "slowest": ("  slowest reply", ".1f"),
    "fastest": ("  fastest reply", ".1f"),
    "first_token_s": ("first token, s", ".2f"),
    "total_s": ("total time, s", ".1f"),
    "throughput": ("all tokens / total time", ".1f"),
    "tokens_per_round": ("tokens per round", ".2f"),
    "expected_per_round": ("  expected", ".2f"),
    "rows": ("rows per round", ".1f"),
    "draft_ms": ("draft, ms per round", ".1f"),
    "verify_ms": ("verify, ms per round", ".1f"),
    "peak_gb": ("peak of MLX's memory, GB", ".2f"),
}
COLOURS = "#8a8f98", "#d99a2b", "#2e8b57", "#3b76c4", "#a653b5", "#c9504a"


def summarise(runner: Runner, baseline: Runner) -> Json:
    results = runner.results
    speeds = [result.tokens_per_s for result in results]
    kinds = dict.fromkeys(result.task.prompt.kind for result in results)
    summary = {
        "name": runner.name,
        "tokens_per_s": _speed(results),
        "ratio": _speed(results) / _speed(baseline.results),
        "slowest": min(speeds),
        "fastest": max(speeds),
        "first_token_s": median(result.timings.ttft_ms for result in results) / 1e3,
        "total_s": runner.seconds,
        "throughput": sum(result.count for result in results) / runner.seconds,
        "kinds": {
            k: _speed([result for result in results if result.task.prompt.kind == k]) for k in kinds
        },
    }
    if rounds := sum(result.timings.rounds for result in results):
        summary |= {
            "tokens_per_round": sum(result.count - 1 for result in results) / rounds,
            "expected_per_round": runner.expected_tokens / rounds,
            "rows": sum(result.timings.mean_rows * result.timings.rounds for result in results)
            / rounds,
            "draft_ms": sum(result.timings.draft_ms for result in results) / rounds,
            "verify_ms": sum(result.timings.verify_ms for result in results) / rounds,
            "peak_gb": runner.peak_bytes / 1e9,
        }
    return summary | {"replies": [_details(result) for result in results]}


def _speed(results: Sequence[Result]) -> float:
    return geometric_mean(result.tokens_per_s for result in results)


def _details(result: Result) -> Json:
    sizes = {"prompt_tokens": len(result.task.tokens), "tokens": result.count}
    return (
        {"kind": result.task.prompt.kind, "tokens_per_s": result.tokens_per_s}
        | sizes
        | asdict(result.timings)
    )


def show(report: Json) -> None:
    console, modes = Console(markup=False, highlight=False, emoji=False), report["modes"]
    for name, value in report["setup"].items():
        console.print(f"{name}: {value}", soft_wrap=True)
    table = Table("", box=box.SIMPLE_HEAD)
    for mode in modes:
        table.add_column(Text(mode["name"]), justify="right", overflow="fold")  # keeps a port
    for key, (label, style) in ROWS.items():
        table.add_row(label, *(format(mode[key], style) if key in mode else "" for mode in modes))
    for kind in modes[0]["kinds"]:
        table.add_row(f"tokens/s, {_printable(kind)}", *(f"{m['kinds'][kind]:.1f}" for m in modes))
    console.print(table)
    for line in _verdict(report["audit"]):
        console.print(line, soft_wrap=True)


def to_paste(report: Json) -> str:
    """Markdown that tells a stranger how the race went. It has no prompt, path or address."""
    setup, hardware = report["setup"], report["hardware"]
    modes = [m for m in report["modes"] if "rows" in m or m["name"] == RIVAL]
    base = next((mode for mode in modes if mode["name"] == RIVAL), modes[0])
    keys = "first_token_s", "tokens_per_round", "rows", "draft_ms", "verify_ms"
    table = [["", "tokens/s", f"against {base['name']}", *(ROWS[key][0] for key in keys)]]
    table.append(["---"] * len(table[0]))
    for mode in modes:
        speeds = f"{mode['tokens_per_s']:.1f}", f"{mode['tokens_per_s'] / base['tokens_per_s']:.2f}"
        figures = (format(mode[key], ROWS[key][1]) if key in mode else "" for key in keys)
        table.append([mode["name"], *speeds, *figures])
    model, drafter = (PurePath(setup[key]).name for key in ("model", "drafter"))
    rules = "quantize", "rows", "tokens", "temperature", "context_length", "concurrency"
    facts = {
        "Machine": f"{setup['machine']}; {setup['system']}; kernels {setup['kernels']}",
        "Versions": setup["versions"],
        "Model": f"{model}, drafter {drafter}",
        "Settings": ", ".join(f"{key} {setup[key]}" for key in rules if setup[key] is not None),
        "A pass, ms by rows": ", ".join(f"{n}: {ms:.1f}" for n, ms in hardware["pass_ms"].items()),
        "Races won by kernels": ", ".join(
            f"{op} {won}/{run}" for op, (won, run) in hardware["races_won"].items()
        ),
        "Failed kernels": ", ".join(hardware["fallbacks"]),
    }
    lines = [f"- {label}: {_printable(fact)}" for label, fact in facts.items() if fact]
    lines += [f"- {line}" for line in _verdict(report["audit"])[:4]]
    return "\n".join([*lines, "", *(f"| {' | '.join(row)} |" for row in table)])


def _verdict(audit: Json) -> list[str]:
    if (difference := audit["largest_logit_difference"]) is None:
        return ["Nothing to audit: this model or drafter setting does not speculate."]
    lines = [f"Largest logit difference between one-row and tree passes: {difference:.3g}"]
    for d in audit["divergences"]:
        cause = "a near-tie" if d["margin"] <= 4 * difference and difference else "please report it"
        lines.append(
            f"{d['mode']}, prompt {d['prompt'] + 1}: differs from plain decoding at token"
            f" {d['position']}, where the two best were {d['margin']:.3g} apart: {cause}"
        )
    return lines + ["All modes wrote the same tokens."] * audit["tokens_equal"]


def chart(report: Json) -> str:
    """Tokens/s by kind of prompt, as bars in an SVG."""
    modes = report["modes"]
    groups = [("all", [mode["tokens_per_s"] for mode in modes])]
    groups += [(kind, [mode["kinds"][kind] for mode in modes]) for kind in modes[0]["kinds"]]
    scale = 440 / max(speed for _, speeds in groups for speed in speeds)
    parts, y = [_text(16, 26, f"Tokens/s, {report['setup']['model']}", 'font-weight="bold"')], 44
    for kind, speeds in groups:
        parts.append(_text(96, y + 13, kind, 'text-anchor="end"'))
        for index, (mode, speed) in enumerate(zip(modes, speeds, strict=True)):
            width, colour = speed * scale, COLOURS[index % len(COLOURS)]
            parts.append(f'<rect x="104" y="{y}" width="{width:.0f}" height="16" fill="{colour}"/>')
            parts.append(_text(round(width) + 110, y + 13, f"{speed:.1f} {mode['name']}"))
            y += 18
        y += 12
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y}" font-size="13"'
        ' font-family="sans-serif">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(_printable(text))}</text>'


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)
