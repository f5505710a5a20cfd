"""Reads a block drafter's config.json, in any of the dialects that its publishers write."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Json = Mapping[str, Any]

KINDS = ("dflash", "dflash2", "dspark", "lilicorr")
# Each key for the auxiliary layers, and the number that it gives to the first layer's output.
AUX_KEYS = {
    "target_layer_ids": 0,
    "aux_hidden_state_layer_ids": 1,
    "eagle_aux_hidden_state_layer_ids": 1,
}
OTHER_BACKBONES = re.compile("gemma|deepseek|qwen35dspark", re.IGNORECASE)


class Settings:
    """One view of the places in which a key may be. A null counts as absent."""

    def __init__(self, config: Json) -> None:
        sections = (
            config.get(name) or {} for name in ("dflash_config", "transformer_layer_config")
        )
        nested, backbone = sections
        self.values = {
            key: value
            for section in (backbone, config, nested)
            for key, value in section.items()
            if value is not None
        }

    def get(self, *keys: str, default: Any = None) -> Any:
        """The value of the first of these keys that has one."""
        return next((self.values[key] for key in keys if key in self.values), default)

    def number(self, key: str, least: float = 1) -> Any:
        value = self.get(key)
        if type(value) not in (int, float) or value < least:
            raise ValueError(f"its config needs a number of {least} or more as {key}, not {value}")
        return value

    @property
    def aux_layers(self) -> tuple[int, ...]:
        key = next((key for key in AUX_KEYS if self.get(key)), None)
        return tuple(layer - AUX_KEYS[key] for layer in self.values[key]) if key else ()


@dataclass(frozen=True)
class Reach:
    """Which keys the block's rows see in one layer."""

    window: int | None
    is_causal: bool  # within the block


@dataclass(frozen=True)
class BlockConfig:
    """What the dialects disagree on. `settings` has the rest."""

    settings: Settings
    kind: str
    aux_layers: tuple[int, ...]  # as `Subscriber` numbers them
    block_size: int
    depths: int  # how many of the block's last slots predict
    layers: tuple[Reach, ...]
    width: int
    vocab: int
    draft_vocab: int
    eps: float

    @classmethod
    def read(cls, config: Json) -> "BlockConfig":
        settings = Settings(config)
        _refuse_strangers(settings)
        kind, size = _kind(settings), settings.number("block_size", 2)
        vocab = settings.number("vocab_size")
        draft_vocab = settings.get("draft_vocab_size", default=vocab)
        if kind in ("dflash2", "lilicorr") and draft_vocab != vocab:
            raise ValueError(f"{kind} needs the whole vocabulary, not {draft_vocab} of {vocab}")
        if settings.number("mask_token_id", 0) >= vocab:
            raise ValueError("its mask_token_id is not in its vocabulary")
        return cls(
            settings,
            kind,
            settings.aux_layers,
            size,
            depths=size if _anchor_predicts(settings, kind) else size - 1,
            layers=_layers(settings, kind),
            width=settings.number("hidden_size"),
            vocab=vocab,
            draft_vocab=draft_vocab,
            eps=settings.get("rms_norm_eps", default=1e-6),
        )


def _refuse_strangers(settings: Settings) -> None:
    for key, known in (
        ("projector_type", KINDS),
        ("speculators_model_type", KINDS),
        ("markov_head_type", ("vanilla", "gated")),  # "rnn" depends on the whole path
        ("hidden_act", ("silu",)),
    ):
        if (value := settings.get(key)) and value.lower() not in known:
            raise ValueError(f"its {key} is {value!r}, and Quickset runs {', '.join(known)}")
    for name in *settings.get("architectures", default=()), settings.get("model_type", default=""):
        if OTHER_BACKBONES.search(name):
            raise ValueError(f"its layers are not Qwen3's, but those of {name}")


def _kind(settings: Settings) -> str:
    """By the keys of the head, since one architecture's name is used for several kinds."""
    if any(key.startswith("lilicorr_") and value for key, value in settings.values.items()):
        return "lilicorr"
    if settings.get("selector_rank"):
        return "dflash2"
    return "dspark" if settings.get("markov_rank") else "dflash"


def _anchor_predicts(settings: Settings, kind: str) -> bool:
    """Whether slot j predicts the token after its own position, or the one at it."""
    if kind == "lilicorr":
        return False
    if (flag := settings.get("sample_from_anchor", "shift_label")) is not None:
        return bool(flag)
    if (flag := settings.get("dspark_bonus_anchor")) is not None:
        return not flag
    if methods := settings.get("speculators_config", default={}).get("proposal_methods"):
        return bool(methods[0].get("speculative_tokens") == settings.get("block_size"))
    # DeepSpec's DFlash is its DSpark without the Markov head.
    names = settings.get("architectures", default=())
    return kind == "dspark" or any("DSpark" in name for name in names)


def _layers(settings: Settings, kind: str) -> tuple[Reach, ...]:
    count = settings.number("num_hidden_layers")
    types = settings.get("layer_types", default=["full_attention"] * count)
    if len(types) != count or set(types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"its layer_types are not {count} of full or sliding attention")
    sliding = [name == "sliding_attention" for name in types]
    if settings.get("use_swa") and not any(sliding):
        sliding = [True] * count
    key = "swa_window_size" if settings.get("swa_window_size") else "sliding_window"
    window = settings.number(key, settings.number("block_size")) if any(sliding) else None
    return tuple(
        Reach(window if slides else None, _is_causal(settings, kind, slides)) for slides in sliding
    )


def _is_causal(settings: Settings, kind: str, slides: bool) -> bool:
    if (flag := settings.get("is_causal", "causal", "dflash_query_causal")) is not None:
        return bool(flag)
    usual = kind == "dflash2" and bool(settings.get("speculators_model_type"))
    return slides and not settings.get("sliding_window_non_causal", default=usual)
