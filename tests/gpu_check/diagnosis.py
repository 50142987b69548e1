"""Runs `python -m layerwise`, which always succeeds, and fails unless both kernels work."""

import re
import sys

from tests.support.processes import python


def check(report):
    for device in ("cpu", "cuda:0"):
        if not re.search(rf"^{device} +works", report, re.M):
            sys.exit(f"error: the {device} kernel does not work")


if __name__ == "__main__":
    print(report := python("-m", "layerwise"))
    check(report)
