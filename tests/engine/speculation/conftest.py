"""Engines for the tiny trained drafters."""

import functools

import mlx.core as mx
import pytest

from drafting import (
    FIXTURES,
    write_target,
)


@pytest.fixture(scope="module")
def target_of(tmp_path_factory):
    @functools.cache
    def make(family, dtype):
        return write_target(tmp_path_factory.mktemp(family), family, dtype)

    return lambda name, dtype=mx.float32: make("qwen3_5" if "mtp" in name else "qwen3", dtype)


@pytest.fixture
def load(make_engine, target_of):
    """An engine whose only drafter is the named one, or one in `folder` for the same target."""

    def make(name, folder=None, dtype=mx.float32, **options):
        options = {"drafter": folder or str(FIXTURES / name), "rows": 8} | options
        engine = make_engine(target_of(name, dtype), **options)
        del engine.planner.drafters[0]  # lookup
        return engine, engine.planner.drafters[0]

    return make
