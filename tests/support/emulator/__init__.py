"""Runs kernels/cuda/step.cu on the CPU, behind the same interface as a real card.

It executes the real source, driven by the real host code. It does not execute GPU machine code, and
knows nothing of streams, flush-to-zero or speed.
"""

import ctypes
import functools
import hashlib
import itertools
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import torch

from layerwise._backends.cuda import CudaBackend, Tuning

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
SMALL = Tuning(threads=64, chunk=1024)  # two warps, and chunk edges within reach of small tensors

_COMMON_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
_KERNEL_FLAGS = {
    None: [],
    "thread": ["-g1", "-fsanitize=thread"],
    # ASan cannot follow the fibers' stacks.
    "address": [
        "-g1",
        "-fsanitize=address,undefined",
        "--param=asan-stack=0",
        "-fno-sanitize-recover=all",
    ],
}
_FAILURES = {1: "deadlock", 2: "threads at different barriers", 3: "trap"}


class EmulatorError(RuntimeError):
    pass


def build(source, *flags):
    """Compiles C++ text into a shared library, unless that has been done before."""
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    digest = hashlib.sha256(repr((source, flags, headers, _COMMON_FLAGS)).encode()).hexdigest()
    library = CACHE / f"{digest[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = [
            "g++",
            *_COMMON_FLAGS,
            f"-I{HERE}",
            "-xc++",
            "-",
            "-xnone",
            *flags,
            "-o",
            partial,
        ]
        environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
        subprocess.run(command, input=source, text=True, check=True, env=environment)
        partial.rename(library)
    return library


def build_runtime(sanitizer):
    flags = ["-O2", "-fcf-protection=none", *["-DWITH_TSAN"] * (sanitizer == "thread")]
    return build((HERE / "runtime.cpp").read_text(), *flags)


def build_kernel(source, name, defines, sanitizer):
    text = f'#include "cuda_words.h"\n{source}\nEXPORT_KERNEL({name})\n'
    flags = [f"-D{key}={value}" for key, value in defines.items()]
    runtime = str(build_runtime(sanitizer))
    return build(text, "-O1", *flags, *_KERNEL_FLAGS[sanitizer], runtime)


class EmulatedGpu:
    """Stands in for `layerwise._backends.gpu.Gpu`. Its memory is the CPU's."""

    def __init__(self, multiprocessors=2, argument_bytes=4096, sanitizer=None):
        self.multiprocessors = multiprocessors
        self.argument_bytes = argument_bytes
        self.sanitizer = sanitizer
        self.launches = []  # the name of each kernel launched
        self.graph = None  # while a list, launches are recorded in it and not run
        self._runtime = ctypes.CDLL(build_runtime(sanitizer))
        self._seeds = itertools.count()

    def reseed(self, seed):
        self._seeds = itertools.count(seed)

    def omit(self, file, line):
        self._runtime.emulator_omit(file.encode(), line)

    def atomics_in_last_launch(self):
        return self._runtime.emulator_atomics_in_last_launch()

    def compile(self, source, name, defines):
        library = ctypes.CDLL(build_kernel(source, name, defines, self.sanitizer))
        entry = getattr(library, f"emulated_{name}")

        def launch(blocks, threads, argument):
            assert argument.nbytes <= self.argument_bytes
            run = functools.partial(self.run, entry, blocks, threads, argument.tobytes())
            self.launches.append(name)
            if self.graph is None:
                run()
            else:
                self.graph.append(run)

        return launch

    def run(self, entry, blocks, threads, argument):
        seed = next(self._seeds)
        resident = random.Random(seed).choice([1, 2, 3, blocks, blocks, blocks])
        aligned = np.frombuffer(argument, np.uint8).copy()
        pointer = ctypes.c_void_p(aligned.ctypes.data)
        if status := self._runtime.emulator_launch(entry, pointer, blocks, threads, resident, seed):
            raise EmulatorError(f"{_FAILURES[status]}, with seed {seed}")

    def is_capturing(self):
        return self.graph is not None

    def upload(self, table):
        return torch.from_numpy(table.view(np.uint8)).clone()


@functools.cache
def emulated_backend(tuning=SMALL, **gpu_options):
    return CudaBackend(EmulatedGpu(**gpu_options), tuning)
