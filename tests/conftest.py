"""torch and fastai are imported late here, so that xdist's main process starts its workers without them."""

import gc
import multiprocessing
import os

import pytest
from hypothesis import settings

os.environ |= {"MPLBACKEND": "Agg", "HF_HUB_DISABLE_TELEMETRY": "1"}  # TRL reports each trainer that is made
gc.set_threshold(100_000)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    import torch

    torch.set_num_threads(1)
    gc.freeze()


@pytest.fixture(autouse=True)
def _only_new_objects_are_collected():
    """Each `Trainer` fit collects garbage. This spares it, and forked workers, from scanning the libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_worker_outlives_its_test():
    """When the collector ends a loader's persistent workers, torch waits five seconds for each."""
    yield
    for worker in multiprocessing.active_children():
        worker.terminate()
        worker.join()


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _features_are_cached_there_too(tmp_path, monkeypatch):
    monkeypatch.setattr("fastai_dynsample.audit.data.default_folder", lambda: tmp_path / "cached features")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    from pictures import write_images

    return write_images(tmp_path_factory.mktemp("images"))
