"""A rehearsal runs the card's own commands, in processes where the emulator poses as a card."""

import os
from pathlib import Path

from tests.support.processes import ROOT

VARIABLE = "LAYERWISE_REHEARSAL"
IS_REHEARSAL = VARIABLE in os.environ


def environment(kernel="intact"):
    """With `kernel="idle"` the kernel does nothing, and with `"absent"` there is none."""
    path = (Path(__file__).parent / "startup", ROOT, os.environ.get("PYTHONPATH"))
    return {
        VARIABLE: kernel,
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in path if folder),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
