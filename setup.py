"""Builds the native kernels. All else about the package is in pyproject.toml."""

import os
import sys
from importlib import util
from pathlib import Path

from setuptools import Extension, setup

# The linker keeps the first copy of what files share, so the plainest instruction set comes first.
SOURCES = ["portable", "handler", "memory", "threads", "x86_avx2", "x86_avx512"]
FLAGS = "-std=c++17 -O3 -g0 -fno-wrapv -fvisibility=hidden -ffp-contract=fast -fno-math-errno"
# The kernels' asserts sit in inner loops, so they are compiled only if CXXFLAGS asks for them.
ASSERTS = "-UNDEBUG" if "-UNDEBUG" in os.environ.get("CXXFLAGS", "").split() else "-DNDEBUG"

jaxlib = util.find_spec("jaxlib")
headers = Path(jaxlib.origin).with_name("include") if jaxlib and jaxlib.origin else "."

routines = Extension(
    "axonal.nn.kernels.native._routines",
    sources=[f"native/{name}.cc" for name in SOURCES],
    depends=sorted(path.as_posix() for path in Path("native").rglob("*.h")),
    extra_compile_args=[*FLAGS.split(), ASSERTS, "-isystem", str(headers)],
    language="c++",
    optional=True,  # Without a compiler the install succeeds, and `axonal doctor` explains.
    py_limited_api=True,  # It uses nothing of Python's, and is loaded with ctypes.
)
# An older Python may get a jaxlib that is older than these headers, so the wheel is not for it.
oldest_python = f"cp3{sys.version_info.minor}"
setup(ext_modules=[routines], options={"bdist_wheel": {"py_limited_api": oldest_python}})
