"""Ollama's protocol, through its official client and LangChain's."""

import json

import ollama
import pytest
from langchain_ollama import ChatOllama

from families import EOS, write_call
from servers import HELLO

CALLS = [write_call("hermes", "add", {"a": a, "b": 2}) for a in (1, 5)]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture
def client(server):
    return ollama.Client(server.url, trust_env=False)


def test_a_chat_streams_by_default_and_ends_with_its_counts(server, client):
    reply = server.http.post("/api/chat", json={"model": "any", "messages": HELLO})
    *pieces, last = map(json.loads, reply.text.splitlines())
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert "".join(piece["message"]["content"] for piece in pieces) == "red fox ran"
    assert (last["done"], last["done_reason"], last["eval_count"]) == (True, "stop", 4)
    assert not any(piece["done"] for piece in pieces) and last["eval_duration"] > 0
    whole = client.chat("any", HELLO, logprobs=True, top_logprobs=2)
    assert whole.message.content == "red fox ran" and len(whole.logprobs[0].top_logprobs) == 2


def test_options_are_honoured_or_refused(client):
    hints = {"num_ctx": 4096, "num_gpu": 1, "num_predict": -2, "mirostat": 0}
    assert client.chat("any", HELLO, options=hints | {"stop": ["x r"]}).message.content == "red fo"
    assert client.chat("any", HELLO, options={"num_predict": 1}).done_reason == "length"
    with pytest.raises(ollama.ResponseError, match="mirostat is not supported") as refusal:
        client.chat("any", HELLO, options={"mirostat": 2})
    assert refusal.value.status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thoughts(server, client, stream):
    server.script.write("<think>", "ok", "</think>", CALLS[0], "\n", CALLS[1], EOS)
    reply = client.chat("any", HELLO, tools=[add], think=True, stream=stream)
    messages = [piece.message for piece in (reply if stream else [reply])]
    calls = [call for message in messages for call in message.tool_calls or ()]
    assert "".join(message.thinking or "" for message in messages) == "ok"
    assert [call.function.arguments for call in calls] == [{"a": 1, "b": 2}, {"a": 5, "b": 2}]
    turn = [ollama.Message(role="assistant", tool_calls=calls)]
    turn += [{"role": "tool", "tool_name": "add", "content": text} for text in ("three", "seven")]
    client.chat("any", [*HELLO, *turn], tools=[add])
    assert "three" in server.prompts[-1] and "seven" in server.prompts[-1]


def test_langchain_calls_tools_and_streams(server):
    model = ChatOllama(model="any", base_url=server.url, client_kwargs={"trust_env": False})
    assert "".join(piece.content for piece in model.stream("Hello")) == "red fox ran"
    server.script.write(CALLS[0], EOS)
    assert model.bind_tools([add]).invoke("Hello").tool_calls[0]["args"] == {"a": 1, "b": 2}


def test_a_format_is_enforced(client):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False
    reply = client.generate("any", "Hello", format=schema, think=False)
    assert json.loads(reply.response) == {"a": 1}


def test_generate_takes_a_system_text_a_raw_prompt_and_its_own_context(server, client):
    first = client.generate("any", "One", system="Be brief")
    client.generate("any", "Two", context=first.context)
    assert all(text in server.prompts[-1] for text in ("Be brief", "One", "red fox ran", "Two"))
    assert client.generate("any", "As it is", raw=True).context is None
    assert server.prompts[-1] == "As it is"
    for context in [1, 2, 3], [5000], first.context[:-9]:
        with pytest.raises(ollama.ResponseError, match="context is not one"):
            client.generate("any", "Two", context=context)


def test_old_messages_give_way_unless_the_request_forbids_it(server, client):
    old = [{"role": role, "content": "old " * 200} for role in ("user", "assistant")]
    client.chat("any", [*old, *HELLO])
    assert "old" not in server.prompts[-1]
    body = {"model": "any", "messages": [*old, *HELLO], "truncate": False}
    assert "no room" in server.http.post("/api/chat", json=body).json()["error"]


def test_errors_have_ollamas_form(server, client):
    with pytest.raises(ollama.ResponseError, match="--offer all") as refusal:
        client.chat("mistral:7b", HELLO)
    assert refusal.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="image"):
        client.generate("any", "What is this?", images=[b"\x89PNG\r\n"])
    assert (
        "keep_alive" in server.http.post("/api/chat", json={"keep_alive": "soon"}).json()["error"]
    )
    server.script.before_pass = lambda: 1 / 0
    with pytest.raises(ollama.ResponseError, match="engine failed"):
        list(client.chat("any", HELLO, stream=True))


def test_a_model_is_listed_and_described(server, client):
    (listed,), (running,) = client.list().models, client.ps().models
    assert listed.model == running.model == server.model.name and listed.size > 0
    shown = client.show(f"{listed.model}:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == running.context_length == 1024
    assert server.http.get("/api/version", headers={"Origin": "app://obsidian.md"}).is_success
