"""Fits a checkpoint's tensors to mlx-lm's module, where its own `sanitize` expects other ones."""

import re
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten
from mlx_lm.models.switch_layers import SwitchGLU

from ..checkpoints.reading import Config
from ..checkpoints.tensors import EMBEDDING
from .arguments import TIED
from .families.tensors import Weights, restated
from .seam import Module

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
HEAD = re.compile(r"^(?:model\.|language_model\.)*lm_head\.(\w+)$")


class SplitEmbedding(nn.Module):  # type: ignore[misc]
    """Takes the place of the embedding in a family whose code always uses that as its head."""

    def __init__(self, table: Module) -> None:
        super().__init__()
        self.table = table
        self.lm_head = nn.Linear(*table.weight.shape[::-1], bias=False)

    def __call__(self, tokens: mx.array) -> Module:
        return self.table(tokens)

    def as_linear(self, hidden: mx.array) -> Module:
        return self.lm_head(hidden)


def fit_weights(
    model: Module,
    sanitize: Callable[[Weights], Weights],
    family: str,
    arguments: Config,
    weights: Weights,
) -> Weights:
    """Return the tensors for a model that was built from `arguments`, and adjust it to them."""
    text, is_tied = arguments.get("text_config") or arguments, arguments.get(TIED)
    head = {found[1]: name for name in weights if (found := HEAD.match(name))}
    is_split = head and not is_tied and not _head_path(model)
    aside = {part: weights.pop(name) for part, name in head.items() if is_split or is_tied}
    weights = sanitize(restated(family, model, weights))
    for path, module in model.named_modules():
        if isinstance(module, SwitchGLU):
            _gather_experts(path, len(module.down_proj.weight), weights)
    if is_split:
        _split_head(model, weights, aside)
    elif is_tied and (path := _head_path(model)):
        tensors = _parts(weights, _embedding_path(weights)) | aside
        weights |= {f"{path}.{part}": tensor for part, tensor in tensors.items()}
    _fit_biases(model, weights, text)
    if (text.get("n_group") or 1) > 1:
        _lift_choice_biases(weights)
    return weights


def _gather_experts(path: str, count: int, weights: Weights) -> None:
    """transformers saves a layer's experts one by one, or in two tensors as it keeps them."""
    block = path.rpartition(".")[0]
    mlp = block.rpartition(".")[0] + ".mlp"
    if f"{mlp}.experts.gate_up_proj" in weights:
        weights |= {f"{block}.{k}": weights.pop(f"{mlp}.{k}") for k in _parts(weights, mlp)}
    experts = f"{block}.experts"
    if f"{experts}.gate_up_proj" in weights:
        halves = mx.split(weights.pop(f"{experts}.gate_up_proj"), 2, axis=1)
        tensors = [*map(mx.contiguous, halves), weights.pop(f"{experts}.down_proj")]
    elif f"{experts}.0.gate_proj.weight" in weights:
        names = ([f"{experts}.{i}.{part}.weight" for i in range(count)] for part in PROJECTIONS)
        tensors = [mx.stack([weights.pop(name) for name in own]) for own in names]
    else:
        return
    weights |= {f"{path}.{part}.weight": t for part, t in zip(PROJECTIONS, tensors, strict=True)}


def _lift_choice_biases(weights: Weights) -> None:
    """mlx-lm shuts out a group of experts with scores of 0, so no other score may lie below that.

    The bias only ranks the experts, so a constant in it changes nothing else.
    """
    for name in [name for name in weights if name.endswith("e_score_correction_bias")]:
        bias = weights[name].astype(mx.float32)
        weights[name] = bias - mx.minimum(bias.min(), 0)


def _split_head(model: Module, weights: Weights, head: Weights) -> None:
    path = _embedding_path(weights)
    model.update_modules(
        tree_unflatten([(path, SplitEmbedding(dict(model.named_modules())[path]))])
    )
    weights |= {f"{path}.table.{k}": weights.pop(f"{path}.{k}") for k in _parts(weights, path)}
    weights |= {f"{path}.lm_head.{part}": tensor for part, tensor in head.items()}


def _fit_biases(model: Module, weights: Weights, text: Config) -> None:
    """Let the tensors say which layers have a bias, since mlx-lm often ignores the config."""
    switches = {
        value for key, value in text.items() if key.endswith("bias") and isinstance(value, bool)
    }
    for path, module in model.named_modules():
        if type(module) is not nn.Linear or f"{path}.weight" not in weights:
            continue
        if f"{path}.bias" in weights and True in switches:
            module.bias = mx.zeros(len(module.weight))
        elif f"{path}.bias" not in weights and False in switches:
            module.pop("bias", None)


def _head_path(model: Module) -> str | None:
    return next((p for p, _ in model.named_modules() if p.split(".")[-1] == "lm_head"), None)


def _embedding_path(weights: Weights) -> str:
    return min(filter(EMBEDDING.search, weights), key=len).removesuffix(".weight")


def _parts(weights: Weights, path: str) -> Weights:
    """Return the tensors below a path, by the rest of their names."""
    return {k.removeprefix(f"{path}."): v for k, v in weights.items() if k.startswith(f"{path}.")}
