"""The promises that every policy keeps through every adapter. The one about ranks is in training/test_ranks.py."""

import io
import random
from functools import cache, partial
from itertools import product

import adapters
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from adapters import ADAPTERS, LR, PLAIN_LOOPS, TRAINERS, Fit, each_loss, new_model, take_step
from support import ARRANGE, FEW, KEEP_THE_EPOCH, POLICIES, SyncCounter, assert_same_stats, spoiled, stats_of, tensors
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

N = 48  # Half the usual, since each test runs for several policies and adapters
OTHERS = [adapter for adapter in ADAPTERS if adapter != "PlanLoader"]
DATA = TensorDataset(*tensors(N))
train, plain_loop = partial(adapters.train, data=DATA), partial(adapters.plain_loop, data=DATA)

few = pytest.mark.parametrize("name", FEW)
beyond_fastai = pytest.mark.parametrize("adapter", ADAPTERS[1:])  # test_contract.py has these for a Learner
plain_loops = pytest.mark.parametrize("adapter", PLAIN_LOOPS)
trainers = pytest.mark.parametrize("adapter", TRAINERS)


@pytest.fixture(params=POLICIES)
def name(request):
    return request.param


@pytest.fixture
def make(name):
    """With a tracker, since a plain loop reports losses whether or not a policy uses them."""
    return lambda n=N, **kwargs: [*POLICIES[name](n, **kwargs), dyn.TrackSamples()]


@pytest.fixture
def order(name):
    """A Learner leaves an epoch that no policy changes in its loader's own order."""
    return {"shuffle": name not in KEEP_THE_EPOCH}


def assert_same_fit(a, b):
    assert a.epochs == b.epochs
    torch.testing.assert_close(a.parameters, b.parameters, rtol=0, atol=1e-6)


@cache
def with_no_policy(adapter):
    return train(adapter, [], 8, seed=1).epochs


def generators_after(adapter, policies):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    train(adapter, policies, 2)
    return random.random(), np.random.rand(), torch.rand(1).item()


stock_generators = cache(generators_after)


@pytest.mark.parametrize("name, drop_last", [*product(POLICIES, [False]), *product(FEW, [True])])
def test_all_adapters_give_the_same_plans_stats_and_model(make, order, drop_last):
    policies = {adapter: make(52, seed=3) for adapter in ADAPTERS}
    data = TensorDataset(*tensors(52))
    first, *others = (train(name, policies[name], data=data, drop_last=drop_last, **order) for name in ADAPTERS)
    for adapter, other in zip(ADAPTERS[1:], others):
        assert_same_fit(first, other)
        for field, values in stats_of(policies["Learner"][0]).items():
            np.testing.assert_allclose(stats_of(policies[adapter][0])[field], values, atol=1e-5, err_msg=field)
    assert not torch.equal(first.parameters, torch.cat([p.flatten() for p in new_model().parameters()]))


@pytest.mark.parametrize("name", ["track", "composed"])
@beyond_fastai
def test_indices_and_lengths_are_exact_with_any_workers(adapter, name, make):
    policies = make(seed=5)
    fit = train(adapter, policies, 3, num_workers=2, prefetch_factor=8, persistent_workers=True)
    assert fit.lengths == [{len(epoch)} for epoch in fit.epochs]
    visited = np.unique(np.concatenate([fit.rows(epoch) for epoch in range(3)]))
    np.testing.assert_array_equal(np.flatnonzero(policies[0].stats.seen), visited)
    assert_same_fit(fit, train(adapter, make(seed=5)[::-1], 3))
    has_stock_order = adapter == "Trainer" and name in KEEP_THE_EPOCH
    assert (fit.epochs == train(adapter, make(seed=6), 3).epochs) == has_stock_order


@few
@beyond_fastai
def test_data_under_one_batch_still_trains(adapter, make):
    policies = make(12)
    fit = train(adapter, policies, 2, data=TensorDataset(*tensors(12)), bs=32, drop_last=True)
    assert len(fit.epochs) == policies[0].stats.epochs == 2


