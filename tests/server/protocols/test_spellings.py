"""What clients of llama.cpp and vLLM send: constraints, rendered prompts and code with a hole."""

import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

import tiny
from quickset_engine import Options
from quickset_server.config import Config
from servers import server_thread

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
SCHEMA = {"enum": ["left", "right"]}
GBNF = 'root ::= word "s" # a plural\r\nword ::= [a-c]{2} [s]* "\\u00e9"?\r\n'
NESTED = 'root ::= "a" root "s" | "bs"'


@pytest.fixture(scope="module")
def server(tmp_path_factory, home):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    tokenizer = Tokenizer.from_file(file := str(Path(folder, "tokenizer.json")))
    tokenizer.add_special_tokens(["<s>", *MARKERS])
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    tokenizer.save(file)
    options = Options(home=home, drafter="lookup", rows=4)
    with server_thread(Config(model=folder, engine=options)) as client:
        yield client


def deep_rule(n):
    return f"r{n} ::= " + '("a"? ' * 8 + f"r{n + 1}" + '|"b")' * 8 + "\n"


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "a"} | fields)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, '"(left|right)"'),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, '"(left|right)"'),
        ({"json_schema": SCHEMA, "grammar": ""}, '"(left|right)"'),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"structured_outputs": {"json": SCHEMA}}, '"(left|right)"'),
        ({"guided_choice": ['a "b"\\', "é/\n"]}, 'a "b"\\\\|é/\n'),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_regex": r"\d{2}/\d{2}"}, r"\d\d/\d\d"),
        ({"structured_outputs": {"regex": "[xy]z"}}, "[xy]z"),
        ({"grammar": GBNF}, "abss"),
        ({"structured_outputs": {"grammar": NESTED}}, "abss"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_every_spelling_of_a_constraint_is_enforced(server, fields, pattern):
    server.script.write("abss", "<|im_end|>")
    fields = fields | {"max_tokens": 40, "temperature": 0}
    (plain,) = complete(server, **fields).json()["choices"]
    (chat,) = server.post(**fields).json()["choices"]
    assert re.fullmatch(pattern, plain["text"])
    assert re.fullmatch(pattern, chat["message"]["content"])
    assert plain["finish_reason"] == chat["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": "root ::= " + "(" * 9000 + '"a"' + ")" * 9000},
        {"grammar": "".join(f"r{n} ::= r{n + 1}\n" for n in range(5000)) + "root ::= r0"},
        {"grammar": "root ::= r0\n" + "".join(map(deep_rule, range(900))) + "r900 ::= root"},
        {"grammar": "root ::= absent"},
        {"guided_regex": "(?=a)"},
        {"guided_regex": "(" * 9000 + ")" * 9000},
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_constraint_that_cannot_be_enforced_is_refused(server, fields):
    assert complete(server, **fields).status_code == server.post(**fields).status_code == 400


def test_a_rendered_prompt_gets_no_second_opening(server):
    counts = [complete(server, prompt=p, max_tokens=0).json()["usage"] for p in ("ab", "<s>ab")]
    assert [usage["prompt_tokens"] for usage in counts] == [3, 3]


def test_fill_in_the_middle(server, monkeypatch):
    submit, prompts = server.worker.submit, []

    def record(jobs):
        prompts.append(server.model.checkpoint.tokenizer.decode(jobs[0].request.prompt))
        submit(jobs)

    monkeypatch.setattr(server.worker, "submit", record)
    server.script.write(" x", "<|file_sep|>", "junk")
    (choice,) = complete(server, prompt="f(", suffix=")\n").json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" x", "stop")
    assert prompts == ["<s><|fim_prefix|>f(<|fim_suffix|>)\n<|fim_middle|>"]


def test_a_marker_in_a_file_or_in_unparsed_text_stays_text(server):
    reply = complete(server, prompt=MARKERS[2], suffix=MARKERS[0], max_tokens=0).json()
    assert reply["usage"]["prompt_tokens"] == 4 + len(MARKERS[2] + MARKERS[0])
    for parse, count in (True, 2), (False, 1 + len(MARKERS[0])):
        body = {"content": MARKERS[0], "add_special": True, "parse_special": parse}
        assert len(server.http.post("/tokenize", json=body).json()["tokens"]) == count
