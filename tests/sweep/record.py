"""Has transformers build, save, load and run each case."""

import argparse
import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from .cases import FAMILIES, FULL, SLIDING, TESTED, settings, text_class, tiny_config
from .recording import FIXTURE, PROMPT, REPLY_LENGTH, Recording, write

EAGER = {"attn_implementation": "eager", "dtype": torch.float32}  # no other caps scores


def record(family, setting, changes, folder):
    """Return None if the setting makes no difference to the family's files."""
    config = tiny_config(family, changes)
    is_text = config.get_text_config() is config
    is_causal = is_text and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    if setting == "stored head":
        config = tiny_config(family, {"tie_word_embeddings": False})
    model = auto.from_config(config, **EAGER)
    if setting == "fused experts" and not any(".experts." in name for name in model.state_dict()):
        return None
    model.save_pretrained(folder, save_original_format=setting != "fused experts")
    with safe_open(folder / "model.safetensors", "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
    saved = json.loads((folder / "config.json").read_text())
    EDITS.get(setting, lambda *_: None)(family, saved, saved.get("text_config", saved))
    recording = Recording(family, setting, saved, shapes)
    recording.write_checkpoint(folder)
    answer(
        auto.from_pretrained(folder, config=AutoConfig.from_pretrained(folder), **EAGER), recording
    )
    return recording


@torch.no_grad()
def answer(model, recording):
    """Each token gets a whole pass of its own, so no cache of transformers' has a say."""

    def logprobs(tokens):
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)

    rows = logprobs(PROMPT)
    found = rows[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    for index in range(REPLY_LENGTH):
        best = (logprobs(PROMPT + recording.reply) if index else rows)[-1].max(-1)
        recording.reply.append(int(best.indices))
        found.append(float(best.values))
    recording.logprobs = [round(value, 5) for value in found]


def leave_out_defaults(family, _config, text):
    """As transformers 4 wrote a `text_config`."""
    for key, value in text_class(family)().to_dict().items():
        if key != "model_type" and text.get(key) == value:
            text.pop(key, None)


def claim_a_tied_head(_family, config, text):
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = True


def use_older_rope_keys(family, _config, text):
    rope = text.pop("rope_parameters")
    if family.startswith("gemma3"):
        text["rope_local_base_freq"] = rope[SLIDING]["rope_theta"]
    elif FULL in rope and family != "olmo3":  # the others were first released with nested keys
        text["rope_parameters"] = rope
        return
    rope = rope.get(FULL, rope)
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text["rope_scaling"] = rope | {"type": rope["rope_type"]}


EDITS = {
    "defaults left out": leave_out_defaults,
    "stored head": claim_a_tied_head,
    "older RoPE keys": use_older_rope_keys,
}


def recordings(pattern):
    for family in sorted(FAMILIES):
        for setting, changes in settings(family):
            if not re.search(pattern, f"{family}: {setting}"):
                continue
            try:
                with TemporaryDirectory() as folder:
                    yield from filter(None, [record(family, setting, changes, Path(folder))])
            except Exception as error:  # transformers does not take every setting that it lists
                print(f"{family}: {setting}: transformers fails: {str(error)[-200:]!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="without it, record the test suite's fixture")
    parser.add_argument("pattern", nargs="?", default="", help="of 'family: setting'")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    write(args.file or FIXTURE, recordings(args.pattern if args.file else TESTED))


if __name__ == "__main__":
    main()
