"""The opt-in trace of each round."""

import json

import pytest

from quickset_engine import Options, Request
from quickset_engine.rounds import _trace
from quickset_engine.speculation.builder import Node
from quickset_engine.tree import Tree
from quickset_server.config import Config
from servers import server_thread

GREEDY = {"temperature": 0, "max_tokens": 60, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(checkpoint, home):
    options = Options(home=home, drafter=checkpoint(), rows=8)
    with server_thread(Config(model=checkpoint(), engine=options), scripted=False) as client:
        yield client


def chunks(response):
    lines = response.text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def content(choices):
    return "".join(choice["delta"].get("content", "") for choice in choices)


def test_the_trace_accounts_for_every_token_and_changes_none(server):
    stream = chunks(server.post(trace=True, **GREEDY))
    choices = [chunk["choices"][0] for chunk in stream]
    first, *rounds = traces = [choice["trace"] for choice in choices if "trace" in choice]
    assert (len(first["tokens"]), first["rows"], first["path"]) == (1, [], [])
    assert len(rounds) == stream[-1]["timings"]["rounds"]
    assert rounds[-1]["decode_ms"] == stream[-1]["timings"]["decode_ms"]
    for before, trace in zip(traces, rounds, strict=False):
        rows, path = trace["rows"], trace["path"]
        emitted = [token["id"] for token in before["tokens"][-1:] + trace["tokens"]]
        assert [rows[row]["id"] for row in path] == emitted[:-1]
        assert [rows[row]["parent"] for row in path] == [-1, *path[:-1]]
        for row in rows[1:]:
            assert row["score"] <= rows[row["parent"]]["score"]
            assert row["sources"] in (["lookup"], ["model"], ["lookup", "model"])
    assert any(1 < len(trace["path"]) < len(trace["rows"]) for trace in rounds)

    plain = [chunk["choices"][0] for chunk in chunks(server.post(**GREEDY))]
    assert not any("trace" in choice for choice in plain)
    pieces = [token["text"] for trace in traces for token in trace["tokens"]]
    assert len(pieces) == 60
    assert "".join(pieces).strip() == content(choices).strip() == content(plain).strip()


def test_each_choice_has_its_own_trace_and_the_sdk_reads_past_it(server):
    counts = [0, 0]
    for chunk in server.chat(stream=True, n=2, seed=1, max_tokens=5, extra_body={"trace": True}):
        (choice,) = chunk.choices
        counts[choice.index] += len(choice.model_extra.get("trace", {}).get("tokens", ()))
    assert counts == [5, 5]


def test_a_trace_is_refused_where_there_would_be_none(server):
    completion = {"prompt": "a", "stream": True, "trace": True}
    for response in server.post(trace=True), server.http.post("/v1/completions", json=completion):
        assert (response.status_code, response.json()["error"]["param"]) == (400, "trace")


def test_nothing_is_traced_unless_asked(make_engine, checkpoint, monkeypatch):
    monkeypatch.delattr("quickset_engine.rounds._trace")
    updates = make_engine(checkpoint()).generate(Request([1, 2], max_tokens=4, ignore_eos=True))
    assert {update.trace for update in updates} == {None}


def test_padding_has_no_score_and_nodes_without_a_row_are_left_out():
    node = Node(7, None)
    node.score, node.sources = 0.5, ("lookup",)
    padded = _trace(Tree((3, 7, 0), (-1, 0, 0)), [node], [0, 1])
    assert padded.rows == [(3, -1, 1, ()), (7, 0, 0.5, ("lookup",)), (0, 0, 0, ())]
    assert _trace(Tree.chain([3]), [node], [0]).rows == [(3, -1, 1, ())]
