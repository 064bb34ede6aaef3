"""Trains epochs `start` to `stop` of a 4-epoch fit under a few policies, with its files in the current folder."""

import pickle
import sys
from pathlib import Path

from fastai.callback.all import Callback, CancelFitException
from support import FEW, POLICIES, Spy, make_learner, parameters, stats_of

from fastai_dynsample import SaveSampling, load_sampling


def train(name, start=0, stop=4):
    def halt(cb):
        if cb.epoch == stop:
            raise CancelFitException

    learn, policies, spy = make_learner(), POLICIES[name](), Spy()
    if start:
        learn.load(name)
        load_sampling(policies, f"{name}.state")
    learn.fit_one_cycle(
        4, start_epoch=start, cbs=[*policies, spy, SaveSampling(f"{name}.state"), Callback(before_epoch=halt)]
    )
    learn.save(name)
    return spy.epochs, stats_of(policies[0]), parameters(learn)


if __name__ == "__main__":
    Path("resumed.pkl").write_bytes(pickle.dumps({name: train(name, *map(int, sys.argv[1:])) for name in FEW}))
