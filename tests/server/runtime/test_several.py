"""Several models on one server: their names, their turns at the memory, and their failures."""

import asyncio
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import tiny
from helpers import find_models
from quickset_engine import LoadError, Options
from quickset_engine.checkpoints import hub
from quickset_engine.encoders import EncoderCheckpoint
from quickset_engine.loading.plan import plan_load
from quickset_server.config import Config
from quickset_server.http.errors import ApiError
from quickset_server.runtime.services import Services
from servers import HELLO, server_thread, wait_until

CONTEXT = 1024
FIXTURES = Path(tiny.__file__).parent / "fixtures"
BERT = str(FIXTURES / "encoders" / "bert")


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """As LM Studio lays its models out. The weights outweigh all else, as real ones do."""
    root = tmp_path_factory.mktemp("shelf")
    for seed, name in enumerate(["ant", "bee", "cat"]):
        tiny.write_model(root / "maker" / name, seed=seed, intermediate_size=2048)
    (root / "maker" / "old").mkdir()
    (root / "maker" / "old" / "model.gguf").touch()
    return root


@pytest.fixture
def serve(shelf, home):
    @contextmanager
    def start(room_for=None, shelf=shelf, disk_cache=0, **settings):
        """`room_for` counts models, each with one full context."""
        default = str(shelf / "maker" / "ant")
        options = Options(home=home, rows=4, context=CONTEXT, disk_cache=disk_cache)
        if room_for:
            plan = plan_load(default, options).memory
            each = plan.weights + plan.needed(CONTEXT)
            limit = plan.working(CONTEXT) + room_for * each + plan.weights // 2
            options = replace(options, memory=limit * 32 // 31)
        config = Config(model=default, engine=options, models_dirs=[shelf], **settings)
        with server_thread(config, scripted=False) as server:
            yield server

    return start


def ask(server, model, messages=HELLO, **fields):
    reply = server.post(model=model, messages=messages, **{"max_tokens": 8, "seed": 1} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def loaded(server):
    models = server.http.get("/health").json()["models"]
    return {Path(model["model"]).name for model in models if model["state"] == "loaded"}


@contextmanager
def held(server, name):
    """The model goes on being busy, in steps that do nothing, until the block ends."""
    model = server.worker.host.find(name)
    model.step = lambda: time.sleep(0.005) or []
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, server, name)
        try:
            wait_until(lambda: model.is_busy)
            yield pool
        finally:
            del model.step
        reply.result()


def test_a_request_chooses_its_model_on_every_route(serve, shelf):
    with serve() as server:
        ant = str(shelf / "maker" / "ant")
        assert [m.id for m in server.openai.models.list()] == [ant, "maker/bee", "maker/cat"]
        assert server.openai.models.retrieve("bee").max_model_len == CONTEXT
        for path in "/v1/messages/count_tokens", "/apply-template", "/tokenize":
            body = {"model": "bee", "messages": HELLO, "content": "Hello"}
            assert server.http.post(path, json=body).status_code == 200
        assert loaded(server) == {"ant"}

        for path, body in (
            ("/v1/completions", {"prompt": "Hello", "max_tokens": 2}),
            ("/v1/responses", {"input": "Hello", "max_output_tokens": 2}),
            ("/v1/messages", {"messages": HELLO, "max_tokens": 2}),
        ):
            assert (
                server.http.post(path, json=body | {"model": "BEE"}).json()["model"] == "maker/bee"
            )
        replies = {name: ask(server, name) for name in ("ant", "bee", "maker/cat", "gpt-4o")}
        assert len({json.dumps(reply["choices"]) for reply in replies.values()}) == 3
        assert replies["gpt-4o"]["model"] == ant
        assert loaded(server) == {"ant", "bee", "cat"}
        assert server.metric("request_success_total", finished_reason="length", model=ant) == 2
        assert server.metric("model_loads_total", model="maker/bee") == 1
        assert server.metric("memory_bytes", kind="weights", model="maker/cat") > 0


def test_a_name_means_its_model(serve, shelf):
    def meant(name):
        card = server.http.get(f"/v1/models/{name}").json()
        return Path(card["id"]).name if "id" in card else card["error"]["code"]

    with serve(offer=[BERT]) as server:
        server.worker.host.find("bee").aliases += ["HuggingFaceTB/SmolLM2-135M-Instruct"]
        server.worker.host.find("cat").aliases += ["claude-distil-7b"]
        names = {
            "bee": "bee:latest openai/maker/bee ollama_chat/BEE:latest smollm2:135m",
            "ant": "any quickset/local default_model local-model gpt-4o openai/gpt-5-codex o3-mini"
            " claude-opus-4-1[1m] us.anthropic.claude-3-haiku-v1:0 sonnet models/gemini-2.5-pro",
            "model_not_found": "be beee other/bee bee:q4_0 smollm2-360m smollm2-135 llama3.2"
            " mistral:latest Qwen/Qwen3-4B openai/gpt-oss-20b gpt2 gpt-4all o1x claude-distill-7b"
            " someone/claude-tuned text-embedding-nomic-embed-text-v1.5",
        }
        for model, spellings in names.items():
            assert {n: meant(n) for n in spellings.split()} == dict.fromkeys(
                spellings.split(), model
            )

        body = {"messages": HELLO, "max_tokens": 1, "input": "a"}
        for path in (
            "chat/completions",
            "completions",
            "responses",
            "messages",
            "tokenize",
            "embeddings",
        ):
            text = {"prompt": "a"} if path in ("completions", "tokenize") else {}
            reply = server.http.post(f"/v1/{path}", json=body | text | {"model": "smollm2-360m"})
            assert reply.status_code == 404
        problem = reply.json()["error"]["message"]
        assert "maker/bee, maker/cat" in problem
        assert "quickset pull smollm2-360m" in problem
        assert "Did you mean bert?" in server.post(model="berrt").text
        assert "quickset pull" not in server.post(model="a/b; rm x").text
        body = {"model": "text-embedding-3-small", "input": "a"}
        assert server.http.post("/v1/embeddings", json=body).json()["model"] == "bert"


def test_a_request_names_no_path_and_causes_no_download(serve, checkpoint, monkeypatch):
    calls = []

    def fetch(*_, local_files_only=False, **__):
        calls.append(local_files_only)
        raise FileNotFoundError

    monkeypatch.setattr(hub, "snapshot_download", fetch)
    monkeypatch.setattr(hub, "HfApi", fetch)
    with serve() as server:
        monkeypatch.setattr(
            "quickset_engine.loading.catalog.drafters_for", lambda _: ["no/drafter"]
        )
        for name in checkpoint(), "some/repository", "../maker/bee":
            assert server.post(model=name).status_code == 404
        assert calls == []
        ask(server, "bee")
        assert server.http.get("/health").json()["models"][1]["drafter"] == "lookup"
    assert set(calls) == {True}


def test_the_least_recently_used_makes_room(serve):
    with serve(room_for=2) as server:
        for name, expected in ("bee", "ant bee"), ("ant", "ant bee"), ("cat", "ant cat"):
            ask(server, name)
            assert loaded(server) == set(expected.split())


def test_conversations_resume_from_disk_and_memory_is_flat(serve):
    with serve(room_for=1, disk_cache=1 << 30) as server:
        openings = {"ant": "short" * 10, "bee": "long" * 75}
        talks = {name: [{"role": "user", "content": text}] for name, text in openings.items()}
        prompts, active = dict.fromkeys(talks, 0), []
        for name in ["bee", "ant"] * 3:
            reply = ask(server, name, talks[name], max_tokens=1)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= prompts[name]
            assert loaded(server) == {name}
            prompts[name] = reply["usage"]["prompt_tokens"] - 16
            talks[name] += [{"role": "assistant", "content": "So"}, *HELLO]
            active.append(server.metric("memory_bytes", kind="mlx_active"))
        assert max(active) - min(active) < server.model.weights / 2
        assert server.metric("disk_cache_hit_tokens_total", model="maker/bee") > 500


def test_a_model_in_use_stays_and_its_rival_goes_before_its_later_requests(serve):
    with serve(room_for=1) as server:
        order = []
        with held(server, "ant") as pool:
            for count, name in enumerate(["bee", "ant", "bee"], 2):
                pool.submit(lambda name=name: order.append(Path(ask(server, name)["model"]).name))
                wait_until(lambda count=count: server.worker.unfinished.num_requests == count)
            time.sleep(0.1)
            assert (loaded(server), order) == ({"ant"}, [])
        assert order == ["bee", "bee", "ant"]
        assert server.metric("model_loads_total", model="maker/bee") == 1


def test_models_that_fit_run_together(serve):
    with serve(room_for=2) as server, held(server, "ant"):
        ask(server, "bee")
        ask(server, "cat")
        assert loaded(server) == {"ant", "cat"}


def test_caches_of_all_models_stay_within_the_limit(serve):
    with serve(room_for=2) as server:
        models = list(server.worker.host.models.values())
        for turn, name in enumerate(["ant", "bee"] * 4):
            ask(server, name, [{"role": "user", "content": f"{turn} " * 450}], max_tokens=1)
            held = sum(m.weights + m.used + m.kept for m in models if m.state == "loaded")
            assert held + models[0].working <= server.metric("memory_limit_bytes")
        assert loaded(server) == {"ant", "bee"}


def test_a_slow_load_is_no_stall_and_streams_are_kept_alive(serve):
    with serve(stall_s=1.0, keep_alive_s=0.05) as server:
        bee, may_load = server.worker.host.models["maker/bee"], threading.Event()
        load = bee.load
        bee.load = lambda: may_load.wait(30) and load()
        body = {"model": "bee", "messages": HELLO, "max_tokens": 2, "stream": True}
        with server.http.stream("POST", "/v1/chat/completions", json=body) as stream:
            lines = stream.iter_lines()
            pings = (line for line in lines if line.startswith(":"))
            for _ in range(25):
                next(pings)
            health = server.http.get("/health").json()
            assert (health["status"], health["models"][1]["state"]) == ("ok", "loading")
            may_load.set()
            assert '"finish_reason":"length"' in "".join(lines)


@pytest.mark.parametrize("broken", ["model.safetensors", "tokenizer.json"])
def test_a_failed_load_harms_no_other_model(serve, shelf, tmp_path, broken):
    copy = shutil.copytree(shelf, tmp_path / "shelf")
    whole = (file := copy / "maker" / "bee" / broken).read_bytes()
    file.write_bytes(whole[:100])
    with serve(shelf=copy) as server:
        with held(server, "ant"):
            error = server.post(model="bee").json()["error"]
        assert error["code"] == "model_load_failed"
        assert "maker/bee" in error["message"]
        assert server.http.get("/health").json()["models"][1]["state"] == "failed"
        file.write_bytes(whole)
        ask(server, "bee")
        assert loaded(server) == {"ant", "bee"}


def test_an_idle_model_is_unloaded_and_comes_back(serve):
    with serve(idle_unload_s=0.2) as server:
        first = ask(server, "ant")
        wait_until(lambda: not loaded(server))
        name = server.model.info.name
        assert server.metric("model_loaded", model=name) == 0
        assert ask(server, "ant")["choices"] == first["choices"]


def test_what_cannot_be_offered_is_refused_at_the_start(tmp_path):
    with pytest.raises(LoadError, match="--models-dir"):
        find_models("unused", Options(), [], [tmp_path / "none"])
    drafter = FIXTURES / "drafters" / "dflash"
    with pytest.raises(LoadError, match="neither a language model nor"):
        find_models("unused", Options(), [str(drafter)], [])


def encode(server, work):
    async def run():
        service = await Services(server.worker).encoder("any", "embedding")
        return await service.start(work, tokens=1).outcome()

    return asyncio.run(run())


def test_an_encoder_takes_turns_with_replies_and_with_its_other_batches(serve):
    has_begun, may_end = threading.Event(), threading.Event()

    def endless(encoder):
        has_begun.set()
        while not may_end.is_set():
            yield
        return "ended"

    def broken(encoder):
        yield
        raise ValueError

    with serve(offer=[BERT]) as server, ThreadPoolExecutor() as pool:
        batch = pool.submit(encode, server, endless)
        try:
            assert has_begun.wait(30)
            ask(server, "ant")
            assert len(encode(server, lambda e: e.embed(e.checkpoint.texts(["a", "b"])))) == 2
            with pytest.raises(ApiError, match="failed on this request"):
                encode(server, broken)
        finally:
            may_end.set()
        assert batch.result() == "ended"
        assert server.metric("request_success_total", finished_reason="stop", model="bert") == 2
        assert "is for embeddings" in server.post(model="bert").json()["error"]["message"]


def test_an_encoder_that_does_not_fit_beside_a_reply_waits_for_its_end(serve, monkeypatch):
    with serve(room_for=1, offer=[BERT]) as server:
        monkeypatch.setattr(EncoderCheckpoint, "nbytes", server.model.weights)
        with held(server, "ant") as pool:
            batch = pool.submit(encode, server, lambda e: e.embed(e.checkpoint.texts(["a"])))
            wait_until(lambda: server.worker.unfinished.num_requests == 2)
            time.sleep(0.1)
            assert loaded(server) == {"ant"}
        assert len(batch.result()) == 1
