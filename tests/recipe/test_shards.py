"""WebDataset tar shards."""

import signal
import sys
import tarfile
from functools import partial

import pytest

from .jobs import launch, signal_in_step
from .pictures import VAL_IMAGES, write_shards, write_tar
from .runs import assert_identical, assert_refused, log, train


@pytest.fixture
def shards(folder):
    return write_shards(folder)


def test_shards_train_as_folders_do(folder, shards):
    assert_identical(train(shards), train(folder, out="folders"))


def test_two_ranks_stop_and_resume_on_one_validation_shard(folder, shards):
    unbroken = launch(folder, out="folders", count=2)
    stop = partial(signal_in_step, 6, signal.SIGTERM)
    launch(shards, "--workers 1", count=2, prepare=stop, status=128 + signal.SIGTERM)
    run = launch(shards, "--resume", count=2)
    assert_identical(run, unbroken)
    assert log(run)[-1]["val_images"] == VAL_IMAGES


def test_folders_win_over_the_archives_that_they_came_from(folder):
    for split in ("train", "val"):
        write_tar(folder / f"ILSVRC2012_img_{split}.tar", {"n01.tar": b""})
    assert log(train(folder, "--epochs 1"))[0]["val_images"] == VAL_IMAGES


def test_stray_members_are_ignored_and_a_corrupt_image_is_named(folder, shards, capsys):
    good = (folder / "val/class0/0.JPEG").read_bytes()
    members = {"./README.md": b"", "./a.cls": b"0\r\n", "./._a.JPEG": b"", "./a.JPEG": good}
    write_tar(shards / "val-more.tar", members | {"b.jpg": good[:-100], "b.cls": b"1"})
    assert_refused(shards, "--check-images", r"1 corrupt.*\n.*b\.jpg in \S*val-more\.tar")
    assert log(train(shards, "--epochs 1 --skip-corrupt"))[0]["val_images"] == VAL_IMAGES + 1
    assert "skipped: cannot read the image b.jpg in" in capsys.readouterr().err


@pytest.mark.parametrize("past_a_header", [0, 100, 2000])
def test_cut_off_shard_is_refused(shards, past_a_header):
    path = shards / "tiny-train-01.tar"
    with tarfile.open(path) as archive:
        fourth_sample = archive.getmembers()[9].offset
    path.write_bytes(path.read_bytes()[: fourth_sample + past_a_header])
    assert_refused(shards, "--workers 1", r"^error: cannot read the shard \S*tiny-train-01\.tar")


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("val.tar", {"a.jpg": b""}, r"a in \S*val\.tar is not one image next to one \.cls"),
        ("val.tar", {"a.jpg": b"", "a.cls": b"n01"}, "holds b'n01', and not a class number"),
        ("val.tar", {"a.jpg": b"", "a.cls": b"7"}, "of class 7, but the training classes end at 6"),
        ("train.tar", {"n01.tar": b""}, "not a WebDataset shard, unpack it"),
        ("trainval.tar", {}, "has both train and val in its name"),
    ],
)
def test_bad_shard_is_refused(shards, name, members, message):
    write_tar(shards / name, members)
    assert_refused(shards, "", message)


def test_missing_shards_and_a_missing_library_are_named(shards, monkeypatch):
    (shards / "tiny-validation-00.tar").unlink()
    assert_refused(shards, "", r"none named \*val\*\.tar")
    monkeypatch.setitem(sys.modules, "webdataset", None)
    assert_refused(shards, "", "pip install webdataset")
