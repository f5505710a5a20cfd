"""Requests as clients and proxies send them: each field is honoured or refused."""

import pytest

from agent_clients import FUNCTION, SCHEMA, TOOL, ask, respond
from families import EOS, write_call
from quickset_engine import Sampling
from quickset_server.protocols.anthropic.schema import MessageRequest
from quickset_server.protocols.openai.chat_schema import ChatRequest
from quickset_server.protocols.openai.responses_schema import ResponseRequest
from servers import HELLO

BODIES = {
    ChatRequest: ("/v1/chat/completions", {"messages": HELLO}),
    ResponseRequest: ("/v1/responses", {"input": HELLO}),
    MessageRequest: ("/v1/messages", {"messages": HELLO, "max_tokens": 7}),
}
CHAT_TOOL = {"type": "function", "function": {"name": "save", "parameters": SCHEMA}}
every_protocol = pytest.mark.parametrize("kind", BODIES)


def read(kind, **fields):
    return kind.model_validate(BODIES[kind][1] | fields)


def post(server, kind, **fields):
    path, body = BODIES[kind]
    return server.http.post(path, json=body | fields)


@every_protocol
@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"enable_thinking": False, "reasoning_effort": "high"}, "none"),
        ({"think": False}, "none"),
        ({"enable_thinking": True}, "medium"),
        ({"think": "high"}, "high"),
        ({"reasoning_effort": "low"}, "low"),
        ({"extra_body": {"think": False}}, "none"),
    ],
    ids=str,
)
def test_other_servers_switches_for_thinking(kind, fields, effort):
    assert read(kind, **fields).chat().effort == effort


@every_protocol
def test_other_servers_names_for_settings(kind):
    def settings(**fields):
        return read(kind, **fields).settings(Sampling(), 0)

    assert settings(thinking_budget=0).thought_budget == 0
    assert [settings(seed=seed).sampling.seed for seed in (-1, 0)] == [None, 0]
    nested = settings(options={"num_predict": 7, "top_k": 3, "seed": 4, "num_ctx": 9}, seed=5)
    assert (nested.max_tokens, nested.sampling.top_k, nested.sampling.seed) == (7, 3, 5)
    for name in "max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens":
        assert settings(**{name: 7}).max_tokens == 7
    for name in "stop", "stop_sequences":
        assert [settings(**{name: stop}).stop for stop in ("", ["", "a"])] == [[], ["a"]]


@every_protocol
def test_what_would_change_the_reply_unseen_is_refused(server, kind):
    asked = {"documents": [{"text": "a"}], "thread": {"type": "create"}, "images": ["AAAA"]}
    asked |= {"moderation": {"model": "a"}, "chat_template": "a", "top_a": 0.5, "format": "json"}
    asked |= {"system_prompt": "a"} if kind is MessageRequest else {"system": "a"}
    asked |= {} if kind is ChatRequest else {"response_format": {"type": "json_object"}}
    for name, value in asked.items():
        reply = post(server, kind, **{name: value})
        assert (reply.status_code, f"{name} is not supported" in reply.text) == (400, True)
    assert post(server, kind, documents=[], top_a=0, do_sample=True).status_code == 200


def test_blank_settings_ask_for_the_default():
    assert read(ChatRequest, reasoning_effort="", tool_choice="", response_format={}) == read(
        ChatRequest
    )
    assert read(ChatRequest, tools=[CHAT_TOOL], tool_choice="any").chat().must_call


def test_a_formats_description_and_a_speakers_name_reach_the_chat():
    described = {
        "name": "a",
        "description": "A note.",
        "schema": SCHEMA | {"description": "Short."},
    }
    kind, turns = {"type": "json_schema"}, [HELLO[0] | {"name": name} for name in ("Al", "Bo")]
    for body in (
        read(ChatRequest, messages=turns, response_format=kind | {"json_schema": described}),
        read(ResponseRequest, input=turns, text={"format": kind | described}),
    ):
        assert body.chat().schema == SCHEMA | {"description": "A note.\nShort."}
        assert body.chat().messages == turns


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Yes"]},
        {"content": [{"type": "redacted_thinking"}, {"type": "reasoning", "text": "Hm."}, "Yes"]},
        {"content": "Yes", "thinking": "Hm."},
    ],
    ids=range(4),
)
def test_a_thought_that_is_sent_back(fields):
    (turn,) = read(ChatRequest, messages=[{"role": "assistant"} | fields]).chat().messages
    assert turn == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}


@every_protocol
def test_the_billing_line_is_removed_in_every_protocol(kind):
    line, rules = "x-anthropic-billing-header: cch=1a;", {"role": "system", "content": "Rules."}
    parts = [{"type": "text", "text": text} for text in (line, "Rules.")]
    for opening in [rules | {"content": parts}], [rules | {"content": line}, rules]:
        turns = {"input" if kind is ResponseRequest else "messages": [*opening, *HELLO]}
        assert read(kind, **turns).chat().messages == [rules, *HELLO]


def test_anthropics_other_blocks():
    note = {"role": "system", "content": "Now.", "clear_at": "next_user_message"}
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}
    messages = read(MessageRequest, messages=[*HELLO, note, summary, *HELLO, note]).chat().messages
    assert [turn["content"] for turn in messages] == ["Hello", "So far.", "Hello", "Now."]


@pytest.mark.parametrize(
    ("kind", "own", "hosted", "forcing"),
    [
        (ChatRequest, CHAT_TOOL, {"type": "web_search"}, {"type": "web_search"}),
        (ResponseRequest, FUNCTION, {"type": "image_generation"}, {"type": "image_generation"}),
        (
            MessageRequest,
            TOOL,
            {"type": "web_search_20250305", "name": "web_search"},
            {"type": "tool", "name": "web_search"},
        ),
    ],
    ids=range(3),
)
def test_a_hosted_tool_is_left_out_unless_the_request_needs_it(server, kind, own, hosted, forcing):
    for tools in [own], [hosted, own]:
        assert post(server, kind, tools=tools).status_code == 200
    assert server.prompts[0] == server.prompts[1]
    for fields in {"tools": [hosted]}, {"tools": [hosted, own], "tool_choice": forcing}:
        assert f"no built-in {hosted['type']}" in post(server, kind, **fields).text
    assert post(server, kind, tools=[own, own | {"type": "fuction"}]).status_code == 400


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"command": "view", "path": "a"}),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
        ("computer_20250124", "computer", {"action": "scroll", "coordinate": [1, 2]}),
    ],
)
def test_a_tool_that_the_client_runs_is_offered(server, kind, name, arguments):
    server.script.write(write_call("hermes", name, arguments), EOS)
    (made,) = ask(server, tools=[{"type": kind, "name": name}]).content
    assert (made.name, made.input) == (name, arguments)


def test_a_refusal_logs_no_whole_id(server, caplog):
    name = respond(server).id
    assert server.http.get(f"/v1/responses/{name}?stream=true").status_code == 400
    assert f"/v1/responses/{name[:13]}..." in caplog.text
