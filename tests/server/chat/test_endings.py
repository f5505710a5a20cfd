"""Where a reply ends and what counts as its answer, although a round accepts 16 tokens."""

import pytest
from test_dialects import ask, summary, tool

from families import EOS, write_call, write_family
from quickset_engine import Options
from quickset_server.config import Config
from servers import HELLO, server_thread

CONTROL = "<|im_start|>"
CALL = write_call("xml", "save", {"text": "a. b", "meta": {}})
SAVED = [("save", '{"text": "a. b", "meta": {}}')]


@pytest.fixture(scope="module")
def serve(tmp_path_factory, home):
    folder = write_family(tmp_path_factory.mktemp("xml"), "xml")
    options = Options(home=home, drafter="lookup", rows=16)
    with server_thread(Config(model=folder, engine=options)) as server:

        def scripted(*pieces):
            server.script.write(*pieces, EOS)
            return server

        yield scripted


def test_a_stop_string_passes_over_the_thought(serve):
    server = serve("<think>a. b\n</think>\n\nc!d. e")
    assert ask(server, stop=[". ", "\n"]) == ("a. b", "c!d", [], "stop")
    reply = server.chat(stop=["!d. ", "c!!"], logprobs=True)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("c", 14)
    assert reply.choices[0].logprobs.content[0].token == "c"


def test_a_stop_string_passes_over_a_call(serve):
    server = serve(f"So.\n{CALL}\nc. d")
    assert ask(server, tools=[tool()], stop=[". ", "\n"]) == ("", "So.c", SAVED, "tool_calls")
    assert ask(server, tools=[tool()], stop="o") == ("", "S", [], "stop")


def test_a_stop_string_that_is_a_tag_ends_the_reply_there(serve):
    assert ask(serve("<think>a</think>b"), stop="</think>") == ("a", "", [], "stop")
    reply = ask(serve(CALL, "\n", CALL), tools=[tool()], stop="</tool_call>")
    assert reply == ("", "", SAVED, "tool_calls")


@pytest.mark.parametrize("stop", [CONTROL, f"{CONTROL}us", f"\n{CONTROL}"])
def test_a_control_token_is_a_stop_string(serve, stop):
    server, text = serve("a\n", CONTROL, "user"), "a" if stop[0] == "\n" else "a\n"
    assert ask(server, stop=stop) == ("", text, [], "stop")
    body = {"prompt": "x", "stop": stop}
    assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == text


def test_a_control_token_that_stops_nothing_stays_unseen(serve):
    assert ask(serve("a", CONTROL, "b"), stop=f"{CONTROL}user")[1] == "ab"


@pytest.mark.parametrize("cut", ["token", "tag", "limit"])
def test_a_call_that_is_cut_never_looks_whole(serve, cut):
    server = serve(CALL)
    fields = {
        "token": {"extra_body": {"stop_token_ids": server.model.engine.tokenizer.encode("b")}},
        "tag": {"stop": "</parameter>"},
        "limit": {"max_tokens": CALL.index("<parameter=meta") - len("<tool_call>") + 1},
    }[cut]
    _, _, [(_, arguments)], reason = ask(server, tools=[tool()], **fields)
    assert (arguments[:11], arguments.count("}"), reason) == ('{"text": "a', 0, "length")


def test_messages_names_the_stop_string_of_the_answer(serve):
    body = {"messages": HELLO, "max_tokens": 50, "stop_sequences": ["y", "b"]}
    reply = serve("<think>y</think>abc").http.post("/v1/messages", json=body).json()
    assert (reply["content"][-1]["text"], reply["stop_sequence"]) == ("a", "b")


@pytest.mark.parametrize(
    ("reply", "thought", "text"),
    [
        ("Hmm.</think>\n\nOslo", "Hmm.", "Oslo"),
        ("Write `</think>`.", "", None),
        ("Write <think> and </think>.", "", None),
        ("<think>a</think>b</think>c", "a", "b</think>c"),
    ],
)
def test_a_thought_whose_opener_is_left_out(serve, reply, thought, text):
    whole = serve(reply).chat()
    assert summary(whole.choices[0]) == (thought, text or reply, [], "stop")
    assert bool(whole.usage.completion_tokens_details.reasoning_tokens) == bool(thought)


def test_a_closer_that_opens_the_reply_is_dropped(serve):
    assert ask(serve("</think>\n\nOslo"), reasoning_effort="none") == ("", "Oslo", [], "stop")


def test_a_closer_in_a_call_ends_no_thought(serve):
    start, end = write_call("xml", "save", {"text": "</think>"}).split("think")
    server = serve(start, "think", end)  # spelled out, as it is in a user's text
    assert ask(server, tools=[tool()]) == ("", "", [("save", '{"text": "</think>"}')], "tool_calls")
