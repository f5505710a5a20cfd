"""Runs the real coding agents through `quickset launch`, with settings that point at a mock.

Each must finish a tool turn against a scripted model, while the mock gets no connection and no
host name is looked up. It needs Linux, and the agents on PATH. Everything runs in namespaces of its
own, which have no network but loopback, and in which /etc and the home folder are scratch copies.
"""

import argparse
import json
import os
import shutil
import socketserver
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from families import EOS, write_family
from helpers import spell
from quickset_engine import Options
from quickset_server.config import Config
from real_agents.cases import CASES, MOCK_PORT, RESULT, TURNS
from servers import QUICKSET, server_thread

UNSHARE = "unshare --map-root-user --net --mount --pid --mount-proc --fork --kill-child"
KEY, LAST_WORDS = "sesame", "All finished."
LIMIT_S = 180  # for one case

leaks = []


class Mock(socketserver.BaseRequestHandler):
    """Stands for a provider, a proxy and a collector alike."""

    def handle(self):
        leaks.append(self.request.recv(1 << 16).partition(b"\r")[0][:70].decode("latin-1"))
        self.request.sendall(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")


class NameServer(socketserver.BaseRequestHandler):
    """Notes each name that is looked up, and answers that there is no such host."""

    def handle(self):
        query, channel = self.request
        name = query[13:].partition(b"\0")[0]
        leaks.append("lookup of " + "".join(chr(byte) if byte > 44 else "." for byte in name))
        channel.sendto(query[:2] + b"\x81\x83" + query[4:], self.client_address)


def furnish_the_namespaces(scratch):
    for folder in "upper", "work":
        (scratch / folder).mkdir()
    layers = f"lowerdir=/etc,upperdir={scratch}/upper,workdir={scratch}/work"
    subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", "/etc"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name, text in (
        ("resolv.conf", "nameserver 127.0.0.1"),
        ("nsswitch.conf", "hosts: files dns"),
    ):
        Path("/etc", name).unlink(missing_ok=True)  # it may be a link that leads out of /etc
        Path("/etc", name).write_text(f"{text}\n")
    mock = socketserver.ThreadingTCPServer(("127.0.0.2", MOCK_PORT), Mock)
    mock.daemon_threads = True
    for server in mock, socketserver.UDPServer(("127.0.0.1", 53), NameServer):
        threading.Thread(target=server.serve_forever, daemon=True).start()


class Model:
    """Gives its first answer until the file is there. It reads no prompt, which would be slow."""

    def __init__(self, server):
        self.first_answer, self.result = "", Path()
        self._server, self._submit = server, server.worker.submit
        server.worker.submit, server.script.before_pass = self._take, self._choose

    def _take(self, jobs):
        for job in jobs:
            answer = LAST_WORDS if self.result.exists() else self.first_answer
            tokens = spell(self._server.model.engine.tokenizer, answer, EOS)
            job.request = replace(job.request, prompt=tokens)
        self._submit(jobs)

    def _choose(self):
        (seq,) = self._server.model.engine.scheduler.running
        self._server.script.tokens = list(seq.request.prompt)


def write_settings(case, home, project, model):
    paths = [project / name.replace("~", str(home)) for name in case.files]
    for path, content in zip(paths, case.files.values(), strict=True):
        text = content if isinstance(content, str) else json.dumps(content)
        assert path.resolve() == path, f"{path} may lead out of the scratch copies"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("<project>", str(project)).replace("<model>", model))
    return paths


def run(case, server, model, folder):
    """Return what went wrong, and the output."""
    home, project = folder / "home", folder / "project"
    home.mkdir(parents=True)
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HOME": str(home), "LANG": "C.UTF-8", "QUICKSET_API_KEY": KEY}
    subprocess.run(["git", "init", "--quiet", project], env=environment, check=True)
    written = write_settings(case, home, project, server.model.name)
    arguments, model.first_answer = TURNS[case.agent]
    model.result = project / RESULT
    leaks.clear()
    launch = [*QUICKSET, "launch", case.agent, "--port", server.url.rpartition(":")[2], "--"]
    with (folder / "output").open("w+") as file:
        status = subprocess.call(
            ["timeout", "--kill-after=5", str(LIMIT_S), *launch, *arguments, *case.arguments],
            cwd=project,
            env=environment | case.variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
        file.seek(0)
        output = file.read()
    for path in written:
        path.unlink(missing_ok=True)
    faults = [f"the mock got: {leak}" for leak in dict.fromkeys(leaks)]
    if case.stops_at:
        if not (status == 1 and "quickset:" in output and case.stops_at in output):
            faults.append(f"it did not stop at {case.stops_at}")
    elif status or not model.result.exists() or LAST_WORDS not in output:
        faults.append(f"it did not finish its turn, and its status is {status}")
    return faults, output


def check(cases, scratch, is_verbose):
    furnish_the_namespaces(scratch)
    folder = write_family(scratch / "tiny", "hermes")
    config = json.loads((file := Path(folder, "config.json")).read_text())
    file.write_text(json.dumps(config | {"max_position_embeddings": 1 << 18}))
    options = Options(home=scratch, kernels="reference", rows=16, max_batch=1)
    failures = 0
    with server_thread(Config(model=folder, engine=options, api_key=KEY)) as server:
        model = Model(server)
        for number, case in enumerate(cases):
            faults, output = run(case, server, model, scratch / str(number))
            failures += bool(faults)
            print(f"{'FAILED' if faults else 'ok':7}{case.agent}: {case.name}")
            print(*(f"         {fault}\n" for fault in faults), sep="", end="")
            print(output if is_verbose else "", end="", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="an agent, or a case such as 'codex: files'")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the agents' output")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    cases = [
        c for c in CASES if not flags.only or {c.agent, f"{c.agent}: {c.name}"} & {*flags.only}
    ]
    if not cases:
        parser.error("there is no such case")
    if missing := sorted({case.agent for case in cases if not shutil.which(case.agent)}):
        parser.error(f"not on PATH: {', '.join(missing)}")
    if flags.scratch and os.getpid() == 1:
        sys.exit(1 if check(cases, flags.scratch.resolve(), flags.verbose) else 0)
    with TemporaryDirectory() as scratch:
        sys.exit(subprocess.call([*UNSHARE.split(), *sys.orig_argv, "--scratch", scratch]))


if __name__ == "__main__":
    main()
