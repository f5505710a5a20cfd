"""The Responses routes, through OpenAI's SDK, against a scripted model."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import ResponseItemList

from agent_clients import (
    CALLS,
    FUNCTION,
    ROUND_TRIP,
    THOUGHT,
    both_ways,
    respond,
)
from families import EOS, write_call
from quickset_server.protocols.openai import responses_store
from quickset_server.protocols.openai.responses_schema import ResponseRequest
from servers import HELLO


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


@pytest.mark.parametrize("resends", [False, True])
def test_a_chain_takes_room_in_proportion_to_its_length(resends):
    store, said, ids = responses_store.ResponseStore(), [], []
    for turn in range(100):
        said.append({"role": "user", "content": f"{turn:1000}"})
        chained = {"input": said[-1:], "previous_response_id": ids[-1] if ids else None}
        body = ResponseRequest.model_validate({"input": said} if resends else chained)
        ids.append(f"resp_{turn}")
        store.add({"id": ids[-1], "output": []}, store.resolve(body))
    assert 100_000 < store.nbytes < 150_000
    for name in ids[:-1]:
        store.remove(name)
    assert [*map(json.loads, store.history(ids[-1]).values())] == said
    store.remove(ids[-1])
    assert store.nbytes == 0


def test_a_responses_input_is_listed_in_pages(server):
    file = {"type": "input_file", "filename": "a.txt", "file_data": "YQ=="}
    first = respond(server, input=[{"role": "user", "content": [file]}])
    second = respond(server, input="More", previous_response_id=first.id)
    path = f"/v1/responses/{second.id}/input_items"
    newest, answer, oldest = ResponseItemList.model_validate(server.http.get(path).json()).data
    assert (newest.content[0].text, answer.id) == ("More", first.output[0].id)
    assert oldest.content[0].to_dict() == file
    paged = server.openai.responses.input_items.list(second.id, limit=1, order="asc")
    assert [item.id for item in paged] == [oldest.id, answer.id, newest.id]
    paths = f"{path}?limit=0", f"{path}?after=x", "/v1/responses/resp_1/input_items"
    assert [server.http.get(wrong).status_code for wrong in paths] == [400, 404, 404]


def test_truncation_drops_the_oldest_turns(server):
    def shown(items):
        respond(server, input=items, instructions="Rules.", truncation="auto", max_output_tokens=9)
        assert "Rules." in server.prompts[-1]
        return [int(number) for number in re.findall(r"#(\d+)", server.prompts[-1])]

    roles = "user", "assistant"
    talk = [{"role": roles[n % 2], "content": f"#{n}"} for n in range(201)]
    assert shown(talk[:5]) == [*range(5)]
    kept = [shown(talk[: n + 1]) for n in (196, 198, 200)]
    assert kept[-1] == [*range(kept[-1][0], 201)]
    assert 40 < len(kept[-1]) < 100
    assert kept[-1][0] % 2 == 0
    assert len({numbers[0] for numbers in kept}) <= 2

    for n in range(201, 240):
        talk.append({"type": "function_call", "call_id": f"c{n}", "name": "save"})
        talk.append({"type": "function_call_output", "call_id": f"c{n}", "output": f"#{n}"})
    question, *results = shown(talk)
    assert (question, results) == (200, [*range(results[0], 240)])
    assert server.prompts[-1].count("[save") == len(results) < 39
    with pytest.raises(openai.BadRequestError, match="no room"):
        respond(server, input="a" * 2000, truncation="auto")


@both_ways
def test_built_in_tools_that_the_client_runs(server, stream):
    written = {
        "shell": {"commands": ["ls"]},
        "local_shell": {"command": ["ls"]},
        "apply_patch": {"type": "create_file", "path": "a", "diff": "+b"},
        "tool_search": {"query": "notes"},
    }
    outputs = [
        {"output": [{"stdout": "first", "stderr": ""}]},
        {"output": "second"},
        {"status": "failed"},
        {"type": "tool_search_output", "tools": [FUNCTION]},
    ]
    for (name, arguments), output in zip(written.items(), outputs, strict=True):
        server.script.write(write_call("hermes", name, arguments), EOS)
        tools = [{"type": name} | ({"execution": "client"} if name == "tool_search" else {})]
        first = respond(server, stream, tools=tools)
        (made,) = (item.to_dict() for item in first.output)
        given = made.get("action") or made.get("operation") or made["arguments"]
        assert (made["type"], given | arguments) == (f"{name}_call", given)
        result = {"type": f"{name}_call_output", "call_id": made["call_id"]} | output
        respond(server, input=[result], previous_response_id=first.id, max_output_tokens=1)
        assert re.search(rf"\[{name} .*tool\n.*(first|second|failed|found)", server.prompts[-1])
    assert "save" in server.prompts[-1]


def test_tools_may_come_in_the_conversation(server):
    server.script.write(CALLS[1], EOS)
    more = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    first = respond(server, input=[more, *HELLO])
    second = respond(server, input=[more, *HELLO], previous_response_id=first.id)
    assert [first.output[0].name, second.output[0].name] == ["save", "save"]
