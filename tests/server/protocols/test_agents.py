"""The Responses and Messages routes, through the official SDKs, against a scripted model."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from families import EOS, write_call, write_family
from quickset_engine import Options
from quickset_server.config import Config
from quickset_server.http.errors import ApiError
from quickset_server.protocols.openai import responses_store
from servers import HELLO, server_thread

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
FUNCTION = {"type": "function", "name": "save", "parameters": SCHEMA, "strict": False}
TOOL = {"name": "save", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
THOUGHT = "<think>Hm.</think>"
CALLS = [write_call("hermes", "save", {"text": text}) for text in ("a🦊", "b")]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
ROUND_TRIP = (
    "<|im_start|>assistant\n<think>\nHm.\n</think>\nOn it.[save text=a🦊][save text=b]<|im_end|>"
    "<|im_start|>tool\nsaved 0<|im_end|><|im_start|>tool\nsaved 1<|im_end|>"
)

both_ways = pytest.mark.parametrize("stream", [False, True])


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
        running.prompts.append(running.worker.tokenizer.decode(jobs[0].request.prompt))
        submit(jobs)

    monkeypatch.setattr(running.worker, "submit", record)
    running.script.write("red", " fo", "x ran", EOS)
    running.script.before_pass = lambda: None
    return running


def respond(server, stream=False, **fields):
    """Every event and every response has to fit the SDK's own types."""
    fields = {"model": "any", "input": "Hello"} | fields
    if not stream:
        return Response.model_validate(server.openai.responses.create(**fields).to_dict())
    events = [e.to_dict() for e in server.openai.responses.create(stream=True, **fields)]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in output:
        text = "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"])
        assert text == (item.get("arguments") or item.get("input") or item["content"][0]["text"])
    return Response.model_validate(events[-1]["response"])


def claude(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def ask(server, stream=False, **fields):
    fields = {"model": "any", "messages": HELLO, "max_tokens": 32000} | fields
    if not stream:
        return anthropic.types.Message.model_validate(
            claude(server).messages.create(**fields).to_dict()
        )
    with claude(server).beta.messages.stream(**fields) as events:  # with ?beta=true
        return events.get_final_message()


@both_ways
def test_a_response_with_tools_and_their_results(server, stream):
    server.script.write(THOUGHT, "On it.", *CALLS, EOS)
    fields = {"tools": [FUNCTION], "store": False, "include": ["reasoning.encrypted_content"]}
    first = respond(server, stream, reasoning={"effort": "high", "summary": "auto"}, **fields)
    thought, _, *calls = first.output
    assert (first.status, thought.content[0].text) == ("completed", "Hm.")
    assert [json.loads(call.arguments)["text"] for call in calls] == ["a🦊", "b"]
    assert first.usage.output_tokens_details.reasoning_tokens == 5
    assert server.prompts[-1].endswith("high<|im_start|>assistant\n")

    server.script.write("ok", EOS)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"saved {i}"}
        for i, call in enumerate(calls)
    ]
    history = [*HELLO, *(item.to_dict() for item in first.output), *results]
    second = respond(server, stream, input=history, **fields)
    assert (first.output_text, second.output_text) == ("On it.", "ok")
    assert ROUND_TRIP in server.prompts[-1]
    assert 100 < second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens


@both_ways
def test_custom_tools_and_namespaces(server, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "notes", "description": "Jot.", "tools": [FUNCTION]},
    ]
    written = [("patch", {"input": '+ "a"\n'}), ("notes__save", {"text": "b"})]
    server.script.write(*(write_call("hermes", *call) for call in written), EOS)
    patch, save = respond(server, stream, tools=tools).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+ "a"\n')
    assert (save.type, save.namespace, save.name) == ("function_call", "notes", "save")
    assert "start: /.+/" in server.prompts[-1]
    assert "Jot." in server.prompts[-1]

    parts = [{"type": "input_text", "text": "done"}, {"type": "input_image", "image_url": ""}]
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": parts}
    respond(server, input=[*HELLO, patch.to_dict(), save.to_dict(), result], max_output_tokens=1)
    assert '[patch input=+ "a"\n][notes__save text=b]' in server.prompts[-1]
    assert "tool\ndone\n[The tool returned something other than text" in server.prompts[-1]


