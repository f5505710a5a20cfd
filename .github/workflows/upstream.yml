# The seam follows mlx-lm's classes, so a new release of it can take a family's trees away.
name: Newest mlx-lm

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  families:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install, then move mlx-lm alone, since the CPU kernels bind to the pinned MLX
        run: |
          python -m pip install -c constraints.txt -e '.[test]'
          python -m pip install --upgrade --no-deps mlx-lm
      - name: Hold every family to stock decoding
        run: python -m pytest -n 2 tests/engine/models
