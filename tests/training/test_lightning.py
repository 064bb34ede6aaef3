"""`Sampling` under Lightning's own flags, callbacks and progress bars."""

import pickle
import warnings

import lightning as L
import numpy as np
import pytest
import torch
from adapters import DATA, LR, Fit, new_model, train
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.tuner import Tuner
from support import assert_same_stats, stats_of
from torch.utils.data import DataLoader, IterableDataset
from trainers import CHANGING, SKEWED, Module, falling, lightning_trainer

import fastai_dynsample as dyn
from fastai_dynsample.lightning import Sampling

changing = pytest.mark.parametrize("make, lengths", [CHANGING["grows"], CHANGING["shrinks"]], ids=["grows", "shrinks"])


def fit_with(loader, module=None, callbacks=(), **flags):
    trainer = lightning_trainer([*callbacks, Sampling()], **{"max_epochs": 2} | flags)
    trainer.fit(module := module or Module(Fit(new_model())), loader)
    return module.fit


class Tqdm(lightning_callbacks.TQDMProgressBar):
    def on_train_epoch_end(self, *args):
        self.shown.append((self.train_progress_bar.n, self.train_progress_bar.total))
        super().on_train_epoch_end(*args)


class Rich(lightning_callbacks.RichProgressBar):
    def on_train_epoch_end(self, *args):
        if self.train_progress_bar_id is not None:
            self.shown.append((self.train_progress_bar.completed, self.train_progress_bar.total))
        super().on_train_epoch_end(*args)


@changing
@pytest.mark.parametrize("kind", [Tqdm, Rich])
def test_the_progress_bar_has_each_epochs_length_after_a_resume_too(kind, make, lengths):
    for options, expected in ({"save_every": 2}, lengths), ({"resume": 42}, lengths[2:]), ({"resume": 40}, lengths[2:]):
        (bar := kind()).shown = []
        train("Lightning", [make()], data=SKEWED, flags={"enable_progress_bar": True, "callbacks": [bar]}, **options)
        assert bar.shown[-len(expected) :] == [(length, length) for length in expected]


@changing
def test_with_every_default_flag_and_a_data_module(make, lengths, tmp_path):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return dyn.PlanLoader(SKEWED, 8, policies, n_epoch=4)

        def val_dataloader(self):
            return DataLoader(range(1))

    policies, module = [make()], Module(Fit(new_model()), schedule=falling)
    L.Trainer(max_epochs=4, callbacks=Sampling(), accelerator="cpu").fit(module, Data())
    assert list(map(len, module.fit.epochs)) == lengths and module.fit.seen.validated == [0, *np.cumsum(lengths)]
    first, policies = policies, [make()]
    (saved,) = tmp_path.rglob("*.ckpt")
    trainer = L.Trainer(max_epochs=4, callbacks=Sampling(), accelerator="cpu")
    trainer.fit(Module(Fit(new_model()), schedule=falling), Data(), ckpt_path=saved, weights_only=True)
    assert_same_stats(stats_of(first[0]), stats_of(policies[0]))


@pytest.mark.parametrize("accumulate", [1, 5])
def test_tracking_ends_with_the_stock_trainers_parameters(accumulate):
    class Stock(Module):
        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    ours = train("Lightning", [dyn.TrackSamples()], shuffle=False, schedule=falling, accumulate=accumulate)
    stock = Stock(Fit(new_model()), schedule=falling)
    lightning_trainer(max_epochs=4, accumulate_grad_batches=accumulate).fit(stock, DataLoader(DATA, 8))
    torch.testing.assert_close(ours.parameters, stock.fit.parameters, rtol=0, atol=1e-12)


@changing
def test_one_cycle_ends_at_its_last_rate(make, lengths):
    def one_cycle(optimizer, steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, steps, cycle_momentum=False)

    rates = train("Lightning", [make()], data=SKEWED, schedule=one_cycle).seen.rates
    assert max(rates) == pytest.approx(LR) and rates[-1] < LR / 100


@changing
def test_a_schedule_by_epoch_moves_once_an_epoch(make, lengths):
    def halving(optimizer, steps):
        return {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "epoch"}

    rates = train("Lightning", [make()], data=SKEWED, schedule=halving).seen.rates
    np.testing.assert_allclose(rates, np.repeat(LR / 2 ** np.arange(4), lengths))


