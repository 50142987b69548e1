"""Makes a pytest run on a card useful even if it is cut short, or a peer is not installed."""

import pytest

from .rehearsal import IS_REHEARSAL
from .stages import CARD_ONLY_TESTS

# Libraries that tests compare with. Any other failed import is a failure.
PEERS = {"deepspeed", "lightly", "omegaconf", "pytorch_optimizer", "schedulefree", "timm"}


def pytest_configure(config):
    config.pluginmanager.register(_FailuresAtOnce(config))


class _FailuresAtOnce:
    """pytest shows failures at its end, which a time-out would never reach."""

    def __init__(self, config):
        self._config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)

    pytest_collectreport = pytest_runtest_logreport


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if (library := (error.name or "").partition(".")[0]) in PEERS:
            pytest.skip(f"{library} is not installed")
        raise


@pytest.hookimpl(trylast=True)  # after `-m gpu` has chosen
def pytest_collection_modifyitems(items):
    """A rehearsal takes one case of each card-only test, and one test of each other file.

    The ordinary suite already runs those other tests on the emulator.
    """
    if IS_REHEARSAL:
        sample = {}
        for item in items:
            is_card_only = item.path == CARD_ONLY_TESTS
            sample.setdefault(item.originalname if is_card_only else item.path, item)
        items[:] = sample.values()
