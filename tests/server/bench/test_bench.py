"""`quickset bench` and `--quantize`."""

import json
import subprocess
from xml.etree import ElementTree

import pytest

from helpers import run
from quickset_engine import LoadError, Options
from quickset_server.bench import report
from quickset_server.bench.prompts import BUILT_IN, BenchError, read_prompts
from quickset_server.bench.race import Race, Rules
from quickset_server.config import Config
from servers import QUICKSET, server_thread

LINES = [{"kind": "<b>[red]\x1b", "prompt": "one two one two"}, {"prompt": "three"}]


@pytest.fixture
def prompts(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, LINES)))
    return file


def test_a_race_against_another_server(checkpoint, home, best_backend, prompts, tmp_path):
    config = Config(model=checkpoint(), engine=Options(home=home, drafter="none"))
    with server_thread(config, scripted=False) as other:
        flags = {"model": checkpoint(), "drafter": checkpoint(noise=0.05), "home": home, "rows": 6}
        flags |= {"prompts": prompts, "tokens": 30, "temperature": 0.5, "context-length": 300}
        flags |= {"concurrency": 2, "repeats": 2, "against": other.url}
        command = [*QUICKSET, "bench", *(f"--{name}={value}" for name, value in flags.items())]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "All modes wrote the same tokens." in done.stdout
    assert "<b>[red]?" in done.stdout
    assert "Racing" in done.stderr

    result = json.loads((tmp_path / "quickset-bench.json").read_text())
    off, chain, tree, remote = result["modes"]
    assert off["tokens_per_round"] == off["rows"] == off["expected_per_round"] == 1
    assert all(m["tokens_per_round"] > 1.5 and 5 < m["rows"] <= 6 for m in (chain, tree))
    assert remote["name"] in other.url
    for mode in result["modes"]:
        assert [reply["tokens"] for reply in mode["replies"]] == [30] * 4
        assert all(300 <= reply["prompt_tokens"] < 360 for reply in mode["replies"])
    assert result["audit"]["largest_logit_difference"] < 1e-3
    texts = ElementTree.parse(tmp_path / "quickset-bench.svg").getroot().itertext()
    assert "<b>[red]?" in texts


def test_no_mode_finds_anothers_prefix(checkpoint, make_engine, prompts, monkeypatch):
    engine, read = make_engine(checkpoint(), rows=4), []
    race, forward = Race(engine, Rules(2, 0, 0, 1, 1), []), engine.model.target.forward

    def counting(segments):
        read.extend(len(segment.tree) for segment in segments if segment.is_prefill)
        return forward(segments)

    monkeypatch.setattr(engine.model.target, "forward", counting)
    race.run(read_prompts(prompts))
    assert read[3:] == [34] * 3 + [24] * 3


def test_the_audit_finds_a_pass_that_depends_on_its_rows(checkpoint, make_engine, prompts, capsys):
    engine = make_engine(checkpoint(), drafter=checkpoint(), rows=4)
    forward = engine.model.target.forward

    def faulty(segments):
        (logits,) = forward(segments)
        return [logits.at[:, 7].add(50) if logits.shape[0] > 1 else logits]

    engine.model.target.forward = faulty
    race = Race(engine, Rules(8, 0, 0, 1, 1), [])
    race.run(read_prompts(prompts))
    audit = race.audit()
    assert not audit["tokens_equal"]
    assert audit["largest_logit_difference"] == pytest.approx(50, abs=0.01)
    assert [d["position"] for d in audit["divergences"]] == [1] * 4
    assert all(0 < d["margin"] < 50 for d in audit["divergences"])
    modes = [report.summarise(runner, race.runners[0]) for runner in race.runners]
    report.show({"setup": {}, "modes": modes, "audit": audit})
    assert "tree, prompt 2: differs from plain decoding at token 1" in capsys.readouterr().out


def test_the_built_in_prompts_cover_every_kind():
    kinds = {prompt.kind for prompt in read_prompts(BUILT_IN)}
    assert kinds == {"edit", "code", "grounded", "chat", "agent"}


def test_a_text_file_from_windows(tmp_path):
    (file := tmp_path / "p.txt").write_bytes("\ufeffCafé?\r\n\r\nTea\u2028time\r\n".encode())
    assert [p.messages[0]["content"] for p in read_prompts(file)] == ["Café?", "Tea\u2028time"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "no prompts"),
        (b'{"prompt": "a"}\n{"text": "b"}', "line 2.*either"),
        (b'{"prompt": "a"}\n{"prompt": 5}', "line 2: prompt"),
        (b'{"prompt": "a"', "line 1.*JSON"),
        ("café".encode("cp1252"), "UTF-8"),
        ("tea".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_the_cause(tmp_path, content, cause):
    (file := tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(BenchError, match=cause):
        read_prompts(file)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_quantising_at_load_equals_a_converted_checkpoint(checkpoint, make_engine, family, bits):
    converted = checkpoint(family, bits=bits, group=64)
    engines = [make_engine(checkpoint(family), quantize=bits, rows=5)]
    engines += [make_engine(converted, drafter="none"), make_engine(checkpoint(family))]
    at_load, stored, whole = (run(e, [1, 2, 3], max_tokens=60, ignore_eos=True)[0] for e in engines)
    assert at_load == stored
    assert bits == 8 or at_load != whole
    with pytest.raises(LoadError, match=f"{bits} bits already"):
        make_engine(converted, quantize=12 - bits)
