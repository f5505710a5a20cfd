"""Models that come and go while a server runs."""

import shutil
from pathlib import Path

import httpx
import ollama
import pytest
from huggingface_hub import constants
from langchain_ollama import OllamaEmbeddings
from typer.testing import CliRunner

import hubs
from ggufs import add_to_store, write_gguf
from quickset_engine import Options
from quickset_server.cli import app
from quickset_server.config import Config
from servers import HELLO, server_thread, wait_until

ENCODER = Path(__file__).parents[2] / "fixtures/encoders/bert"
SHORT = {"num_predict": 2}


@pytest.fixture
def server(tmp_path, monkeypatch, checkpoint, home):
    """It offers an Ollama store and a folder of LM Studio's, and has a hub of its own."""
    weights = write_gguf(tmp_path / "studio/maker/tiny-GGUF/tiny-Q8_0.gguf", kind="Q8_0")
    add_to_store(tmp_path / "store", "registry.ollama.ai/library/tiny/latest", weights)
    shutil.copytree(ENCODER, tmp_path / "studio/embedder")
    options = Options(home=home, drafter="none")
    folders = [tmp_path / "store", tmp_path / "studio"]
    with hubs.serving() as hub:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        variables = {"HF_HUB_CACHE": tmp_path / "hub", "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        config = Config(model=checkpoint(), engine=options, models_dirs=folders)
        with server_thread(config, scripted=False) as server:
            server.hub, server.ollama = hub, ollama.Client(server.url, trust_env=False)
            yield server


def loaded(server):
    return [model.model for model in server.ollama.ps().models if model.model != server.model.name]


def command(server, *arguments):
    return CliRunner().invoke(app, [*arguments, "--port", server.url.rpartition(":")[2]])


def test_load_ps_and_stop(server):
    assert (
        command(server, "load", "tiny").exit_code
        == command(server, "load", "embedder").exit_code
        == 0
    )
    assert loaded(server) == ["tiny:latest", "embedder"]
    assert "tiny:latest" in command(server, "ps").output
    assert command(server, "stop", "tiny").output == "Unloaded tiny:latest\n"
    assert loaded(server) == ["embedder"]
    assert "not served" in str(command(server, "load", "other/model").exception)


def test_keep_alive_counts_from_the_reply(server):
    assert server.ollama.chat("tiny-Q8_0", HELLO, options=SHORT, keep_alive="1h").done
    assert "in 0:59:" in (shown := command(server, "ps").output) or "in 1:00:00" in shown
    assert server.ollama.chat("tiny-Q8_0", HELLO, options=SHORT, keep_alive=0).eval_count == 2
    wait_until(lambda: not loaded(server))


def test_embeddings_in_both_forms(server):
    client = server.ollama
    vector, _ = client.embed("embedder", ["A text", "word " * 2000]).embeddings
    assert (
        vector
        == server.openai.embeddings.create(model="embedder", input="A text").data[0].embedding
    )
    assert len(client.embeddings("embedder", "A text").embedding) == len(vector)
    theirs = OllamaEmbeddings(
        model="embedder", base_url=server.url, client_kwargs={"trust_env": False}
    )
    assert theirs.embed_query("A text") == vector
    with pytest.raises(ollama.ResponseError):
        client.embed("embedder", "word " * 2000, truncate=False)


def test_a_model_is_pulled_served_and_deleted_without_a_restart(server, tmp_path):
    write_gguf(tmp_path / "files/new-Q4_0.gguf", kind="Q4_0")
    server.hub.publish("maker/new-GGUF", tmp_path / "files")
    name, client = "hf.co/maker/new-GGUF:Q4_0", server.ollama
    assert server.post(model=name).status_code == 404
    assert [step.status for step in client.pull(name, stream=True)][-1] == "success"
    assert client.chat(name, HELLO, options=SHORT).eval_count == 2
    assert server.metric("model_loaded", model="maker/new-GGUF:Q4_0") == 1
    assert client.delete(name).status == "success"
    assert server.post(model=name).status_code == 404 and not list(tmp_path.glob("hub/models--*"))


def test_a_file_that_is_added_to_a_folder_is_served(server, tmp_path):
    write_gguf(tmp_path / "studio/later.gguf")
    assert server.post(model="later", max_tokens=1).json()["model"] == "later"


def test_other_programs_stores_are_left_alone(server, tmp_path):
    assert server.ollama.pull("tiny").status == "success"
    for name in "tiny", "tiny-Q8_0", server.model.name:
        with pytest.raises(ollama.ResponseError, match="left alone"):
            server.ollama.delete(name)
    for name in str(tmp_path), "../up", "--help", "llama3.2":
        with pytest.raises(ollama.ResponseError, match="pulls from Hugging Face"):
            server.ollama.pull(name)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:3000"},
        {"Origin": "app://a"},
        {"Host": "host.docker.internal", "X-Real-IP": "192.0.2.1"},
    ],
)
def test_only_this_machine_may_pull_or_delete_and_no_page(server, headers):
    for method, path in ("POST", "/api/pull"), ("DELETE", "/api/delete"):
        reply = server.http.request(method, path, json={"model": "maker/new"}, headers=headers)
        assert reply.status_code == httpx.codes.FORBIDDEN
    assert not server.hub.requests
