"""`./dev` on made-up machines, whose uv installs nothing."""

import shutil
import subprocess
from pathlib import Path

import pytest

# It notes what it is asked to do, and so does the Python of the environment that it makes.
UV = """#!/bin/sh
[ "$1" = venv ] && echo "venv $5" >>log || { echo "$1" >>log; [ ! -e offline ]; exit; }
mkdir -p "$6/bin"
printf '#!/bin/sh\\necho run >>%s/log\\n' "$PWD" >"$6/bin/python"
chmod +x "$6/bin/python"
"""


class Mac:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "log"
        shutil.copy(Path(__file__).parents[1] / "dev", folder)
        for name in "pyproject.toml", "constraints.txt":
            (folder / name).touch()
        self._write(".uv/bin/uv", UV)
        self.says(uname="Darwin", sysctl="1", sw_vers="15.4")

    def says(self, **answers):
        for name, answer in answers.items():
            self._write(f"bin/{name}", f"#!/bin/sh\necho {answer}\n")

    def dev(self, **env):
        """What uv and Python were asked to do, and the complaints."""
        self.log.write_text("")
        env["PATH"] = f"{self.folder}/bin:/usr/bin:/bin"
        done = subprocess.run(
            [self.folder / "dev", "models"], env=env, capture_output=True, text=True, check=False
        )
        steps = self.log.read_text().splitlines()
        assert (done.returncode == 0) == ("run" in steps), done.stderr
        return steps, done.stderr

    def _write(self, name, text):
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)


@pytest.fixture
def mac(tmp_path):
    return Mac(tmp_path)


def test_a_mac_gets_an_arm_python_once(mac):
    assert mac.dev()[0] == ["venv cpython-3.12-macos-aarch64", "pip", "run"]
    assert mac.dev()[0] == ["run"]


@pytest.mark.parametrize(
    ("answers", "cause"), [({"sysctl": ""}, "Intel processor"), ({"sw_vers": "13.6"}, "macOS 14")]
)
def test_what_cannot_work_is_explained_before_anything_is_made(mac, answers, cause):
    mac.says(**answers)
    steps, complaint = mac.dev()
    assert not steps
    assert cause in complaint


def test_a_failed_update_keeps_the_environment_and_is_tried_again(mac):
    mac.dev()
    (mac.folder / "constraints.txt").write_text("newer")
    (offline := mac.folder / "offline").touch()
    assert "the install failed" in mac.dev()[1]
    offline.unlink()
    assert mac.dev()[0] == ["pip", "run"]


def test_python_is_honoured_when_there_is_an_environment_already(mac):
    mac.dev()
    assert mac.dev(PYTHON="mine")[0][0] == "venv mine"
    assert mac.dev(PYTHON="mine")[0] == ["run"]
