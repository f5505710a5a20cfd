"""`quickset fit`."""

import json
from typing import Annotated, Literal

import typer

from quickset_engine import Options
from quickset_engine.backends import planned_traits
from quickset_engine.models.catalog import DEFAULT_MODEL
from quickset_engine.scheduling.fit import Fit, open_checkpoint
from quickset_engine.scheduling.memory import size_text

from . import options as flags

Model = Annotated[str, typer.Argument(help="A repository or folder.", envvar="QUICKSET_MODEL")]
BackendName = Annotated[
    Literal["metal", "cpu"] | None,
    flags.option("backend", "Plan for a Mac's GPU or for a CPU.", show_default="this machine's"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, with sizes in bytes.")]


def fit(
    model: Model = DEFAULT_MODEL,
    drafter: flags.Drafter = "auto",
    quantize: flags.Quantize = None,
    kv_bits: flags.KvBits = None,
    memory: flags.Memory = None,
    backend: BackendName = None,
    as_json: AsJson = False,
) -> None:
    """Show how much context fits beside a model, without fetching or reading its weights."""
    options = Options(drafter=drafter, quantize=quantize, kv_bits=kv_bits, memory=memory)
    checkpoint = open_checkpoint(model, options, config_only=True)
    found = Fit(checkpoint, options, planned_traits(backend))
    name, bits, plan = next(found.choices()) if found.takes_trees else found.plain
    sizes = {
        "memory": plan.limit,
        "weights": plan.weights,
        "working": plan.working(plan.capacity) + plan.buffer_cache,
        "caches": max(0, plan.for_caches),
    }
    if as_json:
        facts = {"model": checkpoint.name, "drafter": name, "drafter_bits": bits, **sizes}
        fits = {"context": plan.capacity, "model_context": plan.context, "fits": plan.capacity > 0}
        typer.echo(json.dumps(facts | fits))
    else:
        lines = {"model": checkpoint.name, "drafter": f"{name}, at {bits} bits" if bits else name}
        lines |= {kind: size_text(nbytes) for kind, nbytes in sizes.items()}
        lines["context"] = f"{plan.capacity} tokens, of the model's {plan.context}"
        typer.echo("\n".join(f"{kind:9}{text}" for kind, text in lines.items()))
    plan.require_room()