@pytest.mark.parametrize(
    "name, flags, lengths, validated",
    [
        ("grows", {"limit_train_batches": 25}, [20, 20, 25, 25], [20, 40, 65, 90]),
        ("grows", {"limit_train_batches": 0.2}, [4, 4, 7, 7], [4, 8, 15, 22]),
        ("shrinks", {"limit_train_batches": 0.1}, [2, 2, 1, 1], [2, 4, 5, 6]),
        ("grows", {"val_check_interval": 0.5}, [20, 20, 35, 35], [10, 20, 30, 40, 57, 74, 92, 109]),
        ("shrinks", {"val_check_interval": 10}, [20, 20, 5, 5], [10, 20, 30, 40, 45, 50]),
        ("shrinks", {"val_check_interval": 15, "check_val_every_n_epoch": None}, [20, 20, 5, 5], [15, 30, 45]),
        ("shrinks", {"check_val_every_n_epoch": 2}, [20, 20, 5, 5], [40, 50]),
        ("grows", {"fast_dev_run": 2}, [2], [2]),
    ],
)
def test_limits_and_intervals_apply_to_each_epoch(name, flags, lengths, validated):
    fit = train("Lightning", [policy := CHANGING[name][0]()], data=SKEWED, validate=True, flags=flags)
    assert list(map(len, fit.epochs)) == lengths and fit.seen.validated == validated
    assert policy.stats.seen.sum() == 8 * sum(lengths) and policy.stats.epochs == len(lengths)


def test_a_module_that_never_calls_update_may_still_balance():
    class Silent(Module):
        def training_step(self, batch, batch_idx):
            self.fit.note(batch[0], batch[1], self.trainer.num_training_batches, batch_idx == 0)
            return torch.nn.functional.cross_entropy(self.net(batch[1]), batch[2])

    make, lengths = CHANGING["grows"]
    fit = fit_with(dyn.PlanLoader(SKEWED, 8, policy := make(), n_epoch=4), Silent(Fit(new_model())), max_epochs=4)
    assert list(map(len, fit.epochs)) == lengths and policy.stats.seen.sum() == 8 * sum(lengths)
    with pytest.raises(RuntimeError, match="no `update`"):
        fit_with(dyn.PlanLoader(SKEWED, 8, dyn.SampleByLoss()), Silent(Fit(new_model())))


class Events(L.Callback):
    """Drops rows at each epoch's end, and notes each event with the loggers' step."""

    def __init__(self, prune):
        self.prune, self.seen = prune, []

    def note(self, trainer, what):
        self.seen.append((what, trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.note(trainer, batch[0].tolist())

    def on_validation_end(self, trainer, module):
        self.note(trainer, "validated")

    def on_train_epoch_end(self, trainer, module):
        self.note(trainer, "ended")
        self.prune.drop(np.arange(16) + 16 * trainer.current_epoch)


@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}, {}], ids=str)
def test_a_resume_has_each_later_validation_and_end_of_an_epoch_once(when):
    def fit(*callbacks, resume=None):
        events, module = Events(prune := dyn.PruneSamples(seed=0)), Module(Fit(new_model()))
        trainer = lightning_trainer([Sampling(), events, *callbacks], max_epochs=3, val_check_interval=0.5)
        trainer.fit(module, dyn.PlanLoader(DATA, 16, prune), DataLoader(range(1)), ckpt_path=resume)
        return events.seen

    class Saves(lightning_callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)
            saved[path] = len(trainer.callbacks[1].seen)

    saved = {}
    straight = fit(Saves("saved", save_top_k=-1, **when or {"save_on_train_epoch_end": True}))
    assert len(saved) >= 3
    for path, before in saved.items():
        assert fit(resume=path) == straight[before:], path


def test_a_resume_with_the_policies_of_the_broken_fit_keeps_the_schedule():
    policies, options = [CHANGING["pruned"][0]()], {"data": SKEWED, "schedule": falling}
    straight = train("Lightning", policies, save_every=22, **options)
    assert train("Lightning", policies, resume=22, **options).seen.rates == straight.seen.rates[22:]


@pytest.mark.parametrize("name, steps", [("grows", 120), ("shrinks", 90)])
def test_a_max_steps_that_is_never_reached_changes_nothing(name, steps):
    def rates(**flags):
        return train("Lightning", [CHANGING[name][0]()], data=SKEWED, schedule=falling, flags=flags).seen.rates

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "`max_")
        assert rates(max_steps=steps) == rates()


@pytest.mark.parametrize("name, steps, ended", [("grows", 85, "max_steps"), ("shrinks", 70, "max_epochs")])
def test_a_schedule_that_the_other_limit_cuts_short_gets_a_warning(name, steps, ended):
    with pytest.warns(UserWarning, match=f"`{ended}` ended the fit"):
        train("Lightning", [CHANGING[name][0]()], data=SKEWED, schedule=falling, flags={"max_steps": steps})


def test_weight_averaging_takes_over_the_schedule():
    def rates(*policies):
        swa = lightning_callbacks.StochasticWeightAveraging(0.01, 3, annealing_epochs=1, device=None)
        fit = train("Lightning", policies, data=SKEWED, schedule=falling, flags={"callbacks": [swa]})
        return sorted(set(fit.seen.rates[40:]))

    assert rates(CHANGING["shrinks"][0]()) == rates()


