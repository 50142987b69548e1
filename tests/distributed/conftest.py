import pytest

from .ranks import stop_all_ranks


@pytest.fixture(scope="session", autouse=True)
def _no_ranks_are_left_running():
    yield
    stop_all_ranks()
