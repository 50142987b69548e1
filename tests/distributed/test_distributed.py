"""Real gloo processes on loopback. The scenarios are in distributed/scenarios.py."""

import json

import pytest

from tests.support.processes import python

from . import scenarios

TORCHRUN = ("-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(ranks, *arguments, **options):
    flags = (f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1")
    return python(*TORCHRUN, *flags, *arguments, **LOOPBACK, **options)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_every_scenario_on_four_ranks_and_then_two(tmp_path):
    for ranks in (4, 2):
        folder = tmp_path / str(ranks)
        folder.mkdir()
        torchrun(ranks, "-m", "tests.distributed.ranks", folder, timeout=420)
        for rank in range(ranks):
            passed = json.loads((folder / f"rank{rank}.json").read_text())
            assert passed == list(scenarios.scenarios(ranks))
    scenarios.check_resumes_elsewhere(lambda net: [net], tmp_path / "4" / scenarios.SAVED_ON_FOUR)


def test_the_fsdp2_example_trains_and_resumes(tmp_path):
    def run_until(steps):
        output = torchrun(2, "examples/fsdp2.py", "--out", tmp_path, "--steps", steps, timeout=180)
        return output.splitlines()

    first, second = run_until(20), run_until(40)
    assert first[0].startswith("step 10:")
    assert second[0].startswith("step 30:")
    assert float(second[-1].split()[-1]) < float(first[0].split()[-1])
    steps = [
        json.loads(line)["step"] for line in (tmp_path / "norms.jsonl").read_text().splitlines()
    ]
    assert steps == [10, 20, 30, 40]
