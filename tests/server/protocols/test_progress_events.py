"""`return_progress`, in every protocol."""

import json

import pytest

from quickset_engine import Options
from quickset_server.config import Config
from servers import server_thread


@pytest.fixture(scope="module")
def server(checkpoint, home):
    config = Config(model=checkpoint(), engine=Options(home=home, drafter="none"))
    with server_thread(config, scripted=False) as server:
        yield server


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
def test_a_stream_that_asks_hears_of_each_chunk(server, route):
    text = route[0:2] * 350
    prompts = {"completions": {"prompt": text}, "responses": {"input": text}}
    body = prompts.get(route, {"messages": [{"role": "user", "content": text}]})
    body |= {"stream": True, "max_output_tokens" if route == "responses" else "max_tokens": 16}

    def reports(**fields):
        lines = server.http.post(f"/v1/{route}", json=body | fields).text.splitlines()
        events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
        assert events
        return [event["prompt_progress"] for event in events if "prompt_progress" in event]

    cold = reports(return_progress=True)
    done, total = [report["processed"] for report in cold], cold[0]["total"]
    assert len(done) > 1 and done == sorted(set(done))
    assert (done[0], done[-1]) == (cold[0]["cache"], total)
    assert [report["cache"] for report in reports(return_progress=True)] == [total - 1] * 2
    assert reports() == []
