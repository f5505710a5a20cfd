"""The graph that a Mac would run for Qwen3.5-4B, at full size. It is counted, never computed."""

import subprocess
import sys
from pathlib import Path

COUNT = """
import sys
from pathlib import Path
from on_paper import Sampling, count_launches, ours, per_round, stock, write_pair

write_pair(folder := Path(sys.argv[1]))
for start in lambda: ours(folder, False, Sampling()), lambda: stock(folder):
    print(per_round(start, count_launches).total())
"""


def test_a_plain_round_launches_no_more_than_mlx_lm(tmp_path):
    benchmarks = Path(__file__).parents[1] / "benchmarks"
    command = [sys.executable, "-c", COUNT, tmp_path]
    done = subprocess.run(command, cwd=benchmarks, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    ours, stock = map(int, done.stdout.split())
    assert 249 < ours <= stock  # so many are matmuls
