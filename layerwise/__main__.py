"""The command line: `python -m layerwise`."""

from __future__ import annotations

import argparse

from ._diagnosis import diagnosis


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m layerwise",
        description="Print versions, which backends work, and why the others do not.",
    ).parse_args()
    print(diagnosis())


if __name__ == "__main__":
    main()
