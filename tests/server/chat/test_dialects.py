"""Tools, thoughts and schemas, through the SDK and a real server for each family of models."""

import functools
import json
import threading
from contextlib import ExitStack
from typing import Literal

import jsonschema
import numpy as np
import openai
import pytest
from pydantic import BaseModel

from families import EOS, write_call, write_family
from quickset_engine import Options
from quickset_server.chat.conversation import Chat, Tool
from quickset_server.chat.dialects import ChatProfile, Reader, dialect_for
from quickset_server.chat.events import Answer
from quickset_server.config import Config
from servers import HELLO, server_thread

NATIVE = ["hermes", "xml", "llama", "harmony", "generic"]
PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "meta": {"type": "object"}},
    "required": ["text"],
}
ARGUMENTS = {"text": 'a "🦊" <b> \\ }\n', "meta": {"k": [1, None]}}


def tool(name="save", parameters=PARAMETERS, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


class Pet(BaseModel):
    kind: Literal["cat", "fox"]
    tame: bool


class Home(BaseModel):
    size: Literal["big", "small"]
    pet: Pet


@pytest.fixture(scope="module")
def serve(tmp_path_factory, home):
    """The family's server, with its model set to write the given text."""

    @functools.cache
    def start(name):
        options = Options(home=home, drafter="lookup", rows=16)
        config = Config(model=write_family(tmp_path_factory.mktemp(name), name), engine=options)
        return stack.enter_context(server_thread(config))

    def scripted(name, *pieces):
        server = start(name)
        server.script.write(*pieces, EOS)
        server.script.before_pass = lambda: None
        return server

    with ExitStack() as stack:
        yield scripted


def summary(choice):
    message = choice.message
    calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    thought = getattr(message, "reasoning_content", "")
    return thought, message.content or "", calls, choice.finish_reason


def ask(server, messages=HELLO, **fields):
    """The thought, text, calls and finish reason, which the stream has to agree with."""
    fields = {"model": "any", "messages": messages, "temperature": 0} | fields
    whole = summary(server.openai.chat.completions.create(**fields).choices[0])
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(stream=True, **fields):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == whole
    return whole


def prompt_of(server, **fields):
    seen = []
    server.script.before_pass = lambda: seen.extend(server.worker.unfinished.jobs.values())
    server.chat(max_tokens=1, **fields)
    return server.model.checkpoint.tokenizer.decode(seen[0].request.prompt)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("choice", ["auto", "required", "strict"])
def test_a_call_is_read(serve, name, choice):
    server = serve(name, write_call(name, "save", ARGUMENTS))
    fields = {"tool_choice": choice} if choice != "strict" else {}
    tools = [tool("other"), tool(strict=choice == "strict")]
    _, text, [(called, arguments)], reason = ask(server, tools=tools, **fields)
    assert (text, called, json.loads(arguments), reason) == ("", "save", ARGUMENTS, "tool_calls")


@pytest.mark.parametrize("name", ["hermes", "xml", "generic", "glm"])
def test_text_and_two_calls_through_the_stream_helper(serve, name):
    first, second = (write_call(name, "save", {"text": text}) for text in "ab")
    server = serve(name, f"On it.\n\n{first}\n{second}\n")
    fields = {"model": "any", "messages": HELLO, "tools": [tool()]}
    with server.openai.chat.completions.stream(**fields) as stream:
        (choice,) = stream.get_final_completion().choices
    calls = [("save", '{"text": "a"}'), ("save", '{"text": "b"}')]
    assert summary(choice) == ("", "On it.", calls, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2


@pytest.mark.parametrize("name", ["hermes", "xml", "generic"])
@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_parallel_calls_can_be_ruled_out(serve, name, parallel, count):
    call = write_call(name, "save", {"text": "a"})
    server = serve(name, f"Sure.\n{call}\n{call}")
    reply = ask(server, tools=[tool(strict=parallel)], parallel_tool_calls=parallel)
    assert reply == ("", "Sure.", [("save", '{"text": "a"}')] * count, "tool_calls")


@pytest.mark.parametrize("name", [*NATIVE, "glm"])
@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "Home"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("Home")]}},
    ],
    ids=["named", "allowed"],
)
def test_a_model_that_babbles_is_made_to_call(serve, name, choice):
    server = serve(name, "~")
    tools = [tool(strict=True), openai.pydantic_function_tool(Home)]
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    reply = server.openai.chat.completions.parse(model="any", messages=HELLO, seed=1, **fields)
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Home)
    assert reply.choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("strict", [False, True])
def test_an_answer_needs_no_call(serve, name, strict):
    header = "<|channel|>final<|message|>" if name == "harmony" else ""
    server = serve(name, header + "1 <tool 2 \n")
    assert ask(server, tools=[tool(strict=strict)]) == ("", "1 <tool 2 \n", [], "stop")


def test_with_tool_choice_none_the_model_sees_no_tools(serve):
    server = serve("hermes", "ok")
    assert "save" in prompt_of(server, tools=[tool()])
    assert "save" not in prompt_of(server, tools=[tool()], tool_choice="none")


