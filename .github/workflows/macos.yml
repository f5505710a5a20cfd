# The Metal tests on a real GPU. On Linux, .ci/run runs tests/metal through the shim.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  metal:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26] # each has its own version of the Metal language
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install, and require a GPU
        run: |
          ./dev --version
          .venv/bin/python -c 'import mlx.core as mx; assert mx.metal.is_available(), "no GPU"'
      - name: Test
        run: >-
          ./dev test tests/metal tests/engine/models tests/engine/sampling tests/engine/scheduling
          tests/engine/speculation/test_same_reply.py tests/server/cli/test_doctor.py
      - name: Fail if a kernel is wrong at real sizes, or if a row's bits depend on the tree
        if: ${{ !cancelled() }}
        run: ./dev doctor --model smollm2-1.7b --quantize 4
      - name: Race stock mlx-lm
        if: ${{ !cancelled() }}
        run: ./dev bench --model HuggingFaceTB/SmolLM2-135M-Instruct --drafter lookup --tokens 32
