"""What the manual of the last release shows. Any removal needs a step in CHANGELOG.md."""

import json
import logging
from dataclasses import fields
from pathlib import Path

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from starlette.routing import Match

import quickset_engine
from quickset_engine import Engine, LoadError, Options, Request, RequestError, Sampling
from quickset_server.cli import app
from quickset_server.config import Config
from servers import server_thread

FIXTURES = Path(__file__).parent / "fixtures" / "released"
RELEASED = json.loads((FIXTURES / "surface.json").read_text())
SERVERS_OWN = {
    f"quickset_{name}"
    for name in (
        "requests_refused",
        "requests_refused_created",
        "memory_limit_bytes",
        "disk_cache_bytes",
        "disk_cache_limit_bytes",
    )
}


@pytest.fixture(scope="module")
def server(checkpoint, home):
    config = Config(model=checkpoint(), engine=Options(home=home))
    with server_thread(config, scripted=False) as server:
        yield server


@pytest.mark.parametrize(("name", "released"), RELEASED["fields"].items())
def test_fields_keep_their_names(name, released):
    assert {field.name for field in fields(getattr(quickset_engine, name))} >= set(released)


def test_a_program_on_the_library(checkpoint, home):
    options = Options(
        drafter="lookup", rows=4, chain=True, quantize=8, kernels="auto", context=99, max_batch=2
    )
    options = Options(**vars(options) | {"memory": 1 << 30, "wire": False, "home": home})
    engine = Engine(checkpoint(), options)
    assert engine.options == options
    grammar = engine.vocabulary.grammar('start: "ab"')
    request = Request([1, 2], sampling=Sampling(temperature=1, seed=1), grammar=grammar, logprobs=1)
    updates = list(engine.generate(request))
    assert "".join(update.text for update in updates) == "ab"
    assert engine.vocabulary.bytes_of(updates[0].logprobs[0].token) == b"a"

    seq = engine.submit(Request([1, 2, 3], max_tokens=50, ignore_eos=True))
    assert (engine.num_waiting, engine.num_running, seq.finish_reason) == (1, 0, None)
    steps = [engine.step() for _ in range(3)]
    assert [t for step in steps for _, update in step for t in update.tokens] == seq.reply
    assert seq.tokens == [1, 2, 3, *seq.reply]
    assert seq.pend_path
    seq.flush()
    assert not seq.pend_path
    engine.cancel(seq)
    assert (seq.finish_reason, engine.num_running) == ("abort", 0)
    assert engine.stats().memory_limit == 1 << 30
    for name, value in ("Engine", engine), ("Seq", seq):
        assert [member for member in RELEASED["members"][name] if not hasattr(value, member)] == []

    with pytest.raises(RequestError) as refusal:
        engine.submit(Request([1] * 99))
    assert (refusal.value.param, refusal.value.code) == ("prompt", "context_length_exceeded")
    with pytest.raises(LoadError):
        Engine("/no/such/model")


@pytest.mark.parametrize(("command", "released"), RELEASED["flags"].items())
def test_flags_and_their_variables(command, released):
    params = typer.main.get_command(app).commands[command].params
    assert released.items() <= {flag: p.envvar for p in params for flag in p.opts}.items()


@pytest.mark.parametrize("route", RELEASED["routes"])
def test_routes(server, route):
    method, path = route.split()
    scope = {"type": "http", "method": method, "path": path, "headers": []}
    assert any(r.matches(scope)[0] == Match.FULL for r in server.server.config.app.routes)


def test_health_and_metrics(server):
    server.chat(max_tokens=9)
    server.post(n=0)
    assert set(RELEASED["health"]) <= server.http.get("/health").json().keys()
    found = {f.name: f for f in text_string_to_metric_families(server.http.get("/metrics").text)}
    for name, (kind, labels) in RELEASED["metrics"].items():
        assert found[name].type == kind
        assert {label for sample in found[name].samples for label in sample.labels} >= set(labels)
    for name in found.keys() - SERVERS_OWN - {"quickset_memory_bytes"}:
        if name.startswith("quickset_"):
            assert all(s.labels["model"] == server.model.name for s in found[name].samples), name
    kinds = {sample.labels["kind"] for sample in found["quickset_memory_bytes"].samples}
    assert set(RELEASED["memory_kinds"]) <= kinds


def test_a_budget_file_of_format_1_opens_whole(checkpoint, tmp_path, caplog):
    """The release wrote the fixture. Only what names a folder or a machine is changed here."""
    options = Options(home=tmp_path, kernels="reference", drafter=checkpoint(noise=0.05))
    Engine(checkpoint(), options).save()
    (ours,) = (tmp_path / "budgets").iterdir()
    here = json.loads(ours.read_text())["setup"]
    ours.unlink()

    stored = json.loads((FIXTURES / "budget-1.json").read_text())
    stored["setup"] |= {"model": checkpoint(), "drafter": options.drafter, "kernels": "reference"}
    stored["setup"]["machine"] = here["machine"]
    (file := ours.with_stem("0123456789abcdef")).write_text(json.dumps(stored))

    caplog.set_level(logging.INFO)
    caplog.clear()
    engine = Engine(checkpoint(), options)
    assert "Measuring" not in caplog.text
    file.unlink()
    engine.save()
    saved = json.loads(file.read_text())
    assert saved["verify_ms"] == pytest.approx(stored["verify_ms"])
    assert (saved["curves"], saved["drafters"]) == (stored["curves"], stored["drafters"])
