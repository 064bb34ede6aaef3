"""One rank of an audit, in a script that has not joined the others."""

import os
from pathlib import Path

import torch
from audited import colours

import fastai_dynsample as dyn

rank, seen = os.environ["RANK"], []
dyn.audit_data("data", features=lambda images: seen.extend(images) or colours(images), cache=f"cache {rank}").save(
    f"{rank}.npz"
)
Path(f"{rank}.txt").write_text(str(len(seen)))
torch.distributed.destroy_process_group()
