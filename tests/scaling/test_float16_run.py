"""A short form of the run whose figures docs/precision.md gives."""

import pytest

from benchmarks.underflow import train

pytestmark = pytest.mark.slow


def both_policies(start_exponent):
    return [train(policy, start_exponent, seed=0, steps=40) for policy in ("backoff", "statistics")]


def test_statistics_lose_fewer_elements_from_a_low_start():
    backoff, statistics = both_policies(0)
    assert statistics["lost_percent"] < backoff["lost_percent"] / 4


def test_statistics_skip_no_more_steps_from_a_high_start():
    backoff, statistics = both_policies(30)
    assert 0 < statistics["skipped_steps"] <= backoff["skipped_steps"]
