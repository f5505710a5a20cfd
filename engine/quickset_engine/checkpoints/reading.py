"""Reads a config through transformers' own classes, which know its defaults and its older keys."""

import copy
import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING

Config = dict[str, Any]

# The sweep cannot compare these, so mlx-lm reads their configs as their makers published them.
UNJUDGED = {
    "bailing_hybrid",
    "kimi_linear",
    "mimo_v2_flash",
    "minimax",
    "muse_spark_text",
    "step3p5",
}
REJECTIONS = StrictDataclassError, AttributeError, LookupError, TypeError, ValueError


def text_settings(config: Config) -> Config:
    """Return the language model's settings as transformers sees them, under all their names.

    The result is empty if transformers does not know the family or rejects the config. Keys that
    the family does not declare are left out, since its code in transformers never reads them.
    """
    return copy.deepcopy(_read(json.dumps(config)))


@lru_cache(maxsize=32)
def _read(as_json: str) -> Config:
    config = json.loads(as_json)
    stated = config.get("text_config") or config
    with suppress(*REJECTIONS):
        if kind := _text_class(config.get("model_type", ""), stated):
            parsed = kind(**{key: value for key, value in stated.items() if key != "model_type"})
            declared = kind().to_dict().keys()
            settings = {key: value for key, value in parsed.to_dict().items() if key in declared}
            aliases = kind.attribute_map.items()
            return {alias: settings[key] for alias, key in aliases if key in settings} | settings
    return {}


def _text_class(family: str, text: Config) -> Any:
    known = [name for name in (text.get("model_type", ""), family) if name in CONFIG_MAPPING]
    if not known or known[0] in UNJUDGED:
        return None
    if known[0] == "mistral" and text.get("layer_types"):
        return CONFIG_MAPPING["ministral"]  # as `AutoConfig` decides
    kind: Any = CONFIG_MAPPING[known[0]]
    return type(kind().text_config) if "text_config" in kind.sub_configs else kind
