"""Plain loops, as people write them for a GPU."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from manual import shown_cells
from support import tensors
from torch.utils.data import DataLoader, TensorDataset, default_collate

import fastai_dynsample as dyn

X, Y = tensors(96)
DATA = TensorDataset(X, Y)


@pytest.mark.parametrize("page", ["plan_loader", "sampler"])
def test_the_manuals_loop_runs_as_printed(page, device):
    (source,) = (cell for cell in shown_cells(f"adapters/loop/{page}") if ".backward()" in cell)
    choice = '"cuda" if torch.cuda.is_available() else "cpu"'
    assert choice in source
    scope = {**vars(dyn), "torch": torch, "F": F, "tud": torch.utils.data, "test_eq": np.testing.assert_equal}
    exec(source.replace(choice, repr(str(device))), scope)
    assert scope["losses"].device == device


@pytest.mark.parametrize(
    "use", [torch.mul, lambda z, w: z[:, None] * w[:, None], lambda z, w: w / w.sum() * z * w.sum()]
)
def test_weights_follow_the_losses(use, device, waits):
    loader = dyn.PlanLoader(DATA, 8, dyn.WeightSamples(np.arange(96) + 1.0))
    idx, *_ = next(iter(loader))
    weighed = use(torch.ones(8, device=device), loader.weights(idx))
    assert waits == [] and type(weighed) is torch.Tensor and weighed.device == device
    torch.testing.assert_close(weighed.cpu().flatten(), idx + 1.0)


def sorting(items):
    return default_collate(sorted(items, key=lambda item: float(item[1][1])))


def test_a_sorting_collate_with_idx_on_the_device(device, waits):
    policies = [dyn.WeightSamples(np.arange(96) + 1.0), dyn.PruneSamples(on_batch=lambda pred, y: pred[:, 0] < 10)]
    sampler = dyn.PlanSampler(DATA, 8, [*policies, dyn.EpochSize(145)], fixed_shape=True)  # Repeats, and padding
    loader, total = DataLoader(dyn.IndexedDataset(DATA), batch_sampler=sampler, collate_fn=sorting), 0
    counts = []
    for step, batch in enumerate(loader):
        idx, x, y = (part.to(device) for part in batch)
        weights = sampler.weights(idx).as_subclass(torch.Tensor).cpu()
        if step < 17:
            assert weights.tolist() == (batch[0] + 1).tolist()
        total += int((weights > 0).sum())
        sampler.update(idx, x[:, 0], pred=x[:, :3], yb=y)
        counts.append(len(waits))
    assert len(set(counts[:-1])) == 1
    assert (
        total == 145 and sampler.stats.loss.tolist() == list(range(96)) and sampler.stats.label.tolist() == Y.tolist()
    )
    assert policies[1].pruned.tolist() == list(range(10))


def test_other_indices_on_the_device_are_refused_when_the_epoch_ends(device):
    sampler = dyn.PlanSampler(96, 8, dyn.TrackSamples())
    with pytest.raises(ValueError, match="not their batch's"):
        for step, rows in enumerate(sampler):
            sampler.update(((torch.tensor(rows) + (step == 3)) % 96).to(device), torch.ones(8))


@pytest.mark.parametrize("outputs, y", [(1, (Y > 0).float()), (3, Y), (3, (X[:, 1:4] > 0).float())])
def test_targets_on_the_host_beside_outputs_on_the_device(outputs, y, device, waits):
    def audit(where):
        loader = dyn.PlanLoader(TensorDataset(X, y), 8, dyn.TrackSamples(), seed=0)
        for step, (idx, x, yb) in enumerate(loader):
            pred = x[:, 1 : 1 + outputs].to(where)
            each = F.binary_cross_entropy_with_logits if y.is_floating_point() else F.cross_entropy
            losses = each(pred.squeeze(1), yb.to(where), reduction="none").reshape(8, -1).mean(1)
            before = len(waits)
            loader.update(idx, list(losses), pred=pred, yb=yb)
            assert len(waits) == before or step in (0, 11)
        return dyn.label_issues(loader.stats).score.sort_index()

    np.testing.assert_allclose(audit(device), audit("cpu"), atol=1e-5)


def test_such_weights_are_otherwise_an_ordinary_tensor(device):
    loader = dyn.PlanLoader(DATA, 4, dyn.WeightSamples(np.arange(96) + 1.0), shuffle=False)
    idx, *_ = next(iter(loader))
    weights = loader.weights(idx)
    weights.unsqueeze_(1)
    weights[0] = 0
    weights *= 2
    assert (weights.shape, (torch.ones(4, 1, device=device) * weights).sum().item()) == ((4, 1), 18)
    for copied in copy.deepcopy(weights), pickle.loads(pickle.dumps(weights)):
        assert type(copied) is torch.Tensor and copied.flatten().tolist() == [0, 4, 6, 8]
    with pytest.raises(RuntimeError):
        weights.mul_(torch.ones(4, 1, device=device))
    for leaf in loader.weights(idx).requires_grad_(), torch.nn.Parameter(loader.weights(idx)):
        (leaf * torch.arange(4.0)).sum().backward()
        assert leaf.grad.tolist() == [0, 1, 2, 3]
    assert torch.compile(lambda z, w: (z * w).sum(), backend="eager")(torch.ones(4), loader.weights(idx)).item() == 10
