"""A scripted model that thinks and calls tools, for modules without a server of their own."""

import pytest

from families import EOS, write_family
from quickset_engine import Options
from quickset_server.config import Config
from servers import server_thread


@pytest.fixture(scope="module")
def running(tmp_path_factory, home):
    model = write_family(tmp_path_factory.mktemp("model"), "hermes")
    options = Options(home=home, drafter="lookup", rows=8, context=1024)
    with server_thread(Config(model=model, engine=options)) as client:
        yield client


@pytest.fixture
def server(running, monkeypatch):
    """`prompts` has the text of each prompt that reached the engine."""
    submit, running.prompts = running.worker.submit, []

    def record(jobs):
        running.prompts.append(running.model.checkpoint.tokenizer.decode(jobs[0].request.prompt))
        submit(jobs)

    monkeypatch.setattr(running.worker, "submit", record)
    running.script.write("red", " fo", "x ran", EOS)
    running.script.before_pass = lambda: None
    return running
