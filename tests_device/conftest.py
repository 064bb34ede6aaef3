"""These tests run on the stand-in, or with `--real-device` on CUDA or MPS. They need a process of their own."""

import gc
import warnings
from contextlib import contextmanager

import pytest
import stand_in
import torch

torch.set_num_threads(1)
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--real-device", action="store_true", help="run on CUDA or MPS, and fail if there is neither")


def pytest_configure(config):
    if not config.getoption("real_device"):
        config.kernels, config.device = stand_in.install(), torch.device(stand_in.NAME, 0)
    elif torch.cuda.is_available() or torch.backends.mps.is_available():
        config.device = torch.device("cuda" if torch.cuda.is_available() else "mps", 0)
    else:
        raise pytest.UsageError("There is no CUDA or MPS device here, so nothing was tested.")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "test_real.py" and not config.getoption("real_device") else None


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.device


@contextmanager
def cuda_waits():
    """By CUDA's own sync debug mode."""
    waits = []

    def note(message, *_, **__):
        if "synchroniz" in str(message) and (place := stand_in.our_call()):
            waits.append(place)

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def waits(device):
    """A list that grows with each wait for the device that this package causes."""
    if device.type == "mps":
        pytest.skip("MPS cannot report its waits.")
    if device.type == "cuda":
        with cuda_waits() as found:
            yield found
    else:
        yield stand_in.log.waits


@pytest.fixture(autouse=True)
def _nothing_fatal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stand_in.log.waits.clear(), stand_in.log.fatal.clear()
    yield
    stand_in.log.read_sources()
    assert stand_in.log.fatal == []
