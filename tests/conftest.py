import functools
import os
import sys

import pytest

import tiny
from quickset_engine import Engine, Options
from quickset_engine.backends import load_backend

pytest.register_assert_rewrite("agent_clients", "drafting")

for variable in [name for name in os.environ if name.startswith("QUICKSET_")]:
    del os.environ[variable]
os.environ["QUICKSET_CONFIG"] = os.environ["OLLAMA_MODELS"] = os.devnull  # none of the user's own


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cpu_kernels") and sys.platform != "linux":
            item.add_marker(pytest.mark.skip(reason="the CPU kernels are for Linux"))


@pytest.fixture(scope="session")
def home(request, tmp_path_factory):
    """An empty QUICKSET_HOME, but for the kernels: earlier runs' builds are safe to use again."""
    folder = tmp_path_factory.mktemp("home")
    if cache := getattr(request.config, "cache", None):
        (folder / "kernels").symlink_to(cache.mkdir("kernels"))
    return folder


@pytest.fixture(scope="session")
def best_backend(home):
    backend = load_backend("auto", home)
    assert not backend.fallbacks
    return backend


@pytest.fixture(scope="session", params=["auto", "reference"])
def backend(request, home, best_backend):
    return best_backend if request.param == "auto" else load_backend("reference", home)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family="llama", **changes):
        return tiny.write_model(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def make_engine(home):
    return lambda model, **options: Engine(model, Options(home=home, **options))
