"""The compiled extension, which an install without a compiler lacks."""

import torch  # noqa: F401  (loaded first, so that the extension shares torch's OpenMP threads)

try:
    from .. import _native as native
except ImportError as error:
    native = None  # type: ignore[assignment]
    problem: str | None = (
        f"its C++ extension did not load ({error}). Install a C++17 compiler with OpenMP, such as "
        "g++, and reinstall layerwise; `pip install -v` shows the compiler's output"
    )
else:
    problem = None

__all__ = ["native", "problem"]
