"""The examples that need a download or several processes, run as printed on a few digits and an untrained ResNet."""

import struct
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from audited import write_image_model
from digit_files import LABELS, PIXELS, write_folder, write_resnet, write_script_for_ranks
from fastai.vision.all import Callback, ImageDataLoaders, Learner, load_learner
from manual import listings, shown_cells
from support import run_ranks

from fastai_dynsample import BatchByBin
from fastai_dynsample.audit.samples.embedders import DEFAULT_MODELS


@pytest.fixture(autouse=True)
def _no_download(tmp_path, monkeypatch, _in_tmp_path):
    monkeypatch.setenv("TORCH_HOME", write_resnet(tmp_path))
    monkeypatch.setattr("fastai.data.core.defaults.cpus", 0)  # Workers would take most of the time
    monkeypatch.setitem(DEFAULT_MODELS, "images", write_image_model("embedder"))
    yield
    plt.close("all")


def run(*sources):
    exec("\n".join(sources), scope := {})
    return scope


def test_the_first_example():
    write_folder("clothes/train", 160), write_folder("clothes/valid", 20)
    (example,) = listings("index")
    scope = run(example)
    assert scope["audit"].table.leak.sum() == 20 and len(scope["learn"].recorder.values) == 2
    tutorial = "\n".join(shown_cells("tutorial"))  # It made the picture, so it must do the same
    assert all(line.split("  #")[0] in tutorial for line in example.splitlines() if "import" not in line)


def test_the_tutorial():
    (raw := Path("FashionMNIST/raw")).mkdir(parents=True)
    for split in "train", "t10k":
        for name, array in ("images-idx3", PIXELS), ("labels-idx1", LABELS):
            header = struct.pack(f">{array.ndim + 1}i", 0x800 + array.ndim, *array.shape)
            (raw / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    scope = run(*shown_cells("tutorial"))
    table = scope["audit"].table
    assert (len(table), table.leak.sum(), len(scope["dls"].train_ds)) == (321, 160, 160)
    assert len(list(scope["clean"].rglob("*.png"))) == table.decision.ne("drop").sum() and len(scope["scores"]) == 2


def test_a_function_of_the_file_name_gives_the_bins():
    write_folder("images")
    dls, batches = ImageDataLoaders.from_folder("images", valid_pct=0.2, seed=0, bs=8), []
    note = Callback(before_backward=lambda cb: batches.append(set(cb.learn.y.tolist())))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 64, 10))
    Learner(dls, model).fit(1, cbs=[BatchByBin(lambda file: file.parent.name), note])
    assert len(batches) >= 5 and all(len(labels) == 1 for labels in batches)


def test_the_script_that_resumes():
    write_folder("images")
    first, second = (run(*listings("howto/resume"))["learn"].model.state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(load_learner("images/export.pkl").dls.vocab) == 10


WITHOUT_CUDA = """
import fastai.distributed, support, torch
fastai.torch_core.defaults.use_cuda = False
fastai.torch_core.defaults.cpus = 0  # No workers: an early Python 3.11 can hang in a fork beside gloo's threads
fastai.distributed.DistributedDL._broadcast = support.broadcast_on_cpu
torch.nn.SyncBatchNorm.convert_sync_batchnorm = lambda model: model
"""


def test_the_script_for_several_processes():
    write_script_for_ranks(WITHOUT_CUDA)
    assert run_ranks(2, "train.py", forked=True).stdout.count("trained True 2.") == 2  # One process takes 4 steps
