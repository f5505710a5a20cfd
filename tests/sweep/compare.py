"""Serves each recorded checkpoint, and compares the reply with transformers'."""

import argparse
import logging
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tiny
from quickset_engine import Engine, LoadError, Options, Request
from quickset_engine.backends import load_backend
from quickset_engine.loading.loaded import LoadedModel

from .recording import PROMPT, REPLY_LENGTH, read

TOLERANCE = 0.002
MANUAL = Path(__file__).parents[2] / "docs/models.md"
TABLE = re.compile(r"^\| `model_type` \| Decoding \|.*?\n\n", re.DOTALL | re.MULTILINE)


@dataclass
class Verdict:
    error: float = 0.0  # the largest, in logprob; infinite if a token differs
    trees: bool = False
    refusal: str = ""


def judge(recording, folder, backend, home):
    recording.write_checkpoint(folder)
    tiny.write_tokenizer(folder)
    return judge_written(recording, folder, backend, home)


def judge_written(recording, folder, backend, home, **adapters):
    options = Options(drafter="lookup", rows=6, home=home, adapters=adapters)
    try:
        model = LoadedModel.load(str(folder), options, backend)
    except LoadError as error:
        return Verdict(refusal=str(error).replace(str(folder), recording.family))
    request = Request(
        PROMPT,
        max_tokens=REPLY_LENGTH,
        ignore_eos=True,
        logprobs=0,
        adapters=dict.fromkeys(adapters, 1.0),
        prompt_logprobs=True,
        prediction=[
            *recording.reply[:4],
            7,
            *recording.reply[5:],
        ],  # so that some rows are rejected
    )
    updates = list(Engine(model).generate(request))
    if updates[-1].error:
        raise updates[-1].error
    entries = [entry for update in updates for entry in (*update.prompt_logprobs, *update.logprobs)]
    errors = np.abs(np.subtract([entry.logprob for entry in entries], recording.logprobs))
    is_same = [token for update in updates for token in update.tokens] == recording.reply
    return Verdict(errors.max() if is_same else np.inf, max(u.rows for u in updates) > 1)


def table(verdicts):
    """Families that decode alike and refuse the same settings share a row."""
    groups = defaultdict(dict)
    for family, own in verdicts.items():
        served = [verdict for verdict in own.values() if not verdict.refusal]
        refused = [setting for setting, verdict in own.items() if verdict.refusal]
        refused = ", ".join(setting for setting in refused if setting != "another activation")
        decoding = "trees" if any(verdict.trees for verdict in served) else "plain"
        groups[(decoding, refused) if served else ("none", "all")][f"`{family}`"] = served
    lines = ["| `model_type` | Decoding | Settings that match | Largest error | Refused |"]
    lines.append("|---|---|---|---|---|")
    for decoding in "trees", "plain", "none":
        for key in sorted(key for key in groups if key[0] == decoding):
            errors = [verdict.error for served in groups[key].values() for verdict in served]
            worst = f"{max(errors):.0e}" if errors else ""
            cells = ", ".join(groups[key]), decoding, str(len(errors)), worst, key[1]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="what sweep.record wrote")
    parser.add_argument("pattern", nargs="?", default="", help="of 'family: setting'")
    parser.add_argument("--write", action="store_true", help="the table in docs/models.md")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    home = Options().home
    backend, verdicts, wrong = load_backend("auto", home), defaultdict(dict), 0
    for recording in read(args.file):
        if not re.search(args.pattern, recording.name):
            continue
        with TemporaryDirectory() as folder:
            verdict = judge(recording, Path(folder), backend, home)
        verdicts[recording.family][recording.setting] = verdict
        if verdict.refusal:
            print(f"refused {recording.name}: {verdict.refusal}", flush=True)
        elif not verdict.error < TOLERANCE:
            print(f"WRONG {recording.name}: off by {verdict.error:.3g}", flush=True)
            wrong += 1
    if wrong:
        sys.exit(f"{wrong} checkpoints are silently wrong")
    if args.write:
        MANUAL.write_text(TABLE.sub(table(verdicts), MANUAL.read_text()))


if __name__ == "__main__":
    main()
