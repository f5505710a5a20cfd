"""`./dev` on made-up machines, whose Pythons install nothing."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Answers ./dev's questions as another Python would, and notes what it is asked to do.
PYTHON = """#!{real} -IS
import os, platform, shutil, sys
name, version, system, machine, log = {facts!r}
flag, *rest = sys.argv[1:]
if flag == "-c" and rest != ["import pip"]:
    sys.version_info, sys.version, sys.platform = version, name, system.lower()
    platform.system, platform.machine = lambda: system, lambda: machine
    exec(rest[0])
elif flag == "-m":
    print(name, rest[0], file=open(log, "a"))
    if rest[0] == "venv":
        os.makedirs(rest[-1] + "/bin", exist_ok=True)
        shutil.copy(__file__, rest[-1] + "/bin/python")
    sys.exit(rest[0] == "pip" and os.path.exists(log + ".offline"))
"""


class Mac:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "log"
        (folder / "bin").mkdir()
        shutil.copy(Path(__file__).parents[1] / "dev", folder)
        for name in "pyproject.toml", "constraints.txt":
            (folder / name).touch()
        for tool in "dirname", "cat", "cksum", "cut", "rm", "touch", "mktemp":
            (folder / "bin" / tool).symlink_to(shutil.which(tool))
        self.says(uname="Darwin", sysctl="1", sw_vers="15.4")

    def says(self, **answers):
        for name, answer in answers.items():
            self._write(name, f"#!/bin/sh\necho {answer}\n")

    def has(self, name, minor, machine="arm64"):
        facts = name, (3, minor, 0), "Darwin", machine, str(self.log)
        self._write(name, PYTHON.format(real=Path(sys.executable).resolve(), facts=facts))

    def dev(self, **env):
        """What the Pythons were asked to do, and the complaints."""
        self.log.write_text("")
        env["PATH"] = str(self.folder / "bin")
        done = subprocess.run(
            [self.folder / "dev", "models"], env=env, capture_output=True, text=True, check=False
        )
        steps = self.log.read_text().splitlines()
        assert (done.returncode == 0) == ("quickset_server" in "".join(steps)), done.stderr
        return steps, done.stderr

    def _write(self, name, text):
        (file := self.folder / "bin" / name).write_text(text)
        file.chmod(0o755)


@pytest.fixture
def mac(tmp_path):
    return Mac(tmp_path)


def from_scratch(python):
    return [f"{python} {module}" for module in ("venv", "pip", "quickset_server")]


@pytest.mark.parametrize("default", [(15, "arm64"), (9, "arm64"), (12, "x86_64")])
def test_a_python_without_wheels_is_passed_over(mac, default):
    mac.has("python3", *default)
    mac.has("python3.12", 12)
    assert mac.dev()[0] == from_scratch("python3.12")
    assert mac.dev()[0] == ["python3.12 quickset_server"]


@pytest.mark.parametrize(
    ("answers", "python", "cause"),
    [
        ({"sysctl": ""}, (12, "x86_64"), "Intel processor"),
        ({"sw_vers": "13.6"}, (12, "arm64"), "macOS 14"),
        ({}, (12, "x86_64"), "Rosetta"),
        ({}, (15, "arm64"), "3.11 to 3.14"),
    ],
)
def test_what_cannot_work_is_explained_before_anything_is_made(mac, answers, python, cause):
    mac.says(**answers)
    mac.has("mine", *python)
    steps, complaint = mac.dev(PYTHON="mine")
    assert not steps
    assert cause in complaint


def test_a_failed_install_is_started_afresh(mac):
    mac.has("python3", 13)
    (offline := mac.log.with_suffix(".offline")).touch()
    assert "the install failed" in mac.dev()[1]
    offline.unlink()
    assert mac.dev()[0] == from_scratch("python3")


def test_a_failed_update_keeps_the_environment(mac):
    mac.has("python3", 13)
    mac.dev()
    (mac.folder / "constraints.txt").write_text("newer")
    (offline := mac.log.with_suffix(".offline")).touch()
    mac.dev()
    offline.unlink()
    assert mac.dev()[0] == from_scratch("python3")[1:]


def test_python_is_honoured_when_there_is_an_environment_already(mac):
    mac.has("python3", 13)
    mac.has("mine", 11)
    mac.dev()
    assert mac.dev(PYTHON="mine")[0] == from_scratch("mine")
    assert mac.dev(PYTHON="mine")[0] == ["mine quickset_server"]
