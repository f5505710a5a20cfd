"""What agents need of every protocol alike, against a scripted model."""

import anthropic
import pytest

from agent_clients import (
    CALLS,
    FUNCTION,
    IMAGE,
    SCHEMA,
    TOOL,
    ask,
    both_ways,
    respond,
)
from families import EOS, write_call
from quickset_server.http.errors import ApiError
from servers import HELLO


def test_both_give_the_prompt_that_a_chat_gives(server):
    server.chat([{"role": "system", "content": "A\n\nB"}, *HELLO], reasoning_effort="none")
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "B"}]}
    respond(server, instructions="A", input=[developer, *HELLO], reasoning={"effort": "none"})
    ask(server, system=[{"type": "text", "text": text} for text in "AB"])
    assert server.prompts == server.prompts[:1] * 3


@both_ways
def test_a_limit_inside_a_call(server, stream):
    server.script.write(write_call("hermes", "save", {"text": "a" * 200}))
    response = respond(server, stream, tools=[FUNCTION], max_output_tokens=60)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    reply = ask(server, stream, tools=[TOOL], max_tokens=60)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 60)


def test_tool_choice(server):
    server.script.write(CALLS[1], "\n", CALLS[0], EOS)
    response = respond(server, tools=[FUNCTION], tool_choice={"type": "function", "name": "save"})
    reply = ask(server, tools=[TOOL], tool_choice={"type": "tool", "name": "save"})
    assert [part.name for part in (*response.output, *reply.content)] == ["save", "save"]
    respond(server, tools=[FUNCTION], tool_choice="none", max_output_tokens=1)
    ask(server, tools=[TOOL], tool_choice={"type": "none"}, max_tokens=1)
    assert ["save" in prompt for prompt in server.prompts] == [True, True, False, False]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 3},
        {"reasoning": {"max_tokens": 3.0}},
        {"thinking": {"type": "enabled", "budget_tokens": 3}, "guided_choice": ["ok"]},
    ],
)
def test_a_chat_can_have_a_budget_too(server, fields):
    server.script.write("<think>", "abcde", "ok", EOS)
    reply = server.chat(extra_body=fields).choices[0].message
    assert (reply.reasoning_content, reply.content) == ("abc", "ok")


@both_ways
def test_a_last_assistant_message_is_continued(server, stream):
    server.script.write(" fo", "x ran", EOS)
    begun = {"role": "assistant", "content": "The red"}
    assert ask(server, stream, messages=[*HELLO, begun]).content[0].text == " fox ran"
    reply = server.chat([*HELLO, begun], extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " fox ran"
    server.chat([*HELLO, begun | {"prefix": True}])
    server.chat([*HELLO, begun])
    assert [prompt.endswith("The red") for prompt in server.prompts] == [True, True, True, False]


def test_hints_are_accepted(server):
    hints = {"store": True, "service_tier": "flex", "max_output_tokens": 1, "truncation": "auto"}
    respond(server, text={"verbosity": "low"}, include=["web_search_call.results"], **hints)
    server.chat(verbosity="low", store=True, max_tokens=1)
    ask(server, max_tokens=1, extra_body={"thinking": {"type": "between_tools"}})
    assert len(server.prompts) == 3


@both_ways
def test_a_custom_tool_in_a_chat(server, stream):
    server.script.write(write_call("hermes", "patch", {"input": '+ "a"\n'}), CALLS[1], EOS)
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    tools += [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]
    reply = server.chat(tools=tools, stream=stream)
    pieces = [c.choices[0].delta for c in reply] if stream else [reply.choices[0].message]
    patch, save, *_ = (call.to_dict() for piece in pieces for call in piece.tool_calls or ())
    assert patch["custom"] == {"name": "patch", "input": '+ "a"\n'}
    assert save["function"]["name"] == "save"
    server.chat([*HELLO, {"role": "assistant", "tool_calls": [patch]}, *HELLO], max_tokens=1)
    assert '[patch input=+ "a"\n]' in server.prompts[-1]


def test_no_earlier_attachment_or_foreign_tool_ends_a_conversation(server):
    def turn(*parts):
        answer = {"role": "assistant", "content": "Yes."}
        return [{"role": "user", "content": list(parts)}, answer, *HELLO]

    server.chat(turn({"type": "image_url", "image_url": {"url": "data:,"}}))
    respond(server, input=turn({"type": "input_file", "file_data": ""}))
    ask(server, messages=turn(IMAGE))
    assert ["cannot see" in prompt for prompt in server.prompts] == [True] * 3

    search = {"type": "web_search_call", "action": {"query": "foxes"}, "encrypted_content": "xyz"}
    respond(server, input=[*HELLO, search, *HELLO])
    ask(server, messages=turn({"type": "document", "source": {"type": "text", "data": "foxes"}}))
    ask(server, messages=turn(search | {"type": "server_tool_use"}))
    assert [("foxes" in p, "xyz" in p) for p in server.prompts[3:]] == [(True, False)] * 3


def test_templates_and_tokens_on_their_own(server):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    count = server.chat().usage.prompt_tokens
    assert post("/apply-template", messages=HELLO) == {"prompt": server.prompts[0]}
    assert post("/v1/chat/completions/input_tokens", messages=HELLO) == {"input_tokens": count}
    tokens = post("/tokenize", content=server.prompts[0])["tokens"]
    assert (len(tokens), post("/detokenize", tokens=tokens)["content"]) == (
        count,
        server.prompts[0],
    )
    pieces = post("/tokenize", content="aé", with_pieces=True)["tokens"]
    assert [token["piece"] for token in pieces] == ["a", [0xC3], [0xA9]]
    assert len(post("/tokenize", content="a" * 50_000)["tokens"]) == 50_000
    assert post("/detokenize", tokens=[-1])["error"]["param"] == "tokens"


@pytest.mark.parametrize(("status", "kind"), [(429, "rate_limit_error"), (503, "overloaded_error")])
def test_a_server_without_room_says_so_in_each_protocol(server, monkeypatch, status, kind):
    def check_room():
        raise ApiError(status, "no room")

    monkeypatch.setattr(server.worker, "check_room", check_room)
    reply = server.http.post("/v1/messages", json={})
    assert (reply.status_code, reply.json()["error"]["type"]) == (status, kind)
    assert server.http.post("/v1/responses", json={}).status_code == status


def test_a_failure_ends_the_stream_in_each_protocol(server):
    server.script.before_pass = lambda: 1 / 0
    response = respond(server, stream=True)
    assert (response.status, response.error.code) == ("failed", "server_error")
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        ask(server, stream=True)
