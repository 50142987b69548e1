"""Where a monitor's samples go, and what happens when that fails."""

import json
import resource
import shutil
import warnings

import pytest
import torch

import layerwise
from layerwise import LAMB, LARC, NormMonitor
from layerwise._monitor.report.log import read_log
from tests.support import oracle
from tests.support.cases import make_params, train
from tests.support.logs import Log


def test_a_log_file_has_the_optimizers_classes_and_options(tmp_path):
    a, b, c = make_params()
    groups = [{"params": [a]}, {"params": [b], "weight_decay": 0.5, "note": object()}]
    ours = LARC(torch.optim.AdamW(groups), trust_coefficient=0.01, max_grad_norm=2.0)
    with NormMonitor([ours, stock := torch.optim.SGD([c])], tmp_path / "log", every=1):
        ours.step()
        stock.step()
    first, second = json.loads((tmp_path / "log").read_text())["optimizers"]
    expected = {"class": "LARC", "wraps": ["AdamW"], "weight_decay": [0.01, 0.5]}
    expected |= {"larc_trust_coefficient": 0.01, "max_grad_norm": 2.0, "betas": [0.9, 0.999]}
    assert {key: first[key] for key in expected} == expected
    assert (second["class"], "max_grad_norm" in second, "note" in first) == ("SGD", False, False)


def test_json_lines_are_valid_with_nan_and_follow_a_cut_off_line(tmp_path, caplog):
    path = tmp_path / "run" / "norms.jsonl"
    model = torch.nn.Linear(2, 2)
    optimizer = LAMB(layerwise.param_groups(model, 0.1))
    with NormMonitor(optimizer, path, every=1):
        train(optimizer, steps=1)
    path.write_text(path.read_text() + '{"step": 2, "glo')
    with NormMonitor(optimizer, str(path), every=1, start_step=1):
        model.weight.grad[0, 0], model.bias.grad[0] = torch.nan, torch.inf
        optimizer.step()
    first, _, second = path.read_text().splitlines()
    assert json.loads(first)["step"] == 1
    sample = json.loads(second, parse_constant=pytest.fail)
    assert (sample["step"], sample["grad_norm/weight"], sample["grad_norm/bias"]) == (
        2,
        "nan",
        "inf",
    )
    assert "step 2 has inf or NaN in ['weight', 'bias']" in caplog.text


def test_logging_goes_on_after_the_folder_is_removed(tmp_path):
    path, optimizer = tmp_path / "run" / "norms.jsonl", LAMB(make_params())
    with NormMonitor(optimizer, path, every=1):
        train(optimizer, steps=2)
        shutil.rmtree(path.parent)
        train(optimizer, steps=2)
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [3, 4]


def test_a_disk_that_is_full_for_a_while_loses_only_those_samples(tmp_path, recwarn):
    path, optimizer = tmp_path / "norms.jsonl", LAMB(make_params())
    warnings.simplefilter("always")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with NormMonitor(optimizer, path, every=1):
        train(optimizer, steps=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 100, limits[1]))
        try:
            train(optimizer, steps=2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        train(optimizer, steps=2)
    assert ["sink failed" in str(each.message) for each in recwarn] == [True, True]
    run, dropped = read_log(path)
    assert (run.steps, dropped) == ([1, 4, 5], "Dropped 1 cut-off line (line 2).")


def test_two_monitors_on_one_file_are_told_to_be_one(tmp_path):
    path, one, other = tmp_path / "norms.jsonl", LAMB(make_params()), LAMB(make_params())
    with NormMonitor(one, path, every=1), NormMonitor(other, path, every=1):
        one.step()
        other.step()
        with pytest.warns(UserWarning, match="a list of the optimizers"):
            one.step()


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    optimizer, log = LAMB(make_params()), Log()
    with SummaryWriter(tmp_path) as writer:
        with NormMonitor(optimizer, writer, every=2), NormMonitor(optimizer, log, every=2):
            train(optimizer, steps=4)
        events = EventAccumulator(str(tmp_path)).Reload()
    assert set(events.Tags()["scalars"]) == set(log[2])
    for tag in log[2]:
        written = {event.step: event.value for event in events.Scalars(tag)}
        assert written == pytest.approx({step: metrics[tag] for step, metrics in log.items()})


def test_a_sink_that_raises_leaves_training_alone():
    params = make_params()
    optimizer = LAMB(params)
    follower = oracle.Oracle(oracle.lamb, optimizer)
    with (
        pytest.warns(RuntimeWarning, match="sink failed.*ZeroDivisionError") as caught,
        NormMonitor(optimizer, lambda step, metrics: 1 / 0, every=1),
    ):
        train(optimizer, follower)
    assert len(caught) == 3
    follower.check()


def test_a_sink_that_cannot_flush_leaves_training_alone():
    class Unflushable(Log):
        def flush(self):
            raise OSError("no space left")

    with pytest.warns(RuntimeWarning, match="sink failed.*no space left"):
        NormMonitor(LAMB(make_params()), Unflushable()).close()
