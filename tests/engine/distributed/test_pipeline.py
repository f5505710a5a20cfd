"""Three real processes, against one. The checks themselves are in `ranks`, as rank 0 runs them."""

import json
import sys

import pytest

import ranks
from drafting import FIXTURES, write_target

pytestmark = pytest.mark.cpu_kernels

DEEP = {"num_hidden_layers": 4}
# The check, the family, changes to its config, and options.
CASES = {
    "dense logits": ("same_logits", "llama", DEEP, {"quantize": 8, "kv_bits": 8}),
    "hybrid logits": ("same_logits", "nemotron_h", {}, {}),
    "dense replies": ("same_replies", "gemma3_text", DEEP, {}),
    "hybrid replies": ("same_replies", "qwen3_5", {}, {}),
    "trained drafter": ("same_guesses", None, {}, {"drafter": str(FIXTURES / "dflash")}),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, checkpoint, home, best_backend):
    folder, cases = tmp_path_factory.mktemp("ring"), {}
    for name, (check, family, changes, options) in CASES.items():
        model = checkpoint(family, **changes) if family else write_target(folder / name, "qwen3")
        cases[name] = check, model, {"drafter": "lookup", "rows": 6} | options
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, ranks.__file__, folder / "cases.json", home]
    with ranks.launched(folder, [command] * 3) as processes:
        statuses = [process.wait(280) for process in processes]
        assert statuses == [0, 0, 0], [process.log.read_text() for process in processes]
    return json.loads((folder / "outcomes.json").read_text())


def test_three_ranks_do_what_one_process_does(outcomes):
    """One test, so that the ranks start once however the suite is shared out."""
    assert outcomes == dict.fromkeys(CASES)