@pytest.mark.parametrize("name", NATIVE)
def test_the_name_and_arguments_are_sent_before_the_call_ends(serve, name):
    server, passes = (
        serve(name, write_call(name, "save", {"text": "x" * 400})),
        threading.Semaphore(20),
    )
    server.script.before_pass = lambda: passes.acquire(timeout=30)
    stream = server.chat(stream=True, tools=[tool()], timeout=20)
    deltas = (call for chunk in stream for call in chunk.choices[0].delta.tool_calls or ())
    first = next(deltas)
    assert (first.index, first.id[:5], first.function.name) == (0, "call_", "save")
    assert any("xx" in delta.function.arguments for delta in deltas)
    passes.release(1000)
    assert list(deltas)


@pytest.mark.parametrize("name", NATIVE)
def test_a_call_that_is_cut_off(serve, name):
    server = serve(name, write_call(name, "save", {"text": "x" * 200}))
    _, text, [(_, arguments)], reason = ask(server, tools=[tool()], max_tokens=80)
    assert (text, arguments.rstrip("x"), reason) == ("", '{"text": "', "length")


@pytest.mark.parametrize("name", [*NATIVE, "glm"])
def test_a_call_that_the_model_opens_is_held_to_a_tool(serve, name):
    written = write_call(name, "Home", {"type": "object", "properties": {"size": "string"}})
    tools = [tool("Home", Home.model_json_schema() | {"additionalProperties": False})]
    tools[0]["function"]["parameters"]["$defs"]["Pet"]["additionalProperties"] = False
    _, _, [(called, arguments)], _ = ask(
        serve(name, written), tools=tools, parallel_tool_calls=False
    )
    assert called == "Home"
    Home.model_validate_json(arguments)


def test_guesses_beyond_the_trigger_are_not_taken(serve):
    """The drafter knows the wrong call, so the tree runs past the opener without a mask."""
    server = serve("hermes", "So.<tool_call>oops</tool_call>")
    fields = {"tools": [tool("ping", {"properties": {}})], "parallel_tool_calls": False}
    _, text, [(called, _)], reason = ask(server, **fields)
    assert (text, called, reason) == ("So.", "ping", "tool_calls")


def test_free_text_needs_no_mask(serve):
    server, guides = serve("hermes", "<think>a <tool_call> tag</think>Plain <|im_start|>"), []
    running = server.model.engine.scheduler.running
    server.script.before_pass = lambda: guides.extend(seq.sampler.guide for seq in running)
    assert ask(server, tools=[tool(strict=True)]) == ("a <tool_call> tag", "Plain ", [], "stop")
    assert guides
    assert not any(guides)


@pytest.mark.parametrize("name", NATIVE)
def test_how_the_text_is_divided_changes_nothing(serve, name):
    engine, rng = serve(name).model.engine, np.random.default_rng(0)
    chat = Chat(messages=HELLO, tools=[Tool("save", "", PARAMETERS)])
    dialect = dialect_for(ChatProfile(engine.tokenizer, engine.vocabulary), chat)
    thought = (
        "<|channel|>analysis<|message|>Hm<|end|>" if name == "harmony" else "<think> H m\n</think>"
    )
    whole = thought + "\n" + write_call(name, "save", ARGUMENTS) * 2 + " Done <"

    def read(pieces):
        reader, answer = Reader(dialect.parse), Answer()
        for event in [e for piece in pieces for e in reader.feed(piece)] + reader.feed("", True):
            answer.add(event)
        return answer.reasoning, answer.text, [(c.name, c.arguments) for c in answer.calls]

    for _ in range(300):
        start, end = rng.integers(len(whole), size=2)
        text = (whole[:start] + whole[start + rng.integers(4) :])[: 2 * end]
        cuts = sorted(rng.integers(len(text) + 1, size=20))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(pieces) == read([text]) == read(text), text


@pytest.mark.parametrize(
    ("name", "call", "result"),
    [
        ("hermes", "[save text=hi][save][save arguments={cut]", "tool\nA\nB<"),
        ("llama", "[save text=hi][save]", "tool\nA\nB<"),
        ("generic", '{"name": "save", "arguments": {"text": "hi"}}', "user\n<tool_response>\nA\nB"),
    ],
)
def test_calls_and_results_in_the_history(serve, name, call, result):
    calls = [
        {"id": "1", "type": "function", "function": {"name": "save", "arguments": arguments}}
        for arguments in ('{"text":"hi"}', "", "{cut")
    ]
    parts = [{"type": "text", "text": text} for text in "AB"]
    messages = [
        {"role": "system", "content": "One."},
        {"role": "developer", "content": "Two."},
        {"role": "assistant", "content": None, "tool_calls": calls, "name": None, "audio": None},
        {"role": "tool", "tool_call_id": "1", "content": parts},
    ]
    prompt = prompt_of(serve(name, "ok"), messages=messages, tools=[tool(description="Keeps it")])
    for piece in call, result, "system\nOne.\n\nTwo.", "Keeps it":
        assert piece in prompt


