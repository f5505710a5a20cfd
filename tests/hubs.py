"""A small Hugging Face hub on loopback, whose downloads can be made to stall, break or lie."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.+))?)?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.requests, self.sent = [], 0  # the paths asked for, and the bytes of weights sent
        self.stall_at = self.drop_at = None  # an offset in a file of weights
        self.has_ranges, self.garbles = True, False
        self.stalled, self.released = threading.Event(), threading.Event()

    def publish(self, name, folder, revision="main", **more):
        """Publish a folder's files, and those of `more`, as a new commit."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths} | more
        commit = hashlib.sha1(repr((name, len(self.commits))).encode()).hexdigest()
        self.commits[commit] = {path: data for path, data in files.items() if data is not None}
        self.refs.setdefault(name, {}).update({revision: commit, commit: commit})
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        name, action, revision, path = route.groups() if route else [None] * 4
        if name not in hub.refs:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.refs[name].get(unquote(revision or "main"))):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "resolve":
            return self.send_file(commit, path, files[unquote(path)])
        listing = [listed(*file) for file in files.items()]
        body = listing if action == "tree" else {"id": name, "sha": commit}
        return self.reply(200, json.dumps(body).encode(), {})

    do_HEAD = do_GET

    def send_file(self, commit, path, data):
        hub = self.server
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD" or not path.endswith((".safetensors", ".gguf")):
            return self.reply(200, data, headers)
        asked = hub.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = (int(asked[1]), int(asked[2]) + 1) if asked else (0, len(data))
        data = data[::-1] if hub.garbles else data
        stop = end
        if hub.stall_at is not None:
            stop = min(end, max(start, hub.stall_at))
        elif hub.drop_at is not None and start < hub.drop_at < end:
            stop = hub.drop_at
        hub.sent += stop - start
        stalls = stop < end and hub.stall_at is not None
        self.reply(206 if asked else 200, data[start:stop], headers, end - start)
        if stalls:
            hub.stalled.set()
            hub.released.wait(60)
        return None

    def reply(self, status, body, headers, length=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": length or len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def listed(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | {"lfs": lfs} if path.endswith((".safetensors", ".gguf")) else entry


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.released.set()
            hub.shutdown()
