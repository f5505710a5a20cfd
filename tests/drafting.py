"""The tiny drafters in fixtures/drafters, and ways to see what one guesses."""

import json
from pathlib import Path

import mlx.core as mx

import tiny
from quickset_engine.speculation.budget.calibration import Calibration, sigmoid
from quickset_engine.speculation.builder import Draft
from quickset_engine.speculation.drafters import Ask

FIXTURES = Path(__file__).parent / "fixtures" / "drafters"
BLOCKS = ["dflash", "dflash2", "dflash-deepspec", "lilicorr-nvfp4"]
BLOCKS += ["dspark-deepspec", "dspark-modelopt", "dspark-speculators"]
DRAFTERS = [*BLOCKS, "mtp", "mtp-experts", "eagle3", "eagle3-normed"]


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def stored(name):
    """A fixture's config and tensors."""
    config = json.loads((FIXTURES / name / "config.json").read_text())
    return config, mx.load(str(FIXTURES / name / "model.safetensors"))


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    return str(folder)


def write_target(folder, family, dtype=mx.float32):
    config, tensors = stored(family)
    write(folder, config, {name: tensor.astype(dtype) for name, tensor in tensors.items()})
    tiny.write_tokenizer(folder)
    return str(folder)


def guesses(drafter, seq, paths=((),)):
    """What the drafter offers after each path that it gets to, as {token: q}, the best first."""
    seq.commit()
    drafter.catch_up(seq)
    draft = Draft(seq.tokens[-1], Calibration(), max_depth=99)
    drafter.step([Ask(seq, [draft.root])])
    found = {}
    for path in map(tuple, paths):
        node = draft.root
        for token in path:
            node = node and node.children.get(token)
        if node and drafter.breadth and not node.asked:
            drafter.step([Ask(seq, [node])])
        if node and (children := draft.children(node)):
            found[path] = {child.token: sigmoid(child.evidence) for child in children}
    return found
