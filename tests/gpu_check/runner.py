"""Runs stages under one deadline, and keeps a single log file up to date while they run."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import ROOT

LOG_BYTES_PER_STAGE = 400_000
POLL_SECONDS = 0.2
SHOWN_LINES = 6


class Stage(NamedTuple):
    name: str
    command: tuple
    environment: tuple = ()  # pairs of name and value


class Phase(NamedTuple):
    """Stages that run side by side. What time they leave is shared among the later phases."""

    weight: float  # its share of the time
    stages: list[Stage]


def select(phases, names):
    chosen = (Phase(weight, [s for s in stages if s.name in names]) for weight, stages in phases)
    return [phase for phase in chosen if phase.stages]


def run(phases, folder, seconds, environment=()):
    """Returns each stage's verdict. A stage that fails or hangs stops no other."""
    deadline = time.monotonic() + seconds
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [[_Job(stage, Path(scratch)) for stage in phase.stages] for phase in phases]
        all_jobs = [job for group in jobs for job in group]
        log = _Log(folder / "log.txt", all_jobs)
        for index, group in enumerate(jobs):
            share = phases[index].weight / sum(phase.weight for phase in phases[index:])
            now = time.monotonic()
            _run_side_by_side(group, now + share * (deadline - now), dict(environment), log)
    print("", *(job.headline() for job in all_jobs), f"The results are in {folder}", sep="\n")
    return {job.stage.name: job.verdict for job in all_jobs}


def _run_side_by_side(jobs, deadline, environment, log):
    try:
        for job in jobs:
            job.start(environment)
        while running := [job for job in jobs if job.verdict == "running"]:
            time.sleep(POLL_SECONDS)
            for job in running:
                job.poll(deadline)
            log.refresh()
    finally:
        for job in jobs:
            if job.verdict == "running":
                job.end("interrupted")
        log.refresh()


class _Job:
    """A stage's process."""

    def __init__(self, stage, scratch):
        self.stage, self.verdict = stage, "not started"
        self._output = scratch / stage.name
        self._output.touch()
        self._process = self._began = self._seconds = None

    def start(self, environment):
        self._began = time.monotonic()
        with self._output.open("w") as output:
            try:
                self._process = subprocess.Popen(
                    list(map(str, self.stage.command)),
                    cwd=ROOT,
                    env={
                        **os.environ,
                        "PYTHONUNBUFFERED": "1",
                        "PYTHONFAULTHANDLER": "1",
                        **dict(self.stage.environment),
                        **environment,
                    },
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # so that its children can be ended with it
                )
                self.verdict = "running"
            except OSError as error:
                print(error, file=output)
                self.verdict = "failed"

    def poll(self, deadline):
        if (status := self._process.poll()) is not None:
            self.end("failed" if status else "passed")
        elif time.monotonic() >= deadline:
            self.end("timed out")

    def end(self, verdict):
        # No wait follows: a process that is stuck in the driver can take long to die.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.verdict, self._seconds = verdict, time.monotonic() - self._began
        last_lines = self.output().splitlines()[-SHOWN_LINES:]
        print(f"==== {self.headline()}", *(line[:200] for line in last_lines), sep="\n", flush=True)

    def headline(self):
        duration = "" if self._seconds is None else f" after {self._seconds:.0f} s"
        return f"{self.stage.name}: {self.verdict}{duration}"

    def output(self):
        """Of a very long output, the first error and the summary matter most."""
        half = LOG_BYTES_PER_STAGE // 2
        with self._output.open("rb") as file:
            head = file.read(half)
            tail_start = max(len(head), self._output.stat().st_size - half)
            file.seek(tail_start)
            gap = b"\n[...]\n" if tail_start > len(head) else b""
            return (head + gap + file.read(half)).decode(errors="replace")


class _Log:
    def __init__(self, path, jobs):
        self._path, self._jobs, self._text = path, jobs, None

    def refresh(self):
        summary = [job.headline() for job in self._jobs]
        outputs = [f"\n==== {job.headline()}\n{job.output()}" for job in self._jobs]
        if (text := "\n".join(summary + outputs)) != self._text:
            self._path.write_text(text, encoding="utf-8")
            self._text = text
