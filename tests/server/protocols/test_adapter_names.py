"""An adapter is chosen by its name in every protocol, and by llama.cpp's `lora`."""

import anthropic
import ollama
import pytest

import tiny
from adapted import write_base, write_peft
from quickset_engine import LoadError, Options
from quickset_server.config import Config
from servers import HELLO, server_thread


@pytest.fixture(scope="module")
def running(tmp_path_factory, home):
    folder = tmp_path_factory.mktemp("adapters")
    adapters = {name: write_peft(folder / name) for name in ("sql", "poet", "terse")}
    tiny.write_tokenizer(folder / "terse", template="Q: {{ messages[-1].content }} A:")
    options = Options(home=home, drafter="lookup", adapters=adapters)
    with server_thread(Config(model=write_base(folder / "base"), engine=options), False) as server:
        yield server


def text(server, model, **fields):
    reply = server.post(model=model, max_tokens=12, temperature=0, **fields).json()
    return reply["choices"][0]["message"]["content"]


def test_every_protocol_takes_the_name(running):
    expected, greedy = text(running, "sql"), {"model": "sql", "temperature": 0}
    assert len({expected, text(running, "poet"), text(running, "any")}) == 3
    reply = running.openai.responses.create(input="Hello", max_output_tokens=12, **greedy)
    assert (reply.model, reply.output_text) == ("sql", expected)
    claude = anthropic.Anthropic(base_url=running.url, api_key="unused")
    reply = claude.messages.create(model="sql", messages=HELLO, max_tokens=12, extra_body=greedy)
    assert reply.content[0].text == expected
    options = {"num_predict": 12, "temperature": 0}
    reply = ollama.Client(running.url, trust_env=False).chat("sql:latest", HELLO, options=options)
    assert reply.message.content == expected
    cards = {card.id: card.parent for card in running.openai.models.list()}
    assert cards["sql"] == running.model.name and len(cards) == 4


def test_lora_sets_the_scales(running):
    listed = running.http.get("/lora-adapters").json()
    assert listed[1] == {"id": 1, "path": "poet", "scale": 0}
    assert text(running, "any", lora=[{"id": 1, "scale": 1}]) == text(running, "poet")
    assert text(running, "poet", lora=[{"id": 1, "scale": 0}]) == text(running, "any")
    assert text(running, "poet", lora=[{"id": 1, "scale": 3}]) != text(running, "poet")
    assert running.post(lora=[{"id": 3}]).status_code == 400


def test_an_adapter_keeps_its_own_template(running):
    reply = running.http.post("/apply-template", json={"model": "terse", "messages": HELLO})
    assert reply.json()["prompt"] == "Q: Hello A:"


def test_an_adapter_loads_and_unloads_like_a_model(running):
    client = ollama.Client(running.url, trust_env=False)
    for keep_alive, is_loaded in (None, True), (0, False), (-1, True):
        client.generate("poet", keep_alive=keep_alive)
        assert ("poet" in [model.model for model in client.ps().models]) == is_loaded
    assert running.model.state == "loaded"


def test_an_adapter_as_the_model_brings_its_base(running, tmp_path, home):
    options, base = Options(home=home), running.model.name
    adapter = write_peft(tmp_path / "sql", base_model_name_or_path=base)
    with server_thread(Config(model=adapter, engine=options), scripted=False) as server:
        assert text(server, "any") == text(running, "sql")
        assert text(server, base) == text(running, "any")
    with (
        pytest.raises(LoadError, match="names none"),
        server_thread(Config(model=write_peft(tmp_path / "lost"), engine=options)),
    ):
        pass