@few
@beyond_fastai
def test_global_generators_are_used_as_without_policies(adapter, make):
    assert generators_after(adapter, make(seed=3)) == generators_after(adapter, make()) == stock_generators(adapter, ())


@few
@beyond_fastai
def test_it_acts_only_in_its_window(adapter, name, make):
    fit, plain = train(adapter, make(start=0.5, end=0.75), 8, seed=1), with_no_policy(adapter)
    changed = [epoch for epoch in range(8) if fit.epochs[epoch] != plain[epoch]]
    untouched = (*KEEP_THE_EPOCH, "noisy" * (adapter != "Trainer"))  # No label is wrong, so only a stock order changes
    assert set(changed) <= {4, 5} and bool(changed) == (name not in untouched)


@pytest.mark.parametrize("name", ["track", "composed"])
@beyond_fastai
def test_other_data_is_refused_and_nothing_is_lost(adapter, make):
    train(adapter, policies := make(), 1)
    before = stats_of(policies[0])
    with pytest.raises(ValueError, match="other data"):
        train(adapter, policies, data=TensorDataset(*tensors(N, seed=7)))
    assert_same_stats(before, stats_of(policies[0]))


@few
@beyond_fastai
def test_a_bad_loss_poisons_nothing(adapter, make):
    policies, spoilt = make(), DATA.tensors[1] == 1
    train(adapter, policies, 2)
    before = policies[0].stats.loss[spoilt].copy()
    fit = train(adapter, policies, 4, measure=lambda pred, y: spoiled(each_loss(pred, y), y == 1))
    assert np.isfinite(before).any() and spoilt[fit.rows(3)].any() and fit.parameters.isfinite().all()
    np.testing.assert_array_equal(policies[0].stats.loss[spoilt], before)


