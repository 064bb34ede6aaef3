"""One rank of a fit under DDP, on the backend that is named. It prints 'agreed' if the ranks end alike."""

import gc
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import POLICIES, Net, tensors
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn
from fastai_dynsample.engine.ranks import _all_gather

device = torch.device("cuda", dist.get_node_local_rank()) if sys.argv[1] == "nccl" else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group(sys.argv[1])
model = DistributedDataParallel(Net().to(device))
opt = torch.optim.SGD(model.parameters(), 0.1)
for name in "easy", "composed", "prune_batch":
    loader = dyn.PlanLoader(TensorDataset(*tensors()), 8, POLICIES[name](seed=0), n_epoch=3, device=device)
    for _ in range(3):
        for idx, x, y in loader:
            losses = F.cross_entropy(pred := model(x), y, reduction="none")
            (losses * loader.weights(idx)).mean().backward()
            opt.step(), opt.zero_grad()
            loader.update(idx, losses, pred=pred, yb=y)
    assert loader.stats.epochs == 3 and loader.stats.has_loss.sum() > 48
    for theirs in _all_gather(torch.from_numpy(loader.stats.loss.copy())):
        np.testing.assert_array_equal(theirs.cpu(), loader.stats.loss)
del model, loader  # They hold the group, whose threads must end before Python does
gc.collect()
dist.barrier()
dist.destroy_process_group()
print("agreed")
