import gc

import matplotlib
import pytest
import torch
from hypothesis import settings
from pictures import write_images

matplotlib.use("Agg")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spares the collector, here and in forked workers, from scanning the imported libraries again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))
