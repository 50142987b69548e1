"""Timed saves, runs that are killed outright, and checkpoints of released versions."""

import io
import resource
import shutil
import signal
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import pytest
import torch

from tests.support.processes import ROOT

from .jobs import launch, signal_in_step
from .models import tiny
from .pictures import CLASSES, VAL_IMAGES, write_folders
from .runs import (
    EVERYTHING,
    assert_identical,
    checkpoint,
    imagenet,
    job,
    log,
    scores,
    stop_after,
    train,
)

DATA = ROOT / "tests/data"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "options", "saved_step"),
    [
        (1, "--preset lamb-32k --lr 0.1", 4),
        (2, f"{EVERYTHING} --checkpoint-minutes 1e-9", 6),
    ],
)
def test_killed_and_resumed_run_is_bit_identical(folder, count, options, saved_step):
    unbroken = launch(folder, f"{options} --checkpoint-minutes 30", out="unbroken", count=count)
    kill = partial(signal_in_step, 7, signal.SIGKILL)
    run = launch(folder, options, count=count, prepare=kill, status=-signal.SIGKILL)
    assert checkpoint(run)["step"] == saved_step
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8}\n\0\0\n{"step": 1')  # as after a power cut, later still
    assert_identical(launch(folder, f"{options} --resume --workers 1", count=count), unbroken)
    last = log(run)[-1]
    assert last["val_images"] == VAL_IMAGES
    assert [last["top1"], last["top5"]] == scores(run, folder, tiny(CLASSES))


def lines_of(*steps):
    return "".join(f'{{"step": {step}}}\n' for step in steps)


SAVED_AS = {
    "clean": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "empty rows": lambda text: text.replace("\n", "\n\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("logged", [(4, 8), (4, 8, 12)])
def test_a_resume_keeps_a_log_that_an_editor_has_saved(save, logged, tmp_path):
    logs = job.Logs(tmp_path)
    for path in (logs.metrics, logs.norms):
        path.write_bytes(save(lines_of(*logged)))
    with pytest.raises(SystemExit, match="from an earlier run"):
        job.check_folder_is_free(tmp_path, resume=True)
    logs.open(8, 8)
    logs.add_epoch({"step": 12})
    logs.close()
    for path, steps in {logs.metrics: (4, 8, 12), logs.norms: (4, 8)}.items():
        assert path.read_text("utf-8-sig").replace("\n\n", "\n") == lines_of(*steps)


@pytest.mark.parametrize(
    "content",
    [lines_of(4, 8).encode("utf-16"), b'[{"step": 4}]\n', b'{\n  "step": 4\n}\n', b"step\n4\n"],
    ids=["UTF-16", "array", "indented", "CSV"],
)
def test_a_log_in_another_format_is_refused_and_kept(content, tmp_path):
    logs = job.Logs(tmp_path)
    logs.metrics.write_bytes(content)
    with pytest.raises(SystemExit, match=r"metrics\.jsonl.*JSON Lines in UTF-8"):
        logs.open(8, 8)
    logs.close()
    assert logs.metrics.read_bytes() == content


def test_saves_come_every_so_many_minutes_and_after_each_epoch(folder, monkeypatch):
    steps, saves, train_step = [], [], imagenet.train_step
    monkeypatch.setattr(imagenet, "train_step", lambda *given: steps.append(train_step(*given)))
    monkeypatch.setattr(job, "monotonic", lambda: 60 * len(steps))  # a minute for each step
    monkeypatch.setattr(torch, "save", lambda state, _: saves.append(state["step"]))
    train(folder, "--checkpoint-minutes 3")
    assert saves == [3, 4, 7, 8, 11, 12]


def assert_same_weights(weights, expected):
    """Other processors round differently, so this does not ask for the same bits."""
    for name in expected:
        # BatchNorm cancels the first bias. So its gradient is rounding error, which Adam magnifies.
        if not name.endswith(("0.bias", "1.running_mean")):
            torch.testing.assert_close(weights[name], expected[name])


def resume_released(tmp_path, version, preset, options):
    (tmp_path / "run").mkdir()
    shutil.copy(DATA / version / f"{preset}.pt", tmp_path / "run/checkpoint.pt")
    run = train(write_folders(tmp_path / "data", "png"), f"--preset {preset} {options} --resume")
    assert [metrics["epoch"] for metrics in log(run)] == [2, 3]
    return checkpoint(run), torch.load(DATA / version / "final-weights.pt")[preset]


@pytest.mark.parametrize(("preset", "lr"), [("lars-8k", 2), ("larc-adamw", 0.1)])
def test_run_of_version_0_1_resumes_on_its_own_trajectory(tmp_path, preset, lr):
    resumed, expected = resume_released(tmp_path, "recipe-v1", preset, f"--lr {lr}")
    assert_same_weights(resumed["model"], expected)


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("lars-32k", f"--lr 2 {EVERYTHING}"),
        ("lamb-32k", "--lr 0.1"),
        ("larc-adamw", "--lr 0.1"),
        ("larc-adamw-floor", "--lr 0.1"),
    ],
)
def test_run_of_version_0_2_resumes_in_mid_epoch_on_its_own_trajectory(tmp_path, preset, options):
    resumed, expected = resume_released(tmp_path, "recipe-v2", preset, options)
    for part in expected:
        assert_same_weights(resumed[part], expected[part])


@pytest.mark.parametrize(
    ("preset", "options"), [("lars-32k", f"--lr 2 {EVERYTHING}"), ("lamb-32k", "--lr 0.1")]
)
def test_published_preset_repeats_its_released_run(tmp_path, preset, options):
    run = train(write_folders(tmp_path / "data", "png"), f"--preset {preset} {options}")
    expected = torch.load(DATA / "recipe-v2/final-weights.pt")[preset]
    assert_same_weights(checkpoint(run)["model"], expected["model"])


@pytest.mark.parametrize(
    ("stop", "room", "name"), [(6, 4000, r"checkpoint\.pt"), (8, 300, r"metrics\.jsonl")]
)
def test_full_disk_is_named_and_keeps_the_last_checkpoint(folder, stop, room, name):
    """A limit on the size of files stands for it. The monitor has nothing to write."""
    options = "--resume --monitor-every 99"  # at first with nothing to resume, as in a job script
    run = stop_after(stop, folder, options)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with (
            redirect_stdout(io.StringIO()),  # pytest collects both in files
            redirect_stderr(io.StringIO()),
            pytest.raises(SystemExit, match=rf"^error: cannot write \S*{name}: File too large$"),
        ):
            train(folder, options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint(run)["step"] == stop
    assert not (run / "checkpoint.partial").exists()
    assert_identical(train(folder, options), train(folder, options, out="unbroken"))


CHANGES = {
    "removed": lambda path: path.unlink(),
    "added": lambda path: shutil.copy(path, path.with_stem("new")),
    "renamed": lambda path: path.rename(path.with_stem("new")),
    "relabelled": lambda path: path.rename(path.parent.with_name("class1") / path.name),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_images_are_refused_in_mid_epoch(folder, change):
    stop_after(2, folder)
    CHANGES[change](folder / "train/class0/7.JPEG")
    with pytest.raises(SystemExit, match="saved in mid-epoch, and training images have since"):
        train(folder, "--resume")


def test_images_may_move_in_mid_epoch_and_change_after_its_last_step(folder):
    stop_after(2, folder)
    moved = folder.rename(folder.with_name("moved"))
    stop_after(4, moved, "--resume")
    (moved / "train/class0/7.JPEG").unlink()
    assert log(train(moved, "--resume"))[-1]["step"] == 12


@pytest.mark.parametrize("options", ["", "--resume"])
def test_logs_outlive_their_checkpoint(folder, options):
    run = train(folder, "--epochs 2")
    (run / "checkpoint.pt").unlink()
    with pytest.raises(SystemExit, match=r"metrics\.jsonl is from an earlier run"):
        train(folder, options)
    assert len(log(run)) == 2


@pytest.mark.slow
def test_second_job_in_the_same_folder_is_refused(folder, monkeypatch):
    alone, train_step = train(folder, out="alone"), imagenet.train_step

    def step_and_launch(run, loader):
        train_step(run, loader)
        if run.position.step == 7:
            launch(folder, "--resume", count=2, status=1)

    monkeypatch.setattr(imagenet, "train_step", step_and_launch)
    assert_identical(train(folder), alone)
    for rank in (0, 1):
        assert "another job is using it" in (folder.parent / f"rank{rank}.txt").read_text()


def test_existing_run_is_protected(folder):
    run = train(folder)
    before = log(run)
    with pytest.raises(SystemExit, match="Add --resume"):
        train(folder)
    with pytest.raises(SystemExit, match=r"other settings: lr was 2\.0, seed was 0"):
        train(folder, "--resume --lr 1 --seed 1")
    with pytest.raises(SystemExit, match="mixup was None, cutmix was None, ema was None"):
        train(folder, f"--resume {EVERYTHING}")
    train(folder, "--resume --micro-batch-size 4")
    (run / "checkpoint.pt").write_bytes(b"damaged")
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is not a checkpoint"):
        train(folder, "--resume")
    assert log(run) == before
