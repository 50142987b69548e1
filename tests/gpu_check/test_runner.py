"""Whatever the stages do, the runner ends on time and leaves what they printed."""

import fcntl
import sys
import time

import pytest

from . import runner, stages
from .__main__ import CARD_SECONDS
from .runner import Phase, Stage

HANG = "import time; time.sleep(600)"


def stage(name, code):
    return Stage(name, (sys.executable, "-c", code))


class FastClock:
    """Passes the time that the runner sleeps, without the wait."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_it_ends_within_ten_minutes_even_if_every_stage_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "time", clock := FastClock())
    hanging = [
        Phase(weight, [stage(real.name, HANG) for real in group])
        for weight, group in stages.phases(tmp_path, tiny=False)
    ]
    verdicts = runner.run(hanging, tmp_path, CARD_SECONDS)
    assert set(verdicts.values()) == {"timed out"}
    assert CARD_SECONDS <= clock.now < 600 - 45  # the probe and Python's start come before it
    assert " after 0 s" not in (tmp_path / "log.txt").read_text()


def test_time_that_a_phase_leaves_goes_to_the_later_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "time", FastClock())
    phases = [
        Phase(8, [Stage("missing", (tmp_path / "no-such-program",))]),
        Phase(1, [stage("first", HANG)]),
        Phase(1, [stage("second", HANG)]),
    ]
    runner.run(phases, tmp_path, 100)
    assert (tmp_path / "log.txt").read_text().splitlines()[:3] == [
        "missing: failed",
        "first: timed out after 50 s",
        "second: timed out after 50 s",
    ]


def test_a_stage_that_fails_stops_no_other(tmp_path):
    phases = [
        Phase(1, [stage("broken", "1 / 0"), stage("crashed", "import os; os.abort()")]),
        Phase(1, [stage("fine", r"import os; os.write(1, b'hello \xff')")]),
    ]
    verdicts = runner.run(phases, tmp_path, 600)
    assert verdicts == {"broken": "failed", "crashed": "failed", "fine": "passed"}
    log = (tmp_path / "log.txt").read_text("utf-8")
    assert "ZeroDivisionError" in log
    assert "hello" in log


def test_output_is_in_the_log_while_its_stage_still_runs(tmp_path):
    waits_to_read_itself = f"""
import pathlib, time
log = pathlib.Path({str(tmp_path / "log.txt")!r})
print("halfway")
while not (log.exists() and "halfway" in log.read_text()):
    time.sleep(0.05)
"""
    phases = [Phase(1, [stage("reader", waits_to_read_itself)])]
    assert runner.run(phases, tmp_path, 120) == {"reader": "passed"}


def test_a_flood_of_output_keeps_its_beginning_and_its_end(tmp_path):
    flood = stage("flood", "print('first', 'x' * 20_000_000, 'last')")
    runner.run([Phase(1, [flood])], tmp_path, 600)
    log = (tmp_path / "log.txt").read_text()
    assert "first x" in log
    assert "x last" in log
    assert len(log) < 1_000_000


@pytest.mark.timeout(120)
def test_an_interrupt_ends_the_stages_and_their_children(tmp_path, monkeypatch):
    lock, ready = tmp_path / "lock", tmp_path / "ready"
    forks = f"""
import fcntl, os
fcntl.flock(held := open({str(lock)!r}, "w"), fcntl.LOCK_EX)
os.fork()
open({str(ready)!r}, "w")
{HANG}
"""

    class InterruptedClock(FastClock):
        def sleep(self, seconds):
            time.sleep(seconds)
            if ready.exists():
                raise KeyboardInterrupt

    monkeypatch.setattr(runner, "time", InterruptedClock())
    with pytest.raises(KeyboardInterrupt):
        runner.run([Phase(1, [stage("parent", forks)])], tmp_path, 600)
    assert (tmp_path / "log.txt").read_text().startswith("parent: interrupted")
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # comes free only once both processes are gone