@plain_loops
def test_no_sync_after_the_first_batch(adapter, make):
    class Counter(SyncCounter):
        """`idx` is on the CPU, so reading it waits for nothing."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_result = args and isinstance(args[0], torch.Tensor) and args[0].dtype != torch.int64
            return super().__torch_function__(func, types, args, kwargs) if is_result else func(*args, **(kwargs or {}))

    def syncs(measure):
        (planner, loader), model, counts = plain_loop(adapter, make()), new_model(), []
        for batch in loader:
            with Counter() as counter:
                take_step(model, planner, *batch, measure)
            counts.append(counter.count)
        return set(counts[1:-1])

    assert syncs(each_loss) == {0} != syncs(lambda pred, y: each_loss(pred, y) + 0 * pred.sum().item())


@pytest.mark.parametrize("earlier, adapter, name", [
    *product(["Learner"], ["PlanSampler"], POLICIES),
    *zip(ADAPTERS[1:], ["Learner", "PlanLoader", "PlanSampler", "Learner"], FEW[::-1]),
])  # fmt: skip
def test_a_saved_file_goes_on_as_an_unbroken_run(earlier, adapter, make, order):
    straight = train(adapter, unbroken := make(seed=2), **order)
    half = train(earlier, first := make(seed=2), stop=2, **order)
    dyn.save_sampling(first, "state")
    dyn.load_sampling(second := make(seed=2), "state")
    rest = train(adapter, second, model=half.model, start=2, **order)
    rest.epochs[:0] = half.epochs
    assert_same_fit(straight, rest)
    np.testing.assert_array_equal(unbroken[0].stats.seen, second[0].stats.seen)


@plain_loops
def test_a_state_dict_from_any_step_goes_on_at_the_next(adapter, make):
    """Every few steps the loop is thrown away, and a new one takes over."""
    straight, model, batches, state = train(adapter, unbroken := make(seed=2), 3), new_model(), [], None
    while True:
        planner, loader = plain_loop(adapter, policies := make(seed=2), n_epoch=3)
        if state is not None:
            planner.load_state_dict(torch.load(io.BytesIO(state.getvalue()), weights_only=True))
        if planner.epoch == 3:
            break
        for _, batch in zip(range(5), loader):
            take_step(model, planner, *batch)
            batches.append(batch[0].tolist())
        torch.save(planner.state_dict(), state := io.BytesIO())
    assert batches == [batch for epoch in straight.epochs for batch in epoch]
    assert_same_stats(stats_of(unbroken[0]), stats_of(policies[0]))


@few
@trainers
@pytest.mark.parametrize("accumulate, step", [(1, 8), (2, 4)])
def test_a_trainers_checkpoint_goes_on_at_the_next_batch(adapter, make, accumulate, step):
    from trainers import falling

    options = {"accumulate": accumulate, "schedule": falling}
    straight = train(adapter, unbroken := make(seed=2), 3, save_every=step, **options)
    rest = train(adapter, resumed := make(seed=2), 3, resume=step, **options)
    batches = [[batch for epoch in fit.epochs for batch in epoch] for fit in (straight, rest)]
    assert 0 < (left := len(batches[1])) <= len(batches[0]) - step and batches[0][-left:] == batches[1]
    assert straight.seen.rates[-left:] == rest.seen.rates and torch.equal(straight.parameters, rest.parameters)
    assert_same_stats(stats_of(unbroken[0]), stats_of(resumed[0]))


@few
@trainers
def test_accumulation_gives_the_model_of_a_plain_loop(adapter, name, make, order):
    """Lightning divides by 3 in an epoch's short last update too. So does the Trainer, if rows are to count equally."""
    fit, model = (
        train(adapter, make(52, seed=4), 2, data=(data := TensorDataset(*tensors(52))), accumulate=3, **order),
        new_model(),
    )
    loader = dyn.PlanLoader(data, 8, make(52, seed=4), n_epoch=2, **order)
    for _ in range(2):
        length = len(loader)
        for step, (idx, x, y) in enumerate(loader):
            group = 3 if adapter == "Lightning" or name in ARRANGE else min(3, length - step // 3 * 3)
            losses = F.cross_entropy(loader.adjust(pred := model(x)), y, reduction="none")
            ((losses * loader.weights(idx)).mean() / group).backward()
            loader.update(idx, each_loss(pred, y), pred=pred, yb=y)
            if step % 3 == 2 or step == length - 1:
                torch.optim.SGD(model.parameters(), LR).step(), model.zero_grad()
    torch.testing.assert_close(fit.parameters, Fit(model).parameters, rtol=0, atol=1e-6)


@pytest.mark.parametrize("adapter, name", [*product(["PlanLoader"], POLICIES), *product(OTHERS, ["composed"])])
def test_an_epoch_is_recorded_whole_or_not_at_all(adapter, make, order):
    class Zzz(dyn.SamplePolicy):
        """Its name puts it last."""

        fails = False

        def init_state(self, ctx):
            self.calls = [0]

        def update_state(self, ctx):
            self.calls[0] += 1
            if self.fails and ctx.epoch == 2:
                raise KeyboardInterrupt

    def saved(policies):
        dyn.save_sampling(policies, "state")
        with np.load("state") as file:
            return {name: file[name].tobytes() for name in file if name != "header"}

    interrupted, stopped = [*make(seed=1), Zzz()], [*make(seed=1), Zzz()]
    interrupted[-1].fails = True
    with pytest.raises(SystemExit if adapter == "Lightning" else KeyboardInterrupt):
        train(adapter, interrupted, **order)
    train(adapter, stopped, stop=2, **order)
    assert saved(interrupted) == saved(stopped) and interrupted[-1].calls == [2]


def test_planning_changes_no_state(make):
    train("PlanLoader", policies := make(), 3)
    loader = dyn.PlanLoader(DATA, 8, policies, n_epoch=4)
    before = loader.state_dict()
    len(loader), next(iter(loader))
    after = loader.state_dict()
    assert before.keys() == after.keys() and before.pop("header") == after["header"]
    assert all(before[name].numpy().tobytes() == after[name].numpy().tobytes() for name in before)
