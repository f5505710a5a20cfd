"""Real servers on loopback: as a process, or on a thread where a test must reach into one."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from helpers import Script
from quickset_server.runtime.worker import Worker
from quickset_server.serving import Server

QUICKSET = [sys.executable, "-m", "quickset_server"]
HELLO = [{"role": "user", "content": "Hello"}]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


class Client:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def chat(self, messages=HELLO, **fields):
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def post(self, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": HELLO} | fields)

    def metric(self, name, **labels):
        """The first sample with these labels, which without `model` is the default model's."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        named = (sample for sample in samples if sample.name == f"quickset_{name}")
        return next(sample.value for sample in named if sample.labels.items() >= labels.items())


@contextmanager
def server_process(log, home, *flags, env=None, command=QUICKSET):
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "serve", "--port", "0", *flags],
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=os.environ | {"QUICKSET_HOME": str(home)} | (env or {}),
        )

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"at (http://\S+)/v1", log.read_text())

    try:
        client = Client(wait_until(address, 400)[1])
        client.process, client.log = process, log
        yield client
    finally:
        process.kill()
        process.wait()


@contextmanager
def server_thread(config, scripted=True):
    worker = Worker(config)
    server = Server(worker, config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
        client.worker, client.server, client.model = worker, server, worker.host.default
        client.script = Script(client.model.engine) if scripted else None
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(30)
            worker.stop()
