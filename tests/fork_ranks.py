"""`fork_ranks.py WORLD PORT SCRIPT ARGS` starts ranks as torchrun does, but imports the script's libraries once."""

import ast
import gc
import multiprocessing
import os
import runpy
import sys
from multiprocessing.connection import wait
from pathlib import Path


def run(rank, world, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    np.random.seed(), torch.seed()  # As in a new process
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _, world, port, *sys.argv = sys.argv
    gc.set_threshold(100_000)
    import numpy as np
    import torch._dynamo  # An optimiser's first use imports it

    imports = [n for n in ast.parse(Path(sys.argv[0]).read_text()).body if isinstance(n, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), sys.argv[0], "exec"), {})
    gc.freeze()
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(i, world, port)) for i in range(int(world))]
    for process in ranks:
        process.start()
    while (alive := [p.sentinel for p in ranks if p.is_alive()]) and not any(p.exitcode for p in ranks):
        wait(alive)
    for process in ranks:
        process.kill(), process.join()
    sys.exit(any(process.exitcode for process in ranks))
