"""The parts of `make gpu-check` and of the benchmarks that can be tried with no card."""

import json
import sys

import torch

from benchmarks import contenders, models
from tests.support.processes import python

from . import __main__ as gpu_check


def test_the_time_limits_add_up_to_under_eight_minutes(tmp_path):
    assert sum(max(limit for _, limit, _ in group) for group in gpu_check.stages(tmp_path)) <= 470


def test_a_stage_that_fails_or_hangs_is_reported_and_stops_no_other(tmp_path):
    def stage(name, seconds, code):
        return name, seconds, (sys.executable, "-c", code)

    groups = [
        [stage("broken", 60, "1 / 0"), stage("stuck", 1, "import time; time.sleep(60)")],
        [stage("fine", 60, "print('hello')")],
    ]
    assert not gpu_check.run(groups, tmp_path)
    log = (tmp_path / "log.txt").read_text()
    for expected in ("broken: failed", "ZeroDivisionError", "stuck: timed out", "passed\nhello"):
        assert expected in log
    assert gpu_check.run(groups[1:], tmp_path)


def test_the_benchmark_writes_its_results(tmp_path):
    flags = ("--models", "small", "--dtypes", "float32", "--rounds", 2, "--out", tmp_path)
    python("-m", "benchmarks", "compare", "--no-peers", *flags)
    results = json.loads((tmp_path / "cpu-compare.json").read_text())
    rows = {row["optimizer"]: row for row in results["rows"]}
    assert rows.keys() == contenders.OURS.keys() | contenders.BASELINES.keys()
    assert rows["torch SGD fused"]["over_torch_fused"] == 1
    assert results["machine"]["torch"]


def test_the_benchmark_has_the_real_models_shapes():
    import timm

    for shapes, name in [(models.resnet50(), "resnet50"), (models.vit_b(), "vit_base_patch16_224")]:
        with torch.device("meta"):
            model = timm.create_model(name)
        assert sorted(shapes) == sorted(tuple(param.shape) for param in model.parameters())
    assert sum(torch.Size(shape).numel() for shape in models.gpt2()) == 124_439_808


def test_every_peer_takes_a_step():
    cpu = torch.device("cpu")
    peers = contenders.peers(cpu)
    assert len(peers) == 8
    for name, peer in peers.items():
        (param,) = models.make_params([(30, 30)], cpu)
        before = param.detach().clone()
        peer.make([param]).step()
        assert not torch.equal(param, before), name
