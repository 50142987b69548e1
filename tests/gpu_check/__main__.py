"""`make gpu-check`: tests, compute-sanitizer and benchmarks on a real card, in under 8 minutes.

It uses the Python at hand and needs no network. Every stage has a time limit and a log, and a
stage that fails does not stop the next.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.processes import ROOT

PYTHON = sys.executable
PYTEST = (PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
ON_THE_CARD = ("-m", "gpu", "-k", "not pytorch_optimizer")  # which need not be installed
RULE_TESTS = [
    f"tests/test_{name}.py"
    for name in ("peers", "rules", "repeatability", "ordinary_input", "bad_input", "precision")
]
FEATURE_TESTS = [
    f"tests/test_{name}.py"
    for name in (
        "wrapper",
        "checkpoints",
        "loss_scaling",
        "compat",
        "monitor",
        "rowwise",
        "backward",
    )
]
BENCHMARK = (PYTHON, "-m", "benchmarks", "--device", "cuda", "--rounds", 9)
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")


def stages(folder):
    """Lists of (name, seconds, command). Those in one list run side by side."""
    yield [("build", 60, (PYTHON, "setup.py", "build_ext", "--inplace"))]
    checks = [
        ("diagnosis", 60, (PYTHON, "-m", "layerwise")),
        ("tests-card", 200, (*PYTEST, *ON_THE_CARD, "tests/test_gpu.py")),
        ("tests-rules", 200, (*PYTEST, *ON_THE_CARD, *RULE_TESTS)),
        ("tests-features", 200, (*PYTEST, *ON_THE_CARD, *FEATURE_TESTS)),
    ]
    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in SANITIZER_TOOLS:
            flags = (f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=layerwise")
            workload = (PYTHON, "-m", "tests.support.gpu_workload")
            checks.append((tool, 200, (sanitizer, *flags, *workload)))
    else:
        print("compute-sanitizer is not on the PATH, so it is left out")
    yield checks
    yield [("benchmark", 90, (*BENCHMARK, "compare", "scaling", "--out", folder))]
    yield [("tuning", 80, (*BENCHMARK, "tuning", "--out", folder))]
    yield [("features", 40, (*BENCHMARK, "scaler", "monitor", "rowwise", "--out", folder))]


def start(name, command, folder):
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    if name in SANITIZER_TOOLS:  # or an overrun lands in memory that torch has cached
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with (folder / f"{name}.txt").open("w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        return subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, **options)


def verdict(process, deadline):
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "timed out"


def run(all_stages, folder):
    """Returns whether every stage passed. All the logs end up in one file."""
    summary, logs = {}, []
    for group in all_stages:
        began = time.monotonic()
        started = [(name, limit, start(name, command, folder)) for name, limit, command in group]
        for name, limit, process in started:
            summary[name] = verdict(process, began + limit)
            log = folder / f"{name}.txt"
            logs.append(f"==== {name}: {summary[name]}\n{log.read_text()}")
            log.unlink()
            (folder / "log.txt").write_text("\n".join(logs))
            print(
                f"==== {name}: {summary[name]}",
                *logs[-1].splitlines()[1:][-8:],
                sep="\n",
                flush=True,
            )
    print(f"\n{summary}\nThe log and the results are in {folder}")
    return set(summary.values()) == {"passed"}


def main(folder):
    probe = "import torch, cupy; assert torch.cuda.is_available(), 'torch sees no NVIDIA GPU'"
    if subprocess.run([PYTHON, "-c", probe], capture_output=True, text=True).returncode:
        sys.exit("gpu-check needs an NVIDIA card, torch and CuPy: see `python -m layerwise`")
    folder.mkdir(parents=True, exist_ok=True)
    sys.exit(not run(stages(folder), folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
