"""/infill, with the bodies that llama.vim sends."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer

import tiny
from quickset_engine import Options
from quickset_server.config import Config
from servers import server_thread

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]
BODY = {
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()\n",
    "input_extra": [{"text": "x = 1\n", "time": [1, 2], "filename": "a.py"}],
    "prompt": "  re",
    "n_predict": 40,
    "stop": [],
    "n_indent": 2,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def running(tmp_path_factory, home):
    model = Path(tiny.write_model(tmp_path_factory.mktemp("coder")))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(model / "tokenizer.json"))
    options = Options(home=home, drafter="lookup", rows=4, context=256)
    with server_thread(Config(model=str(model), engine=options)) as client:
        yield client


def infill(server, **changes):
    server.script.write("st = 1\n  more\nless\n")
    return server.http.post("/infill", json=BODY | changes).json()


def test_a_middle_ends_where_its_block_does(server):
    reply = infill(server)
    assert reply.keys() == set(BODY["response_fields"]) and not reply["truncated"]
    assert reply["content"] == "st = 1\n  more\n"
    assert server.prompts == [
        "<|repo_name|>project\n<|file_sep|>a.py\nx = 1\n<|file_sep|>current\n"
        "<|fim_prefix|>def f():\n  re<|fim_suffix|>\nf()\n<|fim_middle|>"
    ]
    assert infill(server, t_max_predict_ms=1e-6)["content"] == "st = 1\n"


def test_other_files_are_read_ahead_and_give_way_to_the_cursors(server):
    extra = [{"text": "y = 2\n" * 15, "filename": "b.py"}]
    empty = dict.fromkeys(["input_prefix", "input_suffix", "prompt"], "")
    assert (
        infill(server, input_extra=extra, n_predict=0, samplers=[], response_fields=[""], **empty)
        == {}
    )
    assert infill(server, input_extra=extra)["timings/prompt_n"] < 30
    assert infill(server, input_extra=extra, input_prefix="# far\n" * 100)["truncated"]
    assert "y = 2" not in server.prompts[-1] and "  re<|fim_suffix|>\nf()" in server.prompts[-1]
