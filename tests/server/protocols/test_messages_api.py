"""The Messages routes, through Anthropic's SDK, against a scripted model."""

import anthropic
import pytest

from agent_clients import (
    CALLS,
    IMAGE,
    ROUND_TRIP,
    SCHEMA,
    THOUGHT,
    TOOL,
    ask,
    both_ways,
    claude,
    respond,
)
from families import EOS
from quickset_engine import Options
from quickset_server.config import Config
from servers import HELLO, server_thread


@both_ways
def test_a_message_with_tools_and_their_results(server, stream):
    server.script.write(THOUGHT, "On it.", *CALLS, EOS)
    fields = {"tools": [TOOL], "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = ask(server, stream, **fields)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "On it.", "tool_use")
    assert [call.input for call in calls] == [{"text": "a🦊"}, {"text": "b"}]
    assert thought.signature

    server.script.write("ok", EOS)
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": f"saved {i}"}
        for i, call in enumerate(calls)
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(server, stream, messages=[*HELLO, *turns], **fields)
    assert (second.content[0].text, second.stop_reason) == ("ok", "end_turn")
    assert ROUND_TRIP in server.prompts[-1]


@both_ways
def test_a_stop_sequence_is_named(server, stream):
    reply = ask(server, stream, stop_sequences=["never", "fox"])
    assert reply.content[0].text == "red "
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "fox")


@both_ways
def test_the_billing_line_does_not_defeat_prefix_reuse(server, stream):
    rules = f"Rules, {stream}. " * 10
    lines = [f"x-anthropic-billing-header: cc_version=2.1.0; cch={n};" for n in ("1a", "2b")]
    ask(server, system=f"{lines[0]}\n{rules}")
    system = [{"type": "text", "text": text} for text in (lines[1], rules)]
    usage = ask(server, stream, system=system).usage
    count = claude(server).messages.count_tokens(model="any", messages=HELLO, system=system)
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count.input_tokens - 1)
    assert "billing" not in server.prompts[-1]


def test_a_system_entry_in_the_list_is_rendered_and_counted(server):
    messages = [*HELLO, {"role": "system", "content": "Sign as Bo."}]
    usage = ask(server, messages=messages).usage
    assert "Hello<|im_end|><|im_start|>system\nSign as Bo." in server.prompts[-1]
    count = claude(server).beta.messages.count_tokens(model="any", messages=messages)
    assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_every_kind_of_result_becomes_text(server):
    parts = [{"type": "text", "text": "no"}, {"type": "tool_reference", "tool_name": "a"}, IMAGE]
    result = {"type": "tool_result", "tool_use_id": "1", "content": parts, "is_error": True}
    ask(server, messages=[{"role": "user", "content": [result, {"type": "text", "text": "So?"}]}])
    assert "tool\nError: no\nYou can now call a.\n[The tool returned" in server.prompts[-1]
    assert "user\nSo?" in server.prompts[-1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": []}]}, "content"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "no built-in web_search",
        ),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "load"}}, "load"),
        ({"system": "a" * 2000}, "prompt is too long"),
        ({"max_tokens": -2}, "max_tokens"),
    ],
)
def test_a_message_is_refused_before_its_stream(server, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(server, stream=True, **fields)
    assert refusal.value.body["type"] == "error"
    assert words in refusal.value.body["error"]["message"]


@both_ways
def test_a_limit_of_no_tokens_only_fills_the_cache(server, stream):
    system = f"Warm this, {stream}. " * 9
    reply = ask(server, stream, system=system, max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask(server, system=system).usage.input_tokens == 1
    assert respond(server, stream, prompt_cache_options={"prewarm": True}).output == []


def test_the_sdk_lists_models(server):
    (card,) = claude(server).models.list()
    anthropic.types.ModelInfo.model_validate(card.to_dict())
    assert (card.id, card.max_input_tokens) == (server.model.name, 1024)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude(server).models.retrieve("qwen3-4b")


def test_a_message_under_a_schema(server):
    server.script.write('{"text":"hi"}', "junk")
    reply = ask(server, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert reply.content[0].text == '{"text":"hi"}'


@both_ways
@pytest.mark.parametrize("tools", [[], [TOOL]])
def test_a_thought_is_closed_at_its_budget(server, stream, tools):
    server.script.write("<think>", "abcde", "ok", EOS)
    reply = ask(server, stream, tools=tools, thinking={"type": "enabled", "budget_tokens": 3})
    assert (reply.content[0].thinking, reply.content[1].text) == ("abc", "ok")


def test_keys_origins_and_thinking_on_a_model_that_has_none(checkpoint, home):
    options = Options(home=home, drafter="none")
    with server_thread(Config(model=checkpoint(), engine=options, api_key="sesame")) as server:
        server.script.write("ok", EOS)
        fields = {"model": "any", "messages": HELLO, "max_tokens": 9}
        create = claude(server, "sesame").messages.create
        assert create(**fields, thinking={"type": "adaptive"}).content[0].text == "ok"
        with pytest.raises(anthropic.PermissionDeniedError, match="permission_error"):
            create(**fields, extra_headers={"origin": "https://site.example"})
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            claude(server, "sesam").messages.create(**fields)
        assert refusal.value.body["type"] == "error"
