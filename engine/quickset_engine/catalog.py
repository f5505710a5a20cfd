"""Models that are known to draft well for others."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

# By base model, so that any copy or quantisation that keeps the name finds its drafter.
PAIRS = {"SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def drafter_for(model: str) -> str | None:
    return next((draft for base, draft in PAIRS.items() if base.lower() in model.lower()), None)
