"""examples/imagenet.py, on generated image folders.

As a script, this file is that recipe with two tiny models added, and a switch that kills it.
"""

import importlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torchvision.models._api import BUILTIN_MODELS

from tests.support.processes import ROOT, python

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "examples")
    imagenet = importlib.import_module("imagenet")
    data = importlib.import_module("imagenet_data")

CLASSES = 7
TRAIN_IMAGES, VAL_IMAGES = 56, 17  # a short last batch, and unequal shares for the ranks
SMALL = "--model tiny --image-size 16 --batch-size 12 --micro-batch-size 2 --workers 0 --epochs 3"
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}


def plain(num_classes):
    """No BatchNorm and no dropout, so that the split into micro-batches cannot matter."""
    layers = [nn.Conv2d(3, 16, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, num_classes))


def tiny(num_classes):
    convolution, *middle, head = plain(num_classes)
    return nn.Sequential(convolution, nn.BatchNorm2d(16), *middle, nn.Dropout(0.1), head)


def add_models(patch):
    for builder in (plain, tiny):
        patch.setattr(builder, "__module__", "torchvision.models.tiny")
        patch.setitem(BUILTIN_MODELS, builder.__name__, builder)


@pytest.fixture(autouse=True)
def _tiny_models_on_one_cpu_thread(monkeypatch):
    add_models(monkeypatch)
    monkeypatch.setattr(imagenet, "DEVICE", torch.device("cpu"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def picture(label, seed=0):
    """A noisy corner of the colour cube, in a size of its own."""
    generator = np.random.default_rng(seed)
    noise = generator.integers(100, size=(*generator.integers(20, 40, size=2), 3))
    return Image.fromarray((noise + [150 * (label >> bit & 1) for bit in range(3)]).astype("uint8"))


@pytest.fixture
def folder(tmp_path):
    for split, count in (("train", TRAIN_IMAGES), ("val", VAL_IMAGES)):
        for index in range(count):
            path = tmp_path / "data" / split / f"class{index % CLASSES}" / f"{index}.JPEG"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture(index % CLASSES, seed=count + index).save(path)
    return tmp_path / "data"


def arguments(folder, out, options):
    fixed = f"--preset lars-8k --lr 2 --monitor-every 1 {SMALL} {options}"
    return [str(folder), "--out", str(folder.parent / out), *fixed.split()]


def train(folder, options="", out="run"):
    imagenet.main(arguments(folder, out, options))
    return folder.parent / out


def launch(folder, options="", out="run", ranks=1, script=("-m", __name__), **environment):
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1 "
        "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --rdzv-conf is_host=1"
    )
    command = [*(torchrun.split() if ranks > 1 else []), *script, *arguments(folder, out, options)]
    python(*command, timeout=300, PYTHONPATH=ROOT, **ENVIRONMENT, **environment)
    return folder.parent / out


def log(run, name="metrics"):
    records = map(json.loads, (run / f"{name}.jsonl").read_text().splitlines())
    timings = ("images_per_second", "data_wait")
    return [{key: record[key] for key in record if key not in timings} for record in records]


def checkpoint(run):
    return torch.load(run / "checkpoint.pt")


def assert_identical(first, second):
    one, other = checkpoint(first), checkpoint(second)
    torch.testing.assert_close(one["model"], other["model"], rtol=0, atol=0)
    states = one["optimizer"]["state"], other["optimizer"]["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert one["scaler"] == other["scaler"]
    assert log(first) == log(second)
    assert log(first, "norms") == log(second, "norms")


def assert_refused(folder, options, message):
    with pytest.raises(SystemExit, match=message):
        train(folder, options)
    assert not (folder.parent / "run/metrics.jsonl").exists()


def scores(run, folder, model):
    """Top-1 and top-5 of the checkpoint, an image at a time."""
    model.load_state_dict(checkpoint(run)["model"])
    model.eval()
    _, val = data.load_folders(folder, 16, 1.0)
    places = []
    for image, label in (val[index, 0] for index in range(VAL_IMAGES)):
        logits = model(image[None])[0]
        places.append(int((logits > logits[label]).sum()))
    return [100 * sum(place < top for place in places) / VAL_IMAGES for top in (1, 5)]


# Training


@pytest.mark.parametrize(
    ("preset", "lr"),
    [("lars-8k", 4), ("lars-32k", 4), ("lamb-32k", 0.1), ("larc-sgd", 1), ("larc-adamw", 0.1)],
)
def test_preset_learns(folder, preset, lr):
    whole_set = "--batch-size 56 --micro-batch-size 56"  # so that BatchNorm's statistics are steady
    run = train(folder, f"--preset {preset} --lr {lr} --epochs 25 {whole_set}")
    assert log(run)[-1]["top1"] >= 80


def test_script_trains_a_resnet_and_reports(folder):
    options = "--model resnet18 --epochs 1 --micro-batch-size 6 --workers 1"
    run = launch(folder, options, script=["examples/imagenet.py"])
    assert {path.name for path in run.iterdir()} == {
        "checkpoint.pt",
        "metrics.jsonl",
        "norms.jsonl",
    }
    (metrics,) = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert (metrics["step"], metrics["val_images"]) == (TRAIN_IMAGES // 12, VAL_IMAGES)
    assert metrics["images_per_second"] > 0
    assert 0 < metrics["data_wait"] < 1
    norms = log(run, "norms")
    assert [sample["step"] for sample in norms] == [1, 2, 3, 4]
    assert norms[0]["trust_ratio/bn1.weight"] == 1 != norms[0]["trust_ratio/conv1.weight"]
    assert checkpoint(run)["model"]["conv1.weight"].is_contiguous(memory_format=torch.channels_last)
    assert checkpoint(run)["model"]["bn1.num_batches_tracked"] == 4 * 2


def test_synthetic_needs_no_data(tmp_path, capsys):
    options = f"--synthetic --preset lamb-32k {SMALL} --precision bfloat16"
    imagenet.main([*options.split(), "--out", str(tmp_path)])
    assert [metrics["step"] for metrics in log(tmp_path)] == [4, 8, 12]
    bar = capsys.readouterr().err
    assert "img/s" in bar
    assert "data wait" in bar


def test_compile_gives_the_same_checkpoint(folder, monkeypatch):
    """Traces for real, but runs the graph eagerly, as generating code takes a minute."""
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: compile(model, backend=backend))
    assert_identical(train(folder, "--compile", out="compiled"), train(folder))
    assert len(graphs) == 1


def test_schedule_is_per_step_and_scales_with_epochs(folder):
    run = train(folder, "--preset lamb-32k --lr 0.1 --epochs 9 --micro-batch-size 12")
    warmup = [0.1 * step / 8 for step in range(1, 9)]  # 20 of 90 epochs, so 2 of 9
    decay = [0.1 * (1 - step / 28) for step in range(28)]
    assert [sample["lr/0.bias"] for sample in log(run, "norms")] == pytest.approx(warmup + decay)


def recipe_for(options):
    return imagenet.make_recipe(imagenet.parse_arguments(f"--synthetic --out x {options}".split()))


def test_lars_8k_follows_the_published_schedule():
    recipe, steps = recipe_for("--preset lars-8k"), 1_281_167 // 8192
    assert (recipe.batch_size, recipe.micro_batch_size) == (8192, 64)
    places = (0, 5 * steps, 49 * steps // 2, 44 * steps)
    rates = [imagenet.learning_rate(recipe, step, steps) for step in places]
    assert rates == pytest.approx([17 / (5 * steps), 17, 1e-4 + (17 - 1e-4) / 4, 1e-4])


def test_rate_follows_the_batch_size_unless_given():
    assert recipe_for("--preset lars-8k --batch-size 2048").lr == 17 / 4
    assert recipe_for("--preset lamb-32k --batch-size 8192").lr == 0.04 / 2
    assert recipe_for("--preset lars-8k --batch-size 2048 --lr 3").lr == 3


def test_divergence_stops_the_run(folder):
    with pytest.raises(SystemExit, match="diverged in epoch 1"):
        train(folder, "--lr 1e30")
    assert not (folder.parent / "run/checkpoint.pt").exists()


# Accumulation and ranks


def assert_same_steps(run, full):
    torch.testing.assert_close(checkpoint(run)["model"], checkpoint(full)["model"])
    # LARS divides out the scale of most gradients, so the norms are compared too.
    for name in ("norms", "metrics"):
        for ours, theirs in zip(log(run, name), log(full, name), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-4)


def test_accumulated_steps_equal_full_batch_steps(folder):
    full = train(folder, "--model plain --micro-batch-size 12", out="full")
    assert_same_steps(train(folder, "--model plain"), full)


def test_two_ranks_equal_full_batch_steps_and_reduce_once_a_step(folder):
    full = train(folder, "--model plain --micro-batch-size 12", out="full")
    reductions = folder.parent / "reductions"
    assert_same_steps(launch(folder, "--model plain", ranks=2, COUNT_REDUCTIONS=reductions), full)
    assert reductions.read_text() == str(1 + 3 * 4)  # the rehearsal, then 4 steps an epoch


@pytest.mark.parametrize("ranks", [1, 2, 3, 20])
def test_each_validation_image_goes_to_one_rank(ranks):
    batches = [data.validation_batches(17, 4, rank, ranks) for rank in range(ranks)]
    indices = [index for share in batches for batch in share for index, _ in batch]
    assert sorted(indices) == list(range(17))


def test_epochs_differ_and_drop_the_short_batch():
    first, second = (
        [key for batch in data.training_batches(56, 12, 2, 0, 1, [0, epoch]) for key in batch]
        for epoch in (0, 1)
    )
    assert len(first) == len(dict(first)) == 48
    assert dict(first).keys() != dict(second).keys()
    assert not set(first) & set(second)


# Checkpoints


# Sums over three ranks depend on their order, which those over two do not.
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, "--preset larc-adamw --lr 0.1 --precision float16"),
        (2, ""),
        (3, "--preset lamb-32k --lr 0.1"),
    ],
)
def test_killed_and_resumed_run_is_bit_identical(folder, ranks, options):
    unbroken = launch(folder, options, out="unbroken", ranks=ranks)
    with pytest.raises(AssertionError, match="killing at step 6"):
        launch(folder, options, ranks=ranks, KILL_AT_STEP=6)
    run = folder.parent / "run"
    assert checkpoint(run)["epoch"] == 1
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8}\n{"step": 1')  # as if killed later still, and in mid-line
    assert_identical(launch(folder, f"{options} --resume --workers 1", ranks=ranks), unbroken)
    last = log(run)[-1]
    assert last["val_images"] == VAL_IMAGES
    if "float16" not in options:
        assert [last["top1"], last["top5"]] == scores(run, folder, tiny(CLASSES))


def test_failed_save_keeps_the_last_checkpoint(folder, monkeypatch):
    save = torch.save

    def save_until_full(state, file):
        if state["epoch"] == 2:
            file.write(b"the start of a checkpoint")
            raise OSError("no space left")
        save(state, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_until_full)
        with pytest.raises(OSError, match="no space left"):
            train(folder, "--resume")  # with nothing to resume, as in a job's first attempt
    assert checkpoint(folder.parent / "run")["epoch"] == 1
    assert_identical(train(folder, "--resume"), train(folder, out="unbroken"))


def test_existing_run_is_protected(folder):
    run = train(folder)
    before = log(run)
    with pytest.raises(SystemExit, match="Add --resume"):
        train(folder)
    with pytest.raises(SystemExit, match=r"other settings: lr was 2\.0, seed was 0"):
        train(folder, "--resume --lr 1 --seed 1")
    train(folder, "--resume --micro-batch-size 4")
    (run / "checkpoint.pt").write_bytes(b"damaged")
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is not a checkpoint"):
        train(folder, "--resume")
    assert log(run) == before


# Untidy folders and bad input


def test_untidy_folder_works(folder):
    for split in (folder / "train", folder / "val"):
        inside = split / "class1"
        picture(1).convert("L").save(inside / "gray.jpg")
        picture(1).convert("CMYK").save(inside / "cmyk.JPG")
        picture(1).convert("RGBA").save(inside / "really a png.JPEG", "PNG")
        picture(1).convert("P").save(inside / "pälette.PNG")
        for stray in ("notes.txt", "class1/Thumbs.db", "class1/._0.JPEG", "class1/.cache/0.JPEG"):
            (split / stray).parent.mkdir(exist_ok=True)
            (split / stray).write_text("not an image")
        picture(1).save(split / "preview.jpg")
    shutil.copytree(folder / "train/class0", folder / "train/.ipynb_checkpoints")
    (folder / "val/empty").mkdir()
    run = train(folder, "--epochs 1 --check-images")
    assert (log(run)[0]["step"], log(run)[0]["val_images"]) == (5, VAL_IMAGES + 4)
    assert checkpoint(run)["settings"]["classes"] == [f"class{label}" for label in range(CLASSES)]


@pytest.mark.parametrize("workers", [0, 1])
def test_corrupt_image_is_named(folder, workers):
    path = folder / "train/class3/3.JPEG"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SystemExit, match=r"^error: cannot read the image \S*class3/3\.JPEG: repl"):
        train(folder, f"--workers {workers}")


