"""Other people's programs, which check the deploy files and the chat page."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from servers import wait_until


def find(*names):
    """The first of these programs that is installed. Only CI on Linux insists on one."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    for name in names:
        if program := shutil.which(name, path=path):
            return program
    if os.environ.get("CI") == "true" and sys.platform == "linux":
        pytest.fail(f"{names[0]} is not installed; see .ci/run")
    pytest.skip(f"{names[0]} is not installed")


def output_of(name, *arguments):
    result = subprocess.run(
        [find(name), *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(command, port, log, env=None):
    """Runs a program for as long as the block lasts, which begins once it takes connections."""
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env, cwd=log.parent)

    def is_up():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_up, 120)
        yield process
    finally:
        process.terminate()
        process.wait()
