"""Tests, training runs and benchmarks on a real card, in at most nine minutes and eight files.

It uses the Python at hand and needs no network.
"""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

from . import rehearsal, runner, stages

CARD_SECONDS = 540  # a minute short of ten, which is a common limit for a job on a shared card
REHEARSAL_SECONDS = 1800  # only against a hang: a rehearsal says nothing about time
CARD_PROBE = "import torch, cupy; assert torch.cuda.is_available(), 'torch sees no NVIDIA GPU'"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("folder", type=Path, help="for log.txt and the benchmarks' results")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, at tiny sizes")
    parser.add_argument("--seconds", type=float, help=f"in all (default: {CARD_SECONDS})")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="leave the other stages out")
    args = parser.parse_args()

    folder = args.folder.absolute()
    phases = stages.phases(folder, tiny=args.rehearse)
    if args.only:
        names = [stage.name for phase in phases for stage in phase.stages]
        if unknown := set(args.only) - set(names):
            parser.error(f"no stage {min(unknown)!r}: choose from {', '.join(names)}")
        phases = runner.select(phases, args.only)
    if not args.rehearse and subprocess.run([sys.executable, "-c", CARD_PROBE]).returncode:
        sys.exit("gpu-check needs an NVIDIA card, torch and CuPy: see `python -m layerwise`")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stages end with us
    seconds = args.seconds or (REHEARSAL_SECONDS if args.rehearse else CARD_SECONDS)
    environment = rehearsal.environment() if args.rehearse else {}
    verdicts = runner.run(phases, folder, seconds, environment)
    if args.rehearse:
        print("This was a rehearsal on the CPU. Its figures mean nothing.")
    sys.exit(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    main()
