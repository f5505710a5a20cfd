"""Compiles the C++ sources for this machine, once, into a cached extension module."""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import mlx.core as mx
from tqdm import tqdm

from .cores import usable_cores

SOURCES = Path(__file__).with_name("csrc")
MODULE = "quickset_native"
COMMON_FLAGS = ("-std=c++20", "-fPIC", "-fvisibility=hidden", "-pthread", "-DNDEBUG")
# No fused or reordered arithmetic beyond what the source spells out: see kernels.h.
KERNEL_FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")


class BuildError(RuntimeError):
    """The kernels cannot be built here. The message says why, in one line."""


@cache
def load_extension(folder: Path, arch: str) -> ModuleType:
    """Import the extension from under `folder`, building it first if need be."""
    library = folder / f"{MODULE}-{_fingerprint(arch)}.so"
    if not _is_intact(library):
        _build(_find_compiler(), arch, library)
    spec = importlib.util.spec_from_file_location(MODULE, library)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.start_threads(usable_cores())
    return module


def _find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(f"the C++ compiler {command[0]!r} was not found: install g++, or set CXX")
    return command


def _fingerprint(arch: str) -> str:
    """Covers all that the binary needs in order to run, so that machines can share a home folder.

    It asks nothing of the compiler, which may be gone once the kernels are built.
    """
    processors = Path("/proc/cpuinfo").read_text()
    features = re.findall(r"(?m)^(?:flags|Features|isa)\s*:.*", processors)[:1]
    parts = [arch, *features, *platform.libc_ver(), sysconfig.get_config_var("SOABI")]
    parts += [version("mlx"), version("nanobind")]
    parts += [path.read_text() for path in (Path(__file__), *sorted(SOURCES.iterdir()))]
    return _digest("\n".join(parts).encode())


def _is_intact(library: Path) -> bool:
    """Loading a truncated library kills the process, so each one ends with its own digest."""
    content = library.read_bytes() if library.exists() else b""
    return content[-16:] == _digest(content[:-16]).encode()


def _build(compiler: list[str], arch: str, library: Path) -> None:
    import nanobind  # installed on Linux only

    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise BuildError("Python's headers are missing: install python3-dev or python3-devel")
    mlx, binder = Path(mx.__file__).parent, Path(nanobind.include_dir()).parent
    includes = [python_headers, mlx / "include", binder / "include"]
    includes.append(binder / "ext" / "robin_map" / "include")
    # NB_DOMAIN lets this module see the array type that MLX's own module registers.
    glue = ["-O2", "-fno-strict-aliasing", "-DNB_DOMAIN=mlx", *(f"-I{path}" for path in includes)]
    units = dict.fromkeys([binder / "src" / "nb_combined.cpp", *SOURCES.glob("bind*.cpp")], glue)
    for source in sorted(SOURCES.glob("*.cpp")):
        units.setdefault(source, [arch, *KERNEL_FLAGS])

    library.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=library.parent) as work,
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        objects = {source: f"{work}/{source.stem}.o" for source in units}
        jobs = [
            pool.submit(_run, [*compiler, *COMMON_FLAGS, *flags, "-c", str(s), "-o", objects[s]])
            for s, flags in units.items()
        ]
        for job in tqdm(as_completed(jobs), "Building CPU kernels", len(jobs), unit="file"):
            job.result()
        # No search path is recorded: importing mlx.core has already loaded libmlx.so.
        linked = Path(work, library.name)
        libraries = [f"-L{mlx / 'lib'}", "-lmlx", "-pthread"]
        _run([*compiler, "-shared", *objects.values(), *libraries, "-o", str(linked)])
        content = linked.read_bytes()
        linked.write_bytes(content + _digest(content).encode())
        linked.replace(library)


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed: {cause}")
    return done.stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
