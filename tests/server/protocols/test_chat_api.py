"""The chat route of a real server, whose model writes what each test tells it to."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from quickset_engine import Options
from quickset_server.config import Config
from servers import HELLO, server_thread, wait_until

EOS = "<|im_end|>"
TIMINGS = {"queue_ms", "prefill_ms", "ttft_ms", "decode_ms", "draft_ms", "verify_ms"}
TIMINGS |= {"rounds", "tokens_per_round", "mean_rows"}


@pytest.fixture(scope="module")
def running(checkpoint, home):
    options = Options(home=home, drafter="lookup", rows=4, context=512, max_batch=1)
    with server_thread(Config(model=checkpoint(), engine=options, max_queue=1)) as client:
        yield client


@pytest.fixture
def server(running):
    running.script.write("red", " fo", "x ran", " 🦊語\u2028!", EOS)
    running.script.before_pass = lambda: None
    return running


def test_a_whole_reply(server, checkpoint):
    reply = server.chat()
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("red fox ran 🦊語\u2028!", "stop")
    assert (reply.model, reply.object) == (checkpoint(), "chat.completion")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (24, 16, 40)
    assert reply.timings.keys() == TIMINGS
    assert (reply.timings["rounds"], reply.timings["tokens_per_round"]) == (4, 3.75)


def test_a_streamed_reply(server):
    chunks = list(server.chat(stream=True))
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == "red fox ran 🦊語\u2028!"
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert chunks[-1].timings.keys() == TIMINGS
    assert all(chunk.usage is None for chunk in chunks)


def test_usage_comes_last_and_only_on_request(server):
    *others, last = server.chat(stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], 16)
    assert all(chunk.choices and chunk.usage is None for chunk in others)


def test_the_wire_format_suits_curl(server):
    body = "\ufeff" + json.dumps({"messages": HELLO, "stream": True}, indent=1).replace(
        "\n", "\r\n"
    )
    headers = {"content-type": "application/x-www-form-urlencoded"}
    reply = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.startswith("data: {")
    assert reply.text.endswith("}\n\ndata: [DONE]\n\n")


def test_tokens_are_sent_as_soon_as_they_are_accepted(server):
    passes = threading.Semaphore(1)
    server.script.before_pass = lambda: passes.acquire(timeout=30)
    stream = server.chat(stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "red"]
    passes.release(100)
    assert list(stream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "fox"}, "red ", "stop"),
        ({"stop": ["never", "ran"]}, "red fox ", "stop"),
        ({"max_tokens": 2}, "red fo", "length"),
        ({"max_tokens": 2.0}, "red fo", "length"),
        ({"extra_body": {"n_predict": 2}}, "red fo", "length"),
        ({"max_tokens": -1, "stop": "fox"}, "red ", "stop"),
        ({"extra_body": {"stop_token_ids": [258]}}, "red fo", "stop"),
        ({"stop": ["red", "x"], "extra_body": {"min_tokens": 1}}, "red fo", "stop"),
        ({"max_completion_tokens": 3}, "red fox ran", "length"),
        (
            {"max_tokens": 17, "extra_body": {"ignore_eos": True}},
            "red fox ran 🦊語\u2028!red",
            "length",
        ),
    ],
)
def test_endings(server, stream, fields, text, reason):
    if stream:
        with server.openai.chat.completions.stream(model="any", messages=HELLO, **fields) as events:
            events.until_done()
            (choice,) = events.current_completion_snapshot.choices
    else:
        (choice,) = server.chat(**fields).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_null_means_the_default(server):
    names = ["max_tokens", "stop", "seed", "temperature", "n", "stream", "stream_options", "tools"]
    assert server.post(**dict.fromkeys(names)).status_code == 200


def test_all_parts_and_the_developer_role_reach_the_prompt(server):
    def prompt_tokens(role, content):
        return server.chat([{"role": role, "content": content}]).usage.prompt_tokens

    parts = [{"type": "text", "text": "Code 41."}, {"type": "text", "text": "Which?"}]
    assert prompt_tokens("developer", parts) == prompt_tokens("system", "Code 41.\nWhich?")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "txet"}]}]}, "known type"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"seed": 2**63}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": [1]}, "stop"),
        ({"stop": 3}, "stop"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"n": 129}, "n"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"logit_bias": {"288": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"top_logprobs": 1}, "logprobs"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}},
            "no text matches",
        ),
        ({"tools": [{"type": "custom"}]}, "needs the field custom"),
        ({"continue_final_message": True}, "assistant"),
        ({"add_generation_prompt": False}, "continue_final_message"),
        ({"mirostat": 2}, "mirostat"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"stop_token_ids": [288]}, "stop_token_ids"),
        ({"grammar": "root ::= (a"}, "GBNF"),
        ({"json_schema": {}, "guided_choice": ["a"]}, "only one"),
        ({"tool_choice": "required"}, "tool"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "absent"),
        ({"chat_template_kwargs": {"chat_template": "mine"}}, "cannot set chat_template"),
        ({"prediction": {"type": "content", "content": "x" * 600}}, "prediction"),
    ],
    ids=str,
)
def test_wrong_values_are_refused_before_any_stream(server, stream, fields, named):
    reply = server.post(stream=stream, **fields)
    assert (reply.status_code, reply.headers["content-type"]) == (400, "application/json")
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert named in error["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "JSON"),
        (b'{"messages": [', "JSON"),
        (b"[]", "object"),
        (b'{"temperature": NaN}', "JSON"),
        (b'{"messages": "caf\xe9"}', "UTF-8"),
        (b"[" * 100_000, "recursion"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_malformed_bodies_are_refused(server, body, cause):
    reply = server.http.post("/v1/chat/completions", content=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [493, 1_000_000])
def test_a_prompt_past_the_context_is_refused(server, stream, length):
    with pytest.raises(
        openai.BadRequestError, match=r"model.s maximum context length is.*512"
    ) as refusal:
        server.chat([{"role": "user", "content": "x" * length}], stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_a_prompt_that_just_fits_gets_its_token(server):
    reply = server.chat([{"role": "user", "content": "x" * 492}])
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_unknown_routes_get_an_error_body(server):
    reply = server.http.post("/v1/chat/completion")
    assert reply.status_code == 404
    assert reply.json()["error"]["message"].endswith("did you mean /v1/chat/completions?")
    assert server.http.get("/v1/chat/completions").status_code == 405


@pytest.mark.parametrize("base", ["", "/v1/v1", "/v1/"])
def test_a_base_url_may_lack_or_repeat_its_version(server, base):
    assert server.http.post(f"{base}/chat/completions", json={"messages": HELLO}).is_success
    assert server.http.get(f"{base}/models/").json()["object"] == "list"
    assert server.http.post(f"{base}/messages", json={}).json()["type"] == "error"
    assert server.http.get(f"{base}/health").is_success


def test_a_full_queue_is_refused_and_harms_nobody(server):
    gate = threading.Event()
    server.script.before_pass = lambda: gate.wait(30)
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.chat) for _ in range(2)]
        wait_until(lambda: server.metric("num_requests_running") == 1)
        wait_until(lambda: server.metric("num_requests_waiting") == 1)
        refused = server.post(stream=True)
        assert server.http.get("/health").status_code == 200
        gate.set()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert refused.json()["error"]["code"] == "queue_full"
    assert [reply.result().usage.completion_tokens for reply in replies] == [16, 16]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work(server, stream):
    server.script.before_pass = lambda: threading.Event().wait(0.05)
    aborted = server.metric("request_success_total", finished_reason="abort")
    fields = {"messages": HELLO, "stream": stream, "ignore_eos": True}
    try:
        with server.http.stream("POST", "/v1/chat/completions", json=fields, timeout=0.3):
            pass
    except httpx.ReadTimeout:
        assert not stream
    wait_until(lambda: server.metric("request_success_total", finished_reason="abort") > aborted)
    assert server.metric("num_requests_running") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_engine_outlives_a_failed_pass(server, stream):
    failures = iter([0, 0, 1])
    server.script.before_pass = lambda: 1 / (1 - next(failures, 0))
    with pytest.raises(openai.APIError, match="engine failed"):
        list(server.chat(stream=stream))
    assert server.chat().choices[0].finish_reason == "stop"


def test_metrics_count_rounds_and_requests(server):
    names = ["decode_ms_count", "time_to_first_token_seconds_count", "generation_tokens_total"]
    names += ["accepted_tokens_per_round_count", "accepted_tokens_per_round_sum", "budget_rows_sum"]
    before = [server.metric(name) for name in names]
    server.chat()
    added = [server.metric(name) - value for name, value in zip(names, before, strict=True)]
    assert added == [1, 1, 16, 4, 15, 16]


def test_each_request_logs_one_line_without_its_text(server, caplog):
    caplog.set_level(logging.INFO, "quickset_server")
    reply = server.post(**{"temprature\nERROR": 1}).json()
    server.post(temperature="\nERROR")
    served, refused = (r.getMessage() for r in caplog.records if r.name.startswith("quickset"))
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert served.startswith(f"{reply['id']} finish=stop prompt=24 cached={cached} completion=16")
    assert f"tokens/round={reply['timings']['tokens_per_round']:.2f}" in served
    assert "temprature" in served
    assert "400" in refused
    assert not any(text in served + refused for text in ("\n", "Hello", "fox"))


def test_models_lists_the_loaded_one(server, checkpoint):
    assert [model.id for model in server.openai.models.list()] == [checkpoint()]
    assert server.openai.models.retrieve("openai/gpt-4o").id == checkpoint()