def test_any_checkpoint_can_be_validated_and_leaves_the_sampling_alone():
    fit = train("Lightning", [dyn.SkipEasy()], 2, save_every=3)
    trainer, saved = fit.seen.trainer, torch.load(path := "saved/checkpoint-3.ckpt")
    for _ in range(2):
        trainer.validate(trainer.lightning_module, DataLoader(range(1)), path, verbose=False)
        assert trainer.callbacks[0].state_dict()["epoch"] == 2
        saved["callbacks"].pop("Sampling", None), torch.save(saved, path)


def test_validation_and_a_later_audit_see_the_finished_epoch():
    class Looks(L.Callback):
        def on_validation_start(self, trainer, module):
            epochs.append(track.stats.epochs)

    epochs, track = [], dyn.TrackSamples()
    train("Lightning", [track], 3, validate=True, flags={"callbacks": [Looks()]})
    assert epochs == [1, 2, 3] and dyn.label_issues(track).score.notna().all()


def test_the_loader_and_the_callback_survive_the_pickling_of_ddp_spawn():
    make, lengths = CHANGING["shrinks"]
    loader, trainer = dyn.PlanLoader(SKEWED, 8, make(), n_epoch=4), lightning_trainer([Sampling()], max_epochs=4)
    loader, trainer = pickle.loads(pickle.dumps((loader, trainer)))
    trainer.fit(module := Module(Fit(new_model())), loader)
    assert list(map(len, module.fit.epochs)) == lengths and loader.stats.epochs == 4


def test_seed_everything_seeds_the_workers(monkeypatch):
    class Random:
        def __len__(self):
            return 2

        def __getitem__(self, i):
            return np.random.rand()

    class Notes(Module):
        def training_step(self, batch, batch_idx):
            drawn.append((batch[-1] if isinstance(batch, tuple | list) else batch).tolist())
            return self.net(DATA[:1][0]).sum()

    drawn = []
    for name in "PL_GLOBAL_SEED", "PL_SEED_WORKERS":
        monkeypatch.setenv(name, "0")
    for is_ours in True, False:
        L.seed_everything(3, workers=True, verbose=False)
        loader = (dyn.PlanLoader if is_ours else DataLoader)(Random(), 2, shuffle=False, num_workers=1)
        lightning_trainer([Sampling()] * is_ours, max_epochs=1).fit(Notes(Fit(new_model())), loader)
    assert drawn[0] == drawn[1]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Iterates(Module):
    def training_step(self, dataloader_iter):
        raise AssertionError


def loader():
    return dyn.PlanLoader(DATA, 8, dyn.SampleByLoss())


@pytest.mark.parametrize(
    "message, attempt",
    [
        ("reload_dataloaders", lambda module: fit_with(loader(), module, reload_dataloaders_every_n_epochs=1)),
        ("overfit_batches", lambda module: fit_with(loader(), module, overfit_batches=2)),
        ("Tuner", lambda module: Tuner(lightning_trainer([Sampling()])).lr_find(module, loader())),
        ("dataloader_iter", lambda module: fit_with(loader(), Iterates(module.fit))),
        ("more than one", lambda module: fit_with(loader(), module, [type("Other", (Sampling,), {})()])),
        ("got a DataLoader", lambda module: fit_with(DataLoader(DATA), module)),
        ("got a dict", lambda module: fit_with({"a": loader(), "b": loader()}, module)),
        ("stream", lambda module: fit_with(dyn.PlanLoader(Stream(), 8), module)),
        ("among 2", lambda module: fit_with(dyn.PlanLoader(DATA, 8, rank=0, world_size=2, seed=0), module)),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_first_step(message, attempt):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt(module := Module(Fit(new_model())))
    assert not module.fit.epochs


def test_a_run_of_another_length_than_the_loaders_gets_a_warning():
    with pytest.warns(UserWarning, match="n_epoch=3, but the Trainer has max_epochs=2"):
        fit_with(dyn.PlanLoader(DATA, 8, dyn.SkipEasy(), n_epoch=3))


def test_a_checkpoint_with_no_sampling_state_or_a_later_one_is_refused():
    train("Lightning", [dyn.SkipEasy()], 2, save_every=3)
    saved = torch.load(path := "saved/checkpoint-3.ckpt", weights_only=True)
    saved["callbacks"]["Sampling"]["format"] += 1
    for message in "later release", "no sampling state":
        torch.save(saved, path)
        with pytest.raises(ValueError, match=message):
            train("Lightning", [dyn.SkipEasy()], 2, resume=3)
        saved["callbacks"].pop("Sampling", None)