@pytest.mark.parametrize(
    ("name", "expected"),
    [("generic", "system A|user B|system C|user D"), ("no system", "user A  B  C  D")],
)
def test_a_system_message_is_never_dropped(serve, name, expected):
    messages = [
        {"role": r, "content": c} for r, c in zip(["system", "user"] * 2, "ABCD", strict=True)
    ]
    prompt = prompt_of(serve(name, "ok"), messages=messages)
    assert expected in prompt.replace("<|im_end|>\n<|im_start|>", "|").replace("\n", " ")


THOUGHTS = {
    "hermes": "<think>\nHm, so.\n</think>\n\n",
    "opened": "Hm, so.\n</think>\n\n",
    "harmony": "<|channel|>analysis<|message|>Hm, so.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>",
}


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_thought_is_no_content(serve, name):
    server = serve(name, THOUGHTS[name], "Yes 🦊")
    assert ask(server) == ("Hm, so.", "Yes 🦊", [], "stop")
    reply = server.chat(logprobs=True)
    assert b"".join(bytes(e.bytes) for e in reply.choices[0].logprobs.content).decode() == "Yes 🦊"
    counts = {"hermes": 11, "opened": 9, "harmony": 9}
    assert reply.usage.completion_tokens_details.reasoning_tokens == counts[name]


def test_a_thought_that_is_cut_off(serve):
    server = serve("opened", "abcdefghijklmnop")
    assert ask(server, max_tokens=6) == ("abcdef", "", [], "length")
    usage = server.chat(max_completion_tokens=10).usage
    assert usage.completion_tokens_details.reasoning_tokens == usage.completion_tokens == 10


def test_reasoning_effort_and_template_variables(serve):
    assert prompt_of(serve("hermes"), reasoning_effort="none").endswith("</think>\n\n")
    assert "low<|im_start|>" in prompt_of(serve("hermes"), reasoning_effort="low")
    assert "high<|im_start|>" in prompt_of(serve("harmony"), reasoning_effort="xhigh")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_of(serve("hermes"), extra_body=off).endswith("</think>\n\n")
    assert ask(serve("opened", "ok"), reasoning_effort="none") == ("", "ok", [], "stop")


@pytest.mark.parametrize("name", THOUGHTS)
def test_the_schema_binds_from_the_end_of_the_thought(serve, name):
    server = serve(name, THOUGHTS[name].rstrip(), "Sure! {")
    reply = server.openai.chat.completions.parse(model="any", messages=HELLO, response_format=Home)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content[0]) == ("Hm, so.", "{")
    assert isinstance(message.parsed, Home)


@pytest.mark.parametrize("name", ["hermes", "llama", "generic"])
def test_a_schema_and_tools_go_together(serve, name):
    fields = {"tools": [tool()], "response_format": {"type": "json_object"}}
    answer = '{"name": "<tool_call></think>"}' if name == "generic" else '{"name": "save"}'
    assert ask(serve(name, answer), **fields) == ("", answer, [], "stop")
    call = "<|python_tag|>" * (name == "llama") + write_call(name, "save", {"text": "a"})
    assert ask(serve(name, call), **fields)[2] == [("save", '{"text": "a"}')]


def test_white_space_is_bounded(serve):
    schema = Pet.model_json_schema() | {"x-guidance": {"whitespace_pattern": " +"}}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    _, text, _, reason = ask(serve("generic", " " * 500), response_format=wanted, max_tokens=200)
    jsonschema.validate(json.loads(text), schema)
    assert reason == "stop"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "text"}, "text"),
    ],
)
def test_a_schema_that_cannot_be_enforced(serve, schema, cause):
    server = serve("hermes", write_call("hermes", "save", {"a": 1}))
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    for fields in {"response_format": wanted}, {"tools": [tool("save", parameters, strict=True)]}:
        with pytest.raises(openai.BadRequestError, match=f"cannot be enforced.*{cause}") as refusal:
            server.chat(stream=True, **fields)
        assert refusal.value.param in fields
    loose = ask(server, tools=[tool("save", parameters)], tool_choice="required", max_tokens=50)
    assert loose[2][0][1].startswith('{"a": ')


@pytest.mark.parametrize(("length", "cause"), [(1600, "definitions"), (3000, "5000 values")])
def test_a_schema_that_would_overflow_the_stack(serve, length, cause):
    chain = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {str(length): {}}}
    with pytest.raises(openai.BadRequestError, match=cause):
        serve("hermes").chat(
            response_format={"type": "json_schema", "json_schema": {"schema": schema}}
        )


def test_a_model_without_a_template_only_completes(serve):
    server = serve("base", "ok")
    assert "no chat template" in server.post().json()["error"]["message"]
    assert (
        server.http.post("/v1/completions", json={"prompt": "a"}).json()["choices"][0]["text"]
        == "ok"
    )