def test_the_sdk_parses_a_streamed_response_under_a_schema(server):
    class Note(pydantic.BaseModel):
        text: str

    server.script.write('{"text":"hi"}', "junk")
    with server.openai.responses.stream(model="any", input="Hi", text_format=Note) as events:
        assert events.get_final_response().output_parsed == Note(text="hi")


def test_a_message_under_a_schema(server):
    server.script.write('{"text":"hi"}', "junk")
    reply = ask(server, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert reply.content[0].text == '{"text":"hi"}'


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
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "not stored"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "no built-in web_search"),
        ({"input": [{"role": "user", "content": [{"type": "txet"}]}]}, "known type"),
        ({"input": []}, "empty"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"input": "a" * 2000}, "no room for a reply"),
    ],
)
def test_a_response_is_refused_before_its_stream(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        respond(server, stream=True, **fields)


@both_ways
def test_a_stored_response_stands_for_its_conversation(server, stream):
    server.script.write(THOUGHT, "On it.", *CALLS, EOS)
    first = respond(server, stream, tools=[FUNCTION], instructions="Only once.")
    assert first.id.startswith("resp_")
    assert server.openai.responses.retrieve(first.id).to_dict() == first.to_dict()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"saved {i}"}
        for i, call in enumerate(first.output[2:])
    ]
    server.script.write("ok", EOS)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for output in [item.to_dict() for item in first.output], references:
        respond(server, tools=[FUNCTION], input=[*HELLO, *output, *results])
    fields = {"tools": [FUNCTION], "input": results, "previous_response_id": first.id}
    second = respond(server, stream, **fields)
    assert server.prompts[1:] == server.prompts[1:2] * 3
    count = server.openai.responses.input_tokens.count(**fields)
    assert (count.input_tokens, second.previous_response_id) == (
        second.usage.input_tokens,
        first.id,
    )

    server.openai.responses.delete(first.id)
    respond(server, tools=[FUNCTION], input="And?", previous_response_id=second.id)
    assert ROUND_TRIP.replace("<think>\nHm.\n</think>\n", "") in server.prompts[-1]
    for name in first.id, respond(server, store=False).id:
        with pytest.raises(openai.NotFoundError, match="not stored"):
            server.openai.responses.retrieve(name)
    with pytest.raises(openai.NotFoundError, match="not stored"):
        respond(server, input=references)


def test_the_least_recently_used_response_makes_room(server, monkeypatch):
    monkeypatch.setattr(responses_store, "MAX_BYTES", 25_000)
    used, unused = (respond(server, metadata={"a": "b" * 9000}).id for _ in range(2))
    server.openai.responses.retrieve(used)
    respond(server, metadata={"a": "b" * 9000})
    statuses = [server.http.get(f"/v1/responses/{name}").status_code for name in (used, unused)]
    assert statuses == [200, 404]


@both_ways
@pytest.mark.parametrize("tools", [[], [TOOL]])
def test_a_thought_is_closed_at_its_budget(server, stream, tools):
    server.script.write("<think>", "abcde", "ok", EOS)
    reply = ask(server, stream, tools=tools, thinking={"type": "enabled", "budget_tokens": 3})
    assert (reply.content[0].thinking, reply.content[1].text) == ("abc", "ok")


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


def test_tools_may_come_in_the_conversation(server):
    server.script.write(CALLS[1], EOS)
    more = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    first = respond(server, input=[more, *HELLO])
    second = respond(server, input=[more, *HELLO], previous_response_id=first.id)
    assert [first.output[0].name, second.output[0].name] == ["save", "save"]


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


def test_no_attachment_or_foreign_tool_ends_a_conversation(server):
    def turn(*parts):
        return [{"role": "user", "content": list(parts)}]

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
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "load"}}, "load"),
        ({"system": "a" * 2000}, "prompt is too long"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_message_is_refused_before_its_stream(server, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(server, stream=True, **fields)
    assert refusal.value.body["type"] == "error"
    assert words in refusal.value.body["error"]["message"]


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
