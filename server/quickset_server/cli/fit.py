"""`quickset fit`."""

import json
from typing import Annotated, Literal

import typer

from quickset_engine.api import (
    LoadPlan,
    Memory,
    Options,
    catalog,
    distributed,
    machine,
    planned_traits,
    size_text,
)

from . import options as flags

MAX_RANKS = 64

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help=flags.MODEL_HELP, envvar="QUICKSET_MODEL")
]
BackendName = Annotated[
    Literal["metal", "cpu"] | None,
    flags.option("backend", "Plan for a Mac's GPU or for a CPU.", show_default="this machine's"),
]
Ranks = Annotated[
    str | None,
    flags.option(
        "ranks",
        "Split the model between so many machines, or between machines with these memories.",
        metavar="N|SIZE,SIZE",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, with sizes in bytes.")]


def fit(
    model: Model = catalog.DEFAULT_MODEL,
    drafter: flags.Drafter = "auto",
    quantize: flags.Quantize = None,
    kv_bits: flags.KvBits = None,
    memory: flags.Memory = None,
    backend: BackendName = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
) -> None:
    """Show how much context fits beside a model, from its config alone."""
    options = Options(drafter=drafter, quantize=quantize, kv_bits=kv_bits, memory=memory)
    checkpoint, limits = catalog.find(model, config_only=True), _limits(ranks or "1", memory)
    alone = LoadPlan.alone(checkpoint, options, planned_traits(backend))
    whole = (distributed.PipelinePlan.of(alone, limits) if limits else alone).with_drafter()
    name, bits, plan = whole.drafter.name, whole.drafter.bits, whole.memory
    split: list[tuple[range, Memory]] = []
    if isinstance(plan, distributed.PipelineMemory):
        split += zip(plan.split, plan.ranks, strict=True)
    each = [_sizes(rank) for _, rank in split] or [_sizes(plan)]
    sizes = {kind: sum(rank[kind] for rank in each) for kind in each[0]}
    if as_json:
        facts = {"model": checkpoint.name, "drafter": name, "drafter_bits": bits, **sizes}
        fits = {"context": plan.capacity, "model_context": plan.context, "fits": plan.capacity > 0}
        shares = [{"layers": list(layers), **_sizes(rank)} for layers, rank in split]
        typer.echo(json.dumps(facts | fits | ({"ranks": shares} if split else {})))
    else:
        lines = {"model": checkpoint.name, "drafter": f"{name}, at {bits} bits" if bits else name}
        lines |= {kind: size_text(nbytes) for kind, nbytes in sizes.items()}
        lines["context"] = f"{plan.capacity} tokens, of the model's {plan.context}"
        for index, (layers, rank) in enumerate(split):
            parts = (f"{kind} {size_text(nbytes)}" for kind, nbytes in _sizes(rank).items())
            lines[f"rank {index}"] = f"layers {layers[0]} to {layers[-1]}: {', '.join(parts)}"
        typer.echo("\n".join(f"{kind:9}{text}" for kind, text in lines.items()))
    plan.require_room()


def _sizes(plan: Memory) -> dict[str, int]:
    return {
        "memory": plan.limit,
        "weights": plan.weights,
        "working": plan.working(plan.capacity) + plan.buffer_cache,
        "caches": max(0, plan.for_caches),
    }


def _limits(text: str, memory: int | None) -> list[int]:
    """Each rank's memory. Nothing, for one machine."""
    if text.strip().isdecimal() and 1 <= int(text) <= MAX_RANKS:
        return [memory or machine.safe_memory()] * int(text) if int(text) > 1 else []
    if "," not in text or memory:
        cause = f"give a count up to {MAX_RANKS}, or without --memory sizes such as 48GB,24GB"
        raise typer.BadParameter(cause, param_hint="--ranks")
    return [flags.parse_size(size.strip()) for size in text.split(",")]
