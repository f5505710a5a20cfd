"""Real servers whose tiny model writes what it likes: parameters, completions and fuzzing."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hypothesis
import pytest
import schemathesis
from pydantic.json_schema import models_json_schema
from schemathesis.checks import not_a_server_error

import tiny
from quickset_engine import Options
from quickset_server.config import Config
from quickset_server.protocols.anthropic.schema import MessageRequest
from quickset_server.protocols.openai.chat_schema import ChatRequest
from quickset_server.protocols.openai.completions import CompletionRequest
from quickset_server.protocols.openai.responses_schema import ResponseRequest
from servers import server_thread

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on completions

SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 9}, "sure": {"type": "boolean"}},
    "required": ["word", "sure"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "save", "parameters": SCHEMA}}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.8, "repetition_penalty": 1.3}
BOUND = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}
PARAMETERS = [
    {},
    PENALTIES,
    {"frequency_penalty": -1, "logit_bias": {"70": 4, "71": 4.5}},
    {"logprobs": True, "top_logprobs": 2, "n": 2},
    BOUND,
    BOUND | PENALTIES | {"logprobs": True},
    {"response_format": {"type": "json_object"}},
    {"tools": [TOOL], "tool_choice": "required", "max_tokens": 90},
    {"min_tokens": 20, "stop_token_ids": list(range(100, 140))},
    {"prediction": {"type": "content", "content": "abcd" * 9}, "logit_bias": {"64": 8, "65": 8}},
]
REQUESTS = [
    {"messages": [{"role": "user", "content": f"{i}{temperature} what now?"}], "max_tokens": 40}
    | {"temperature": temperature, "seed": i}
    | fields
    for i, fields in enumerate(PARAMETERS)
    for temperature in (0, 0.9)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    Path(folder, "generation_config.json").write_text('{"temperature": 0.7, "top_k": 100}')
    return folder


@pytest.fixture(scope="module")
def plain(model, home):
    options = Options(home=home, drafter="none", context=1024)
    with server_thread(Config(model=model, engine=options), scripted=False) as client:
        yield client


def essence(reply):
    """All that speculation, caches and neighbours must leave alone. On Metal, floats may differ."""
    assert reply.status_code == 200, reply.text
    body = json.loads(reply.text, parse_float=float if sys.platform == "linux" else lambda _: 0)
    for choice in body["choices"]:
        for call in choice["message"].get("tool_calls", ()):
            del call["id"]
    del body["usage"]["prompt_tokens_details"]
    return body["choices"], body["usage"]


def test_no_parameter_lets_speculation_change_the_reply(plain, model, checkpoint, home):
    expected = [essence(plain.post(**fields)) for fields in REQUESTS]
    options = Options(home=home, drafter=checkpoint(noise=0.05), rows=6)
    with server_thread(Config(model=model, engine=options), scripted=False) as server:
        for fields, wanted in zip(REQUESTS, expected, strict=True):
            cold, warm = server.post(**fields), server.post(**fields)
            assert essence(cold) == essence(warm) == wanted, fields
            usage = warm.json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
            assert cold.json()["timings"]["tokens_per_round"] > 1.2, fields
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda f: essence(server.post(**f)), REQUESTS)) == expected


def test_defaults_come_from_the_model(plain):
    def text(**fields):
        return plain.post(seed=1, max_tokens=30, **fields).json()["choices"][0]["message"][
            "content"
        ]

    assert text() == text(temperature=0.7, top_k=100) != text(temperature=1, top_k=0)
    assert text() != text(frequency_penalty=-2)
    assert text() != text(repeat_penalty=9) == text(repetition_penalty=9)
    assert text() != text(logit_bias=[[70, 9]]) == text(logit_bias={"70": 9})


def test_streamed_choices_and_logprobs_equal_the_whole_ones(plain):
    fields = {"n": 3, "seed": 5, "logprobs": True, "top_logprobs": 2, "max_tokens": 20}
    whole = plain.chat(**fields)
    choices = [chunk.choices[0] for chunk in plain.chat(stream=True, **fields)]
    for choice in whole.choices:
        own = [c for c in choices if c.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        entries = [entry for c in own if c.logprobs for entry in c.logprobs.content]
        assert [e.bytes for e in entries] == [e.bytes for e in choice.logprobs.content]
        assert all(len(e.top_logprobs) == 2 and e.logprob < 0 for e in entries)
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (24, 60)


def test_usage_counts_the_prediction(plain):
    fields = {"logit_bias": {"64": 100}, "max_tokens": 6}
    reply = plain.chat(prediction={"type": "content", "content": "aaaaaabcd"}, **fields)
    details = reply.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (6, 3)


def complete(server, prompt, **fields):
    return server.openai.completions.create(model="any", prompt=prompt, temperature=0, **fields)


def test_every_form_of_prompt(plain):
    texts = [complete(plain, prompt).choices[0].text for prompt in ("abc", "de")]
    assert complete(plain, [64, 65, 66]).choices[0].text == texts[0] != texts[1]
    for prompts in ["abc", "de"], [[64, 65, 66], [67, 68]]:
        reply = complete(plain, prompts, n=2)
        assert [choice.text for choice in reply.choices] == [texts[0]] * 2 + [texts[1]] * 2
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 64)
    chunks = complete(plain, [64, 65, 66], stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "abc" + texts[0]


def test_echo_scores_a_continuation_as_evaluation_harnesses_do(plain):
    letters = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 50)}
    (written,) = complete(plain, "é!", max_tokens=5, logprobs=0, **letters).choices
    assert written.logprobs.text_offset == [2, 3, 4, 5, 6]
    (echoed,) = complete(plain, "é!" + written.text, max_tokens=1, logprobs=1, echo=True).choices
    table = echoed.logprobs
    assert table.tokens[:-1] == ["bytes:\\xc3", "bytes:\\xa9", "!", *written.text]
    assert table.text_offset == [0, 0, 1, 2, 3, 4, 5, 6, 7]
    assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
    assert table.token_logprobs[3:-1] == pytest.approx(written.logprobs.token_logprobs, abs=1e-3)
    assert table.token_logprobs[-1] == max(table.top_logprobs[-1].values())
    only = complete(plain, "abc", max_tokens=0, logprobs=1, echo=True)
    assert (only.choices[0].logprobs.tokens, only.usage.completion_tokens) == (["a", "b", "c"], 0)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": [-1]}, "token ids"),
        ({"prompt": [2**70]}, "token ids"),
        ({"prompt": ["a"] * 65, "n": 2}, "128"),
        ({"suffix": "x"}, "suffix"),
        ({"logprobs": 21}, "logprobs"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_wrong_completions_are_refused(plain, fields, named):
    reply = plain.http.post("/v1/completions", json={"prompt": "a"} | fields)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", ChatRequest),
        ("/v1/completions", CompletionRequest),
        ("/v1/responses", ResponseRequest),
        ("/v1/messages", MessageRequest),
    ],
)
def test_no_body_causes_a_server_error(plain, path, body):
    refs = "#/components/schemas/{model}"
    root, definitions = models_json_schema([(body, "validation")], ref_template=refs)
    content = {"application/json": {"schema": root[body, "validation"]}}
    post = {"requestBody": {"required": True, "content": content}, "responses": {}}
    document = {"openapi": "3.1.0", "info": {"title": "", "version": ""}}
    document |= {"paths": {path: {"post": post}}, "components": {"schemas": definitions["$defs"]}}
    operation = schemathesis.openapi.from_dict(document)[path]["POST"]
    modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @hypothesis.settings(
        max_examples=40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.one_of(modes))
    def send(case):
        if isinstance(case.body, dict):
            case.body |= {"max_tokens": 2, "max_output_tokens": 2}
        response = case.call(base_url=plain.url)
        case.validate_response(response, checks=[not_a_server_error])
        assert "server_error" not in response.text

    send()
