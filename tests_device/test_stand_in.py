"""The stand-in notices what it is there to notice."""

import numpy as np
import pytest
import stand_in
import torch
from device_fits import learner_fit

import fastai_dynsample as dyn
from fastai_dynsample.tensors import devices


@pytest.fixture
def log(device):
    if device.type != stand_in.NAME:
        pytest.skip("These would break a real device.")
    yield stand_in.log
    stand_in.log.fatal.clear()


def test_mixed_devices_are_refused(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) * torch.ones(2)


def test_a_wait_in_a_hook_is_noted(device, waits):
    assert learner_fit(device, [dyn.PruneSamples(on_batch=lambda pred, y: y > pred.max().item())], waits).late_waits


def test_an_index_out_of_range_is_fatal(device, log):
    with pytest.raises(IndexError):
        torch.ones(2, device=device)[torch.tensor([2]).to(device)]
    assert len(log.fatal) == 1


def test_a_copy_from_freed_or_changed_memory_is_fatal(device, log):
    torch.from_numpy(np.ones(3, np.float32)).to(device, non_blocking=True).cpu()
    kept = torch.ones(3)
    copy = kept.to(device, non_blocking=True)
    kept += 1
    assert len(log.fatal) == 1 and copy.cpu().tolist() == [1, 1, 1] and len(log.fatal) == 2


def test_the_sources_of_copies_are_let_go_after_a_wait(device, log):
    for _ in range(20):
        devices.sent(torch.ones(1 << 21), device)
    assert log.fatal == [] and len(log.waits) == 2 and len(log.unread) < 9
