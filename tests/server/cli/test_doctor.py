"""`quickset doctor`, on a machine that works and on one that does not."""

import re
import subprocess
from importlib.metadata import version

import mlx.core as mx
import pytest
from typer.testing import CliRunner

from quickset_engine.backends import checks
from quickset_engine.cache.kv import KeyValues
from quickset_engine.measure import diagnostics
from quickset_engine.models import load
from quickset_server.cli import app
from servers import QUICKSET


@pytest.fixture
def doctor(home, monkeypatch):
    monkeypatch.setattr(diagnostics, "ROW_COUNTS", (1, 8))

    def run(*flags, home=home):
        result = CliRunner().invoke(app, ["doctor", "--home", str(home), *map(str, flags)])
        assert isinstance(result.exception, SystemExit | None), result.exception
        return result.exit_code, result.stdout

    return run


def failures(report):
    return re.findall(r"(?m)^  FAILED (.*)", report)


def test_the_whole_report(home, checkpoint, best_backend):
    command = [*QUICKSET, "doctor", "--home", home, "--model", checkpoint("qwen3_5")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = done.stdout
    for fact in "chip: ", "memory: ", f"mlx {version('mlx')}", best_backend.name, "family: qwen3_5":
        assert fact in report
    for op in "attention", "convolve", "recur", "fold":
        assert re.search(rf"{op} \(.*\): ok\n +\d+ rows?\b.* ms, reference +[\d.]+ ms", report)
    assert report.count("the same 24 tokens") == 2
    counts = re.findall(r"(\d+) rows? +[\d.]+ ms +[\d.]+x", report)
    assert tuple(map(int, counts)) == diagnostics.ROW_COUNTS
    assert report.endswith("All checks passed.\n")


def test_without_a_model_none_is_loaded(doctor):
    code, report = doctor("--kernels", "reference")
    assert code == 0
    assert "back end: reference" in report
    assert "No model was checked" in report


@pytest.mark.cpu_kernels
def test_without_a_compiler_the_model_is_still_checked(doctor, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    code, report = doctor("--model", checkpoint(), home=tmp_path)
    (failure,) = failures(report)
    assert code == 1
    assert "no-such-compiler" in failure
    assert "the same 24 tokens" in report


@pytest.mark.cpu_kernels
def test_a_kernel_that_fails_its_check_is_named(doctor, monkeypatch):
    def check(name, *_):
        if name == "rope":
            raise checks.KernelMismatch("it differs")

    monkeypatch.setattr(checks, "check", check)
    code, report = doctor()
    assert (code, failures(report)) == (1, ["rope: it differs"])
    assert re.search(r"swiglu \(.*\): ok", report)


def test_a_model_that_does_not_load_leaves_a_report_fit_to_paste(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    code, report = doctor("--kernels", "reference", "--model", tmp_path / "absent\x1b[2J")
    assert (code, failures(report)) == (1, [r"~/absent\x1b[2J is not a folder"])
    assert "chip: " in report
    assert report.endswith("1 check failed.\n")


def test_trees_that_change_the_reply_are_found(doctor, checkpoint, monkeypatch):
    def commit_the_first_rows(self, path):
        self.past, self._rows = self.past + path.length, []

    monkeypatch.setattr(KeyValues, "commit", commit_the_first_rows)
    _, report = doctor("--kernels", "reference", "--model", checkpoint())
    assert "off plain decoding's" in failures(report)[0]

    monkeypatch.setattr(load, "checked", lambda model, _: model)
    code, report = doctor("--kernels", "reference", "--model", checkpoint())
    logits, *replies = failures(report)
    assert code == 1
    assert logits.startswith("logits: off by")
    assert replies
    assert all("no tie" in reply for reply in replies)


def test_a_near_tie_is_shown_but_is_no_fault(doctor, checkpoint, monkeypatch):
    plain, trees = (mx.array([[0.0, 5.0, 0.0], [0.0, 5.0, third]]) for third in (4.9999, 5.0001))
    monkeypatch.setattr(diagnostics, "logits_after", lambda *args: trees if args[-1] else plain)
    code, report = doctor("--kernels", "reference", "--model", checkpoint())
    assert code == 0
    assert "differs at token 2, a near-tie" in report


def test_a_family_without_trees_says_why(doctor, checkpoint):
    shape = {"n_ctx": 256, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256}
    model = checkpoint("gpt2", **shape, layer_norm_epsilon=1e-5, num_key_value_heads=4)
    code, report = doctor("--kernels", "reference", "--model", model)
    assert code == 0
    assert "served by plain decoding, because" in report
    assert "8 rows" not in report
