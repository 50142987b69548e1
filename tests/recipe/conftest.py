import pytest
import torch

from .models import add_models
from .pictures import write_folders
from .runs import ranks


@pytest.fixture(autouse=True)
def _tiny_models_on_one_cpu_thread(monkeypatch):
    add_models(monkeypatch)
    monkeypatch.setattr(ranks, "DEVICE", torch.device("cpu"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def folder(tmp_path):
    return write_folders(tmp_path / "data")
