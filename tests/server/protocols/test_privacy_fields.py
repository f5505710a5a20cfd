"""The fields that say who may reuse a request's text, and whether it may be kept on disk."""

import json

import pytest

from quickset_engine import Options
from quickset_server.config import Config
from servers import server_thread

SYSTEM, SECRET = "You keep the accounts of a small firm.", "The code of the safe is 4711."


@pytest.fixture(scope="module")
def send(checkpoint, home):
    """Post a chat in one of the protocols. Return its sequence, and how it spells tokens."""
    config = Config(model=checkpoint(), engine=Options(home=home, drafter="none"))
    with server_thread(config, scripted=False) as server:
        engine, seqs = server.model.engine, []
        submit = engine.submit
        engine.submit = lambda request: seqs.append(submit(request)) or seqs[-1]

        def post(route="chat/completions", system=SYSTEM, text=SECRET, **fields):
            user = {"role": "user", "content": text}
            body = {
                "chat/completions": {"messages": [{"role": "system", "content": system}, user]},
                "messages": {"system": system, "messages": [user]},
                "responses": {"instructions": system, "input": text, "max_output_tokens": 1},
                "completions": {"prompt": text},
            }[route]
            reply = server.http.post(f"/v1/{route}", json=body | {"max_tokens": 1} | fields)
            assert reply.status_code == 200, reply.text
            return seqs[-1]

        post.decode = engine.tokenizer.decode
        yield post


def claude_code(device, conversation, **more):
    ids = {"device_id": device, "account_uuid": "", "session_id": conversation}
    return {"metadata": {"user_id": json.dumps(ids | more)}}


@pytest.mark.parametrize(
    ("route", "first", "same", "other"),
    [
        ("chat/completions", {"user": "a"}, {"safety_identifier": "a"}, {"user": "b"}),
        ("responses", {"safety_identifier": "c"}, {"metadata": {"user_id": "c"}}, {}),
        (
            "messages",
            claude_code("d", "1"),
            claude_code("d", "2", cc_entrypoint="sdk-cli"),
            claude_code("e", "1"),
        ),
        (
            "messages",
            {"metadata": {"user_id": "user_f_account__session_1"}},
            {"user": "user_f_account__session_2"},
            {"metadata": {"user_id": "user_g_account__session_1"}},
        ),
    ],
)
def test_users_share_their_opening_and_no_more(send, route, first, same, other):
    request = send(route, **first).request
    assert SYSTEM in (opening := send.decode(request.prompt[: request.opening]))
    assert opening.endswith("user\n")
    assert send(route, **other).cached_tokens == request.opening
    assert send(route, **same).cached_tokens == len(request.prompt) - 1


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_a_salt_shares_nothing(send, route):
    send(route, user="pepper")
    assert not send(route, cache_salt="pepper", user="pepper").cached_tokens
    assert not send(route, cache_salt="other").cached_tokens
    assert send(route, cache_salt="pepper").cached_tokens


def test_tools_are_part_of_the_opening(send):
    tools = [{"type": "function", "function": {"name": "open_safe"}}]
    request = send(tools=tools).request
    assert "open_safe" in send.decode(request.prompt[: request.opening])
    assert send.decode(request.prompt[request.opening :]).startswith(SECRET)


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_what_may_go_to_disk(send, route):
    opening = send(route).request.opening
    for fields, expected in [
        ({}, None),
        ({"store": True, "cache_prompt": True, "prompt_cache_retention": "24h"}, None),
        ({"store": False}, opening),
        ({"store": False, "cache_salt": "s"}, opening),
        ({"store": False, "cache_prompt": False}, 0),
        ({"prompt_cache_retention": "in_memory"}, 0),
        ({"prompt_cache_retention": "in-memory"}, 0),
    ]:
        assert send(route, **fields).request.disk_tokens == expected