def test_check_images_names_all_corrupt_images(folder):
    (folder / "train/class3/3.JPEG").write_bytes(b"")
    (folder / "val/class4/4.JPEG").write_text("<html>")
    assert_refused(folder, "--check-images", r"2 corrupt.*\n.*class3/3\.JPEG.*\n.*class4/4\.JPEG")


def test_flat_validation_folder_is_refused(folder):
    for path in list(folder.glob("val/*/*")):
        path.rename(folder / "val" / path.name)
    assert_refused(folder, "", "val is flat: 17 images.*Move each into a folder")


def test_differing_classes_are_refused(folder):
    (folder / "val/class2").rename(folder / "val/other")
    assert_refused(folder, "", r"only in \S*train \(class2\); 1 only in \S*val \(other\)\. Rename")


def test_missing_and_empty_folders_are_refused(folder):
    shutil.rmtree(folder / "val")
    assert_refused(folder, "", "val is not a folder")
    (folder / "val").mkdir()
    assert_refused(folder, "", "val holds no images")


@pytest.mark.parametrize(
    ("ranks", "options", "message"),
    [
        (1, "--micro-batch-size 5", "Use --micro-batch-size 4, or a --batch-size that 5 divides"),
        (2, "--micro-batch-size 4", "Use --micro-batch-size 3, or a --batch-size that 8 divides"),
        (5, "", "make --batch-size a multiple of 5 ranks"),
        (1, "--batch-size 64", "56 training images do not fill one batch of 64"),
        (1, "--image-size 2", "tiny cannot train with --micro-batch-size 2 at --image-size 2"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(folder, monkeypatch, ranks, options, message):
    monkeypatch.setattr(imagenet, "RANKS", ranks)
    with pytest.raises(SystemExit, match=message):
        imagenet.run(imagenet.parse_arguments(arguments(folder, "run", options)))


@pytest.mark.parametrize(
    "options", ["--synthetic", "--model resnet5", "--epochs 0", "--lr nan", "--min-crop-area 2"]
)
def test_bad_option_is_named(options, capsys):
    with pytest.raises(SystemExit):
        imagenet.parse_arguments(arguments(Path("data"), "run", options))
    assert options.split()[0] in capsys.readouterr().err.splitlines()[-1]


def run_instrumented_recipe():
    signal.alarm(240)  # a rank that hangs must not outlive the test
    add_models(pytest.MonkeyPatch())
    learning_rate, wrap, reductions = imagenet.learning_rate, imagenet.DistributedDataParallel, []

    def learning_rate_or_death(recipe, step, steps_per_epoch):
        if str(step) == os.environ.get("KILL_AT_STEP"):
            print(f"killing at step {step}", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return learning_rate(recipe, step, steps_per_epoch)

    def count_and_reduce(group, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(group, bucket)

    def wrap_with_counter(model):
        network = wrap(model)
        network.register_comm_hook(None, count_and_reduce)
        return network

    imagenet.learning_rate = learning_rate_or_death
    if counter := os.environ.get("COUNT_REDUCTIONS"):
        imagenet.DistributedDataParallel = wrap_with_counter
    imagenet.main()
    if counter and imagenet.RANK == 0:
        Path(counter).write_text(str(len(reductions)))


if __name__ == "__main__":
    run_instrumented_recipe()
