"""Builds the CPU kernel. Everything that does not vary by platform is in the two config files."""

import sys
from pathlib import Path

from setuptools import Extension, setup

# On macOS the OpenMP runtime is left unlinked, to be found in the one that torch has loaded.
COMPILE_OPENMP, LINK_OPENMP = (
    (["-Xpreprocessor", "-fopenmp"], []) if sys.platform == "darwin" else (["-fopenmp"],) * 2
)

setup(
    ext_modules=[
        Extension(
            "layerwise._native",
            sources=sorted(str(source) for source in Path("kernels").rglob("*.cpp")),
            depends=sorted(str(header) for header in Path("kernels").rglob("*.h")),
            include_dirs=["kernels"],
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-fvisibility=hidden",
                "-fno-math-errno",  # or square roots are not vectorised
                "-ffp-contract=off",  # the source says where to fuse, so that all loops round alike
                "-Wno-psabi",  # vectors are passed only to functions that are always inlined
                *COMPILE_OPENMP,
            ],
            extra_link_args=LINK_OPENMP,
            py_limited_api=True,
            optional=True,  # without a compiler, the package installs and uses plain torch
        )
    ]
)
