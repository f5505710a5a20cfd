"""LoRA adapters as PEFT has saved them, by `sweep.adapt`."""

import gzip
import json

import tiny
from sweep.recording import ADAPTATIONS, Recording, write_adapter

ADAPTED = json.loads(gzip.decompress(ADAPTATIONS.read_bytes()))


def write_base(folder, case="all layers"):
    Recording(**ADAPTED[case]["recording"]).write_checkpoint(folder)
    tiny.write_tokenizer(folder)
    return str(folder)


def write_peft(folder, case="all layers", keep="", shapes=None, **changes):
    """Its weights depend on the folder's name, unless that is "adapter"."""
    own = {name: shape for name, shape in ADAPTED[case]["shapes"].items() if keep in name}
    salt = "" if folder.name == "adapter" else folder.name
    return write_adapter(folder, ADAPTED[case]["config"] | changes, own | (shapes or {}), salt)


def together(engine, requests):
    """Run requests in one batch, and return each one's tokens with their logprobs."""
    replies = {engine.submit(request): [] for request in requests}
    while not all(seq.finish_reason for seq in replies):
        for seq, update in engine.step():
            assert not update.error
            replies[seq] += [(entry.token, entry.logprob) for entry in update.logprobs]
    return list(replies.values())
