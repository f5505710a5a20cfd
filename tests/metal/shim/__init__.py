"""`mx.fast.metal_kernel` on Linux: compiles the very source that MLX generates, and runs it."""

import ctypes
import hashlib
import os
import re
import subprocess
from pathlib import Path

import mlx.core as mx
import numpy as np

from .lint import lint

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{HERE}", "-fno-strict-aliasing"]
FLAGS += ["-fsingle-precision-constant", "-ffp-contract=off", "-Werror=vla"]
SPACE = "device|constant|threadgroup"

real_kernel = mx.fast.metal_kernel


def generated_source(kernel, inputs, **options):
    """MLX writes a kernel's source without a GPU too, when it exports a call."""
    sources = []

    def note(record):
        if record.get("name") == "CustomKernel":
            sources.append(record["arguments"][1])

    mx.export_function(note, lambda *arrays: kernel(inputs=arrays, **options), *inputs)
    return sources[0]


def to_cpp(source):
    """Only the attributes and address spaces change. Then comes an entry point."""
    source, instance = re.subn(r"template \[\[host_name.*decltype\((.*)\) .*", r"//\1", source)
    name, parameters = re.search(r"\[\[kernel\]\] void (\w+)\(([^{]*)\) {", source).groups()
    function = source.rpartition("//")[2].strip() if instance else name
    arguments = []
    for parameter in parameters.split(",\n"):
        if found := re.search(r"(\w+)([*&]) \w+ \[\[buffer\((\d+)", parameter):
            kind, mark, index = found.groups()
            pointer = f"{{buffers[{index}]}}"
            arguments.append(pointer if mark == "*" else f"*({kind}*)buffers[{index}].data")
        else:
            arguments.append("thread." + re.search(r"\[\[(\w+)", parameter)[1])
    pointer = rf"(const\s+)?\b({SPACE})\s+((?:const\s+)?[\w:]+(?:<[^<>]*>)?)\s*\*"
    for pattern, replacement in [
        (r"\[\[[\w()]+\]\]", ""),
        (rf"reinterpret_cast<{pointer}>", r"shim::pointer_cast<\1\3, shim::in_\2>"),
        (pointer, r"shim::Pointer<\1\3, shim::in_\2>"),
        (
            r"\bthreadgroup (\w+) (\w+)\[([^\]]+)\];",
            r"shim::Pointer<\1, shim::in_threadgroup> \2"
            r"{shim::threadgroup_memory(sizeof(\1) * (\3), __COUNTER__)};",
        ),
        (rf"\b(?:{SPACE}|thread) ", ""),
    ]:
        source = re.sub(pattern, replacement, source)
    return f"""#include "msl.h"
{source}
extern "C" const char* run(const shim::Buffer* buffers, const uint3* sizes, bool reversed) {{
  auto kernel = [](const shim::Buffer* buffers, const shim::Thread& thread) {{
    {function}({", ".join(arguments)});
  }};
  return shim::dispatch(kernel, buffers, sizes[0], sizes[1], reversed);
}}
"""


class Shim:
    """Builds under `folder`, where later runs find their builds again."""

    def __init__(self, folder):
        self.reversed = False  # the order in which lanes and SIMD-groups take turns
        self.builds = {}
        self._folder = folder
        self._headers = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
        self._runtime = self._compile((HERE / "runtime.cpp").read_text())

    def metal_kernel(self, *definition, **named):
        kernel = real_kernel(*definition, **named)

        def call(*, inputs, **options):
            inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
            forms = [(x.dtype, x.ndim == 0, x.size < 8) for x in inputs]
            key = repr(
                (definition, named, options.get("template"), forms, options["output_dtypes"])
            )
            if key not in self.builds:
                self.builds[key] = self._build(generated_source(kernel, inputs, **options))
            return self._run(self.builds[key], inputs, **options)

        return call

    def _build(self, source):
        if findings := lint(source):
            raise RuntimeError(f"error: Metal would refuse {'; '.join(findings)}")
        run = ctypes.CDLL(self._compile(to_cpp(source), self._runtime)).run
        run.restype = ctypes.c_char_p
        return run

    def _compile(self, code, *libraries):
        digest = hashlib.sha256(repr((code, self._headers, FLAGS, libraries)).encode())
        library = self._folder / f"{digest.hexdigest()[:20]}.so"
        if not library.exists():
            partial = library.with_suffix(f".{os.getpid()}")
            command = ["g++", *FLAGS, "-xc++", "-", "-xnone", *libraries, "-o", partial]
            done = subprocess.run(command, input=code, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(done.stderr)
            partial.rename(library)
        return str(library)

    def _run(self, run, inputs, output_shapes, output_dtypes, grid, threadgroup, template=None):
        memory = [np.array(mx.contiguous(x).reshape(-1).view(mx.uint8)) for x in inputs]
        forms = list(zip(output_shapes, output_dtypes, strict=True))
        # Outputs start as NaN, so an element that no thread writes shows.
        memory += [np.full(np.prod(shape) * dtype.size, 0xFF, np.uint8) for shape, dtype in forms]
        buffers = np.array([(block.ctypes.data, block.nbytes) for block in memory], np.uintp)
        sizes = np.array([grid, np.minimum(threadgroup, grid)], np.uint32)
        if failure := run(buffers.ctypes, sizes.ctypes, self.reversed):
            raise RuntimeError(failure.decode())
        blocks = zip(memory[len(inputs) :], forms, strict=True)
        return [mx.array(block).view(dtype).reshape(shape) for block, (shape, dtype) in blocks]
