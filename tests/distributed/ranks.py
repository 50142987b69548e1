"""Run as a module by torchrun: every scenario for this number of ranks, on gloo.

Starting ranks is slow, so one set of them runs all the scenarios. Each rank writes the
names of those that it passed, as JSON.
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from .scenarios import scenarios


def main(folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    passed = []
    for name, scenario in scenarios(dist.get_world_size()).items():
        print(name, flush=True)
        scenario(folder / name)
        passed.append(name)
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(passed))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
