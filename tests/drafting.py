"""The tiny drafters in fixtures/drafters, and ways to see what one guesses."""

import json
from pathlib import Path

import mlx.core as mx
import pytest

import tiny
from quickset_engine import Request
from quickset_engine.models import Segment
from quickset_engine.speculation.budget.calibration import Calibration, sigmoid
from quickset_engine.speculation.builder import Draft
from quickset_engine.speculation.drafters import Ask
from quickset_engine.speculation.drafters.trained.lattice import LEAST
from quickset_engine.tree import Tree

FIXTURES = Path(__file__).parent / "fixtures" / "drafters"
BLOCKS = ["dflash", "dflash2", "dflash-deepspec", "lilicorr-nvfp4"]
BLOCKS += ["dspark-deepspec", "dspark-modelopt", "dspark-speculators"]
DRAFTERS = [*BLOCKS, "mtp", "mtp-experts", "eagle3", "eagle3-normed"]
STATES = ["dflash", "dflash2", "dspark-deepspec", "lilicorr-nvfp4", "mtp", "eagle3"]  # of each kind


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


TEXT, PROMPT = expected("dflash")["text"], expected("dflash")["prompt"]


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


def start(engine, prompt, **fields):
    """A sequence that has read its prompt and nothing else."""
    seq = engine.submit(Request(list(prompt), max_tokens=400, ignore_eos=True, **fields))
    while not seq.reply:
        engine.step()
    return seq


def accept(engine, seq, tokens):
    """Have the target verify the anchor and `tokens`, each behind a wrong sibling."""
    rows, parents = [seq.tokens[-1]], [-1]
    for token in tokens[:-1]:
        parents += [len(rows) - 1] * 2
        rows += [token ^ 1, token]
    seq.commit()
    engine.model.target.forward([Segment(seq.cache, Tree(tuple(rows), tuple(parents)), 1)])
    seq.pend_path = list(range(0, len(rows), 2))
    seq.tokens += tokens


def assert_as_reference(engine, drafter, name, tolerance=2e-4):
    first, *_ = rounds = expected(name)["rounds"]
    seq = start(engine, TEXT[: first["anchor"]])
    seq.tokens[-1] = TEXT[first["anchor"]]
    for facts in rounds:
        if news := TEXT[len(seq.tokens) : facts["anchor"] + 1]:
            accept(engine, seq, news)
        ours = guesses(drafter, seq, [path for path, _ in facts["guesses"]])
        chain = ()
        for path, best in facts["guesses"]:
            if tuple(path) == chain:
                assert chain in ours
                chain += (best[0][0],)
            if tuple(path) in ours:  # off the chain, a parent may be too improbable to follow
                theirs = dict(best[:1] + [pair for pair in best[1:] if pair[1] >= LEAST])
                found = dict(list(ours[tuple(path)].items())[:4])
                assert found == pytest.approx(theirs, abs=tolerance)
        assert len(chain) == expected(name)["depths"] < len(ours)
        assert drafter.breadth or chain not in guesses(drafter, seq, [*ours, chain])


def fresh_guesses(engine, drafter, seq):
    """What the drafter guesses for the same tokens if they are read in one go."""
    cold = engine.submit(Request(seq.tokens[:-1], sampling=seq.request.sampling))
    engine.scheduler.waiting.remove(cold)
    chain = Tree.chain(cold.tokens)
    engine.model.target.forward([Segment(cold.cache, chain, 1, is_prefill=True)])
    cold.pend_path, cold.tokens = list(range(len(chain))), list(seq.tokens)
    return guesses(drafter, cold)[()]


def assert_as_fresh(engine, drafter, seq):
    assert guesses(drafter, seq)[()] == pytest.approx(fresh_guesses(engine, drafter, seq), abs=1e-4)
