"""EAGLE-3: a decoder layer over three of the target's hidden states, run once for each level."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama, qwen3

from ....backends import Backend
from ....models.passes import Pass
from ....models.tree_model import TreeModel
from ..interface import Ask
from . import weights
from .backbone import rope_for
from .config import Json, Settings
from .levels import LevelDrafter
from .offers import offer_best
from .weights import Tensors

FAMILIES = {"llama": llama, "qwen3": qwen3}
NAMES = {r"^model\.": "", r"^midlayer\.": "layers.0."}  # from the publishers' to ours
UNUSED = "t2d", "verifier_"  # d2t's inverse, and what only training reads


def is_eagle(config: Json) -> bool:
    """The first release calls itself a plain Llama, and shows only by its reduced head."""
    if kind := config.get("speculators_model_type"):
        return bool(kind == "eagle3")
    is_named = any("eagle3" in name.lower() for name in config.get("architectures") or ())
    return is_named or ("draft_vocab_size" in config and not Settings(config).get("block_size"))


@dataclass(frozen=True)
class EagleConfig:
    settings: Settings
    family: str
    aux_layers: tuple[int, ...]  # as `Subscriber` numbers them
    windows: tuple[int | None, ...]

    @classmethod
    def read(cls, config: Json, target_layers: int) -> "EagleConfig":
        nested = config.get("eagle_config") or {}
        settings = Settings({**config, **nested})
        family = (config.get("transformer_layer_config") or config).get("model_type", "llama")
        if family not in FAMILIES or settings.get("hidden_act", default="silu") != "silu":
            raise ValueError(f"its layers are not Llama's or Qwen3's, but those of {family}")
        settings.values.setdefault("rope_theta", 10000.0)
        # Under eagle_config the same key counts the layers' outputs from 0.
        aux_layers = nested.get("eagle_aux_hidden_state_layer_ids") or settings.aux_layers
        types = settings.get("layer_types") or [""] * settings.number("num_hidden_layers")
        return cls(
            settings,
            family,
            tuple(aux_layers or (1, target_layers // 2 - 1, target_layers - 4)),
            tuple(settings.get("sliding_window") if "sliding" in name else None for name in types),
        )


class Eagle(nn.Module):
    """Its first layer attends over a token's embedding joined to the state that predicted it."""

    def __init__(self, config: EagleConfig, published: Tensors) -> None:
        super().__init__()
        self._config, settings = config, config.settings
        width, heads = settings.number("hidden_size"), settings.number("num_attention_heads")
        eps, vocab = settings.get("rms_norm_eps", default=1e-6), settings.number("vocab_size")
        dim = settings.get("head_dim", default=width // heads)
        usual = {"num_key_value_heads": heads, "head_dim": dim, "rms_norm_eps": eps}
        usual |= {"max_position_embeddings": 2048, "tie_word_embeddings": False}
        family, norm = FAMILIES[config.family], partial(nn.RMSNorm, eps=eps)
        args = family.ModelArgs.from_dict(usual | settings.values | {"model_type": config.family})
        self.layers = [family.TransformerBlock(args) for _ in config.windows]
        for layer in self.layers:
            layer.self_attn.rope = rope_for(settings, dim)
        first, self.norm = self.layers[0], norm(width)
        first.hidden_norm = norm(width)
        for name in "q_proj", "k_proj", "v_proj":
            narrow = first.self_attn[name]
            first.self_attn[name] = nn.Linear(2 * width, len(narrow.weight), "bias" in narrow)
        self.fc = nn.Linear(len(config.aux_layers) * width, width, bias=False)
        if settings.get("norm_before_fc"):
            self.input_norm = norm(len(config.aux_layers) * width)
        if settings.get("fc_norm"):
            self.fc_norm = [norm(width) for _ in config.aux_layers]
        if "embed_tokens.weight" in published:
            self.embed_tokens = nn.Embedding(vocab, width)
        draft_vocab = settings.get("draft_vocab_size", default=vocab)
        if "lm_head.weight" in published or draft_vocab != vocab:
            self.lm_head = nn.Linear(width, draft_vocab, bias=False)
        if "d2t" in published or draft_vocab != vocab:
            self.d2t = mx.zeros(draft_vocab, mx.int32)

    def fold(self, aux_states: mx.array) -> mx.array:
        if "input_norm" in self:
            aux_states = self.input_norm(aux_states)
        if "fc_norm" in self:
            parts = zip(self.fc_norm, mx.split(aux_states, len(self.fc_norm), axis=-1), strict=True)
            aux_states = mx.concatenate([norm(part) for norm, part in parts], axis=-1)
        hidden: mx.array = self.fc(aux_states)
        return hidden

    def __call__(self, embeddings: mx.array, hidden: mx.array, current: Pass) -> mx.array:
        settings, views, (first, *others) = self._config.settings, current.views(), self.layers
        masks = [
            view.make_mask(hidden.shape[1], window_size=window)
            for view, window in zip(views, self._config.windows, strict=True)
        ]
        normed = first.hidden_norm(hidden)
        joined = mx.concatenate([first.input_layernorm(embeddings), normed], axis=-1)
        x: mx.array = normed if settings.get("norm_before_residual") else hidden
        x = x + first.self_attn(joined, masks[0], views[0])
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer, mask, view in zip(others, masks[1:], views[1:], strict=True):
            x = layer(x, mask, view)
        return self.norm(x) if settings.get("norm_output") else x


def build(config: EagleConfig, published: Tensors) -> tuple[Eagle, Tensors]:
    """An empty module for a checkpoint, and the checkpoint's tensors under the module's names."""
    named = weights.renamed(published, NAMES)
    tensors = {name: tensor for name, tensor in named.items() if not name.startswith(UNUSED)}
    return Eagle(config, tensors), tensors


class EagleDrafter(LevelDrafter):
    name = "eagle3"

    def __init__(
        self,
        config: EagleConfig,
        published: Tensors,
        target: TreeModel,
        backend: Backend,
        bits: int | None = None,
    ) -> None:
        self.aux_layers = config.aux_layers
        self._settings, self._target, self._backend = config.settings, target, backend
        self._target_dtype = target.embed(mx.array([0])).dtype
        self._dtype = weights.dtype_beside(self._target_dtype)
        self._module, tensors = build(config, published)
        published.clear()
        weights.install(self._module, tensors, self._dtype, backend, bits)
        self._tokens = None
        if "d2t" in self._module:
            self._tokens = weights.tokens_of(self._module.d2t, self._settings.number("vocab_size"))
        width = len(self.aux_layers) * self._settings.number("hidden_size")
        super().__init__(config.windows, width, self._dtype, needs_newest=True)

    def _fold(self, aux_states: mx.array) -> mx.array:
        return self._module.fold(aux_states)

    def _forward(self, hidden: mx.array, current: Pass) -> mx.array:
        embeddings = self._module.get("embed_tokens", self._target.embed)(current.tokens)
        return self._module(embeddings.astype(self._dtype), hidden, current)

    def _offer(self, asks: Sequence[Ask], outputs: mx.array) -> None:
        normed = outputs if self._settings.get("norm_output") else self._module.norm(outputs)
        if "lm_head" in self._module:
            logits = self._module.lm_head(normed)
        else:
            logits = self._target.head(normed.astype(self._target_dtype))
        offer_best(self.name, asks, logits, self._backend, self._tokens)
