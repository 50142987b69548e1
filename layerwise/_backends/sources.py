"""Finds the CUDA sources and joins them into one text."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
_LOCAL_INCLUDE = re.compile(r'#include "(.+)"')


def kernel_folder() -> Path:
    """Inside the package when installed, and beside it in a checkout."""
    for folder in (_PACKAGE / "kernels", _PACKAGE.parent / "kernels"):
        if (folder / "abi.h").is_file():
            return folder
    raise FileNotFoundError(f"the kernel sources are missing from {_PACKAGE}: reinstall layerwise")


def joined_source(name: str) -> str:
    """A file with its headers pasted in, as CuPy's disk cache does not notice changes to those."""
    folder, seen = kernel_folder(), set()

    def expand(name: str) -> list[str]:
        if name in seen:
            return []
        seen.add(name)
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate((folder / name).read_text("utf-8").splitlines(), start=1):
            if include := _LOCAL_INCLUDE.fullmatch(line):
                lines += [*expand(include[1]), f'#line {number + 1} "{name}"']
            else:
                lines.append("" if line == "#pragma once" else line)
        return lines

    return "\n".join(expand(name)) + "\n"
