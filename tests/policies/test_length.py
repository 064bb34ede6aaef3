import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from adapters import ADAPTERS, DATA, LR, new_model, train
from applications import texts
from fastai.callback.all import Callback, GradientAccumulation
from fastai.data.all import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import SGD
from fastai.text.data import SortedDL
from hypothesis import given
from hypothesis import strategies as st
from support import LENGTHS, N, Spy, fit, make_dls, make_learner, parameters, quiet, sgd_on_sums, tensors
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset

from fastai_dynsample import (
    BalanceClasses,
    BatchByBin,
    BatchByLength,
    EpochSize,
    KeepTogether,
    PlanLoader,
    PlanSampler,
    PruneSamples,
    SampleByLoss,
    SkipEasy,
)


def long_tailed(n, seed=0):
    return np.random.default_rng(seed).lognormal(2.5, 0.5, n).astype(int) + 1


def tokens(batches, lengths):
    return np.array([len(batch) * lengths[batch].max() for batch in batches])


@given(
    st.lists(st.integers(1, 30) | st.floats(0.1, 30), min_size=2, max_size=300, unique=True),
    st.integers(1, 9),
    st.none() | st.integers(30, 300),
    st.integers(1, 4),
    st.booleans(),
)
def test_every_sample_trains_once_within_the_cap_on_any_rank(lengths, bs, max_tokens, world, shuffle):
    lengths, steps, shares = np.array(lengths), [], np.zeros(len(lengths))
    for rank in range(world):
        policy = BatchByLength(lengths, max_tokens=max_tokens)
        sampler = PlanSampler(len(lengths), bs, policy, rank=rank, world_size=world, seed=0, shuffle=shuffle)
        steps.append([])
        for batch in sampler:
            weights = sampler.weights(batch).numpy()
            np.add.at(shares, batch, weights / len(batch) if max_tokens else weights > 0)
            steps[-1].append(batch)
    assert all(list(map(len, mine)) == list(map(len, steps[0])) for mine in steps)
    costs = np.array([tokens(mine, lengths) for mine in steps]).max(0)
    assert costs[0] == costs.max() and lengths.argmax() in np.concatenate(steps[0][:2])
    if max_tokens:
        assert costs.max() <= max_tokens
        np.testing.assert_allclose(shares, world * len(steps[0]) / len(lengths), rtol=1e-5)
    else:
        assert (shares == 1).all() and max(map(len, steps[0])) <= bs
        assert len(steps[0]) == -(-len(lengths) // (bs * world))


@pytest.mark.parametrize("n", [300, 3000, 30_000])
def test_it_pads_less_than_sorting_fifty_batches_at_a_time(n):
    lengths, order = long_tailed(n), np.random.default_rng(0).permutation(n)
    stretches = np.split(order, range(0, n, min(50, n // 64) * 16)[1:])
    peer = np.split(np.concatenate([part[np.argsort(-lengths[part])] for part in stretches]), range(16, n, 16))
    assert tokens(PlanSampler(n, 16, BatchByLength(lengths), seed=0), lengths).sum() < tokens(peer, lengths).sum()
    loader = PlanLoader(range(n), 16, BatchByLength(lengths, max_tokens=200), seed=0)
    costs = tokens([idx.numpy() for idx, _ in loader if loader.weights(idx).any()], lengths)
    assert costs.sum() < 1.15 * lengths.sum() and costs.mean() > 0.85 * 200


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("max_tokens", [None, 4000])
def test_batches_are_new_and_in_no_order_even_if_no_lengths_tie(max_tokens, shuffle):
    lengths = np.arange(800) + 100
    spy = fit(BatchByLength(lengths, max_tokens=max_tokens), n=800, shuffle=shuffle)
    first, second = ({frozenset(batch) for batch in epoch} for epoch in spy.epochs)
    assert len(first & second) < 0.05 * len(first)
    longest = [lengths[batch].max() for batch in spy.epochs[0]]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.3


def test_samples_of_one_length_are_not_batched_in_dataset_order():
    batches = list(PlanSampler(2000, 10, BatchByLength(1 + np.arange(2000) % 2), seed=0))
    assert np.mean([np.ptp(batch) for batch in batches]) > 1400


@pytest.mark.parametrize("max_tokens, trained", [(None, 96), (100, 100)])
def test_drop_last_drops_random_rows_and_none_under_a_cap(max_tokens, trained):
    spy = fit(BatchByLength(1 + np.arange(100) % 13, max_tokens=max_tokens), 4, n=100, drop_last=True)
    assert {len(spy.rows(e)) for e in range(4)} == {trained}
    assert len(np.unique(np.concatenate([spy.rows(e) for e in range(4)]))) == 100


@pytest.mark.parametrize("n", range(30, 42))
def test_no_batch_of_one_unless_the_cap_demands_it(n):
    fit(BatchByLength(LENGTHS[:n], max_tokens=40), learn=make_learner(make_dls(n), norm=True))
    assert fit(BatchByLength(LENGTHS[:n], max_tokens=20), 1, n=n).sizes(0).count(1) >= (LENGTHS[:n] > 10).sum() > 0


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_each_sample_has_one_part_in_the_gradient(adapter):
    done = train(adapter, [BatchByLength(LENGTHS, max_tokens=60, seed=0)], 1)
    batches, model = done.epochs[0], new_model()
    assert len(set(map(len, batches))) > 3
    sgd_on_sums(model, DATA.tensors, batches, LR * len(batches) / N)
    torch.testing.assert_close(done.parameters, torch.cat([p.flatten() for p in model.parameters()]), atol=1e-6, rtol=0)


LOSSES = {
    "mean": (nn.CrossEntropyLoss(), False),
    "sum": (nn.CrossEntropyLoss(reduction="sum"), True),
    "a function's mean": (lambda pred, y: F.cross_entropy(pred, y), False),
    "a function's sum": (lambda pred, y: F.cross_entropy(pred, y, reduction="sum"), True),
    "a partial's sum": (partial(F.cross_entropy, reduction="sum"), True),
}


@pytest.mark.parametrize("skip", [None, range(1, N, 7)])
@pytest.mark.parametrize("loss, n_acc", [*((loss, None) for loss in LOSSES), ("mean", 16), ("a function's mean", 4)])
def test_and_so_with_any_reduction_accumulation_and_skipped_items(loss, n_acc, skip):
    (loss_func, sums), spy = LOSSES[loss], Spy()
    learn, oracle = make_learner(make_dls(skip=skip), loss_func, opt_func=SGD), make_learner()
    learn.fit(1, 0.05, cbs=[BatchByLength(LENGTHS, max_tokens=80), spy, *[GradientAccumulation(n_acc)] * bool(n_acc)])
    steps, waiting = [], []
    for batch in spy.epochs[0]:
        if len(waiting := waiting + batch) >= (n_acc or 1):
            steps.append(waiting)
            waiting = []
    sgd_on_sums(oracle.model, tensors(), steps, 0.05 / (n_acc or (1 if sums else N / len(spy.epochs[0]))))
    torch.testing.assert_close(parameters(learn), parameters(oracle))


def test_a_sum_under_accumulation_gives_every_sample_one_part_too():
    """fastai multiplies each batch's loss by its size, and then divides the gradient by `n_acc`."""
    learn, oracle, spy = make_learner(loss_func=LOSSES["sum"][0], opt_func=SGD), make_learner(), Spy()
    learn.fit(1, 0.005, cbs=[BatchByLength(LENGTHS, max_tokens=80), spy, GradientAccumulation(N)])
    sgd_on_sums(oracle.model, tensors(), [spy.rows(0)], 0.005 / len(spy.epochs[0]))
    torch.testing.assert_close(parameters(learn), parameters(oracle))


def test_a_loss_that_is_neither_a_mean_nor_a_sum_is_asked_to_say():
    def loss(pred, y):
        return F.cross_entropy(pred, y) * len(y) ** 0.8

    with pytest.warns(UserWarning, match="set `loss_func.reduction`"):
        fit(BatchByLength(LENGTHS, max_tokens=80), 1, make_learner(loss_func=loss))
    loss.reduction = "mean"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*reduction")
        fit(BatchByLength(LENGTHS, max_tokens=80), 1, make_learner(loss_func=loss))


def test_the_short_last_batch_favours_no_length():
    lengths = np.arange(1, 164)
    sampler = PlanSampler(163, 16, BatchByLength(lengths), seed=0)
    leftovers = np.concatenate([min(sampler, key=len) for _ in range(200)])
    assert len(leftovers) == 3 * 200 and lengths[leftovers].mean() == pytest.approx(lengths.mean(), rel=0.12)


def padded(items):
    return pad_sequence([x for x, _ in items], batch_first=True), torch.tensor([y for _, y in items])


class Pool(nn.Linear):
    def forward(self, x):
        return super().forward(x.mean(1, keepdim=True))


def shapes_in(learn, policies, epochs=1):
    shapes = []
    note = Callback(before_batch=lambda cb: cb.training and shapes.append(cb.x.shape))
    quiet(learn).fit(epochs, cbs=[*policies, note])
    return np.array(shapes)


COMPANY = {
    "alone": list,
    "balance": lambda: [BalanceClasses("over")],
    "prune": lambda: [PruneSamples(lambda stats: np.arange(stats.n) % 2 == 0)],
    "by loss": lambda: [SampleByLoss()],
    "size": lambda: [EpochSize(500)],
    "all": lambda: [BalanceClasses(), PruneSamples(lambda stats: stats.loss < 0.1), SkipEasy()],
}


@pytest.mark.parametrize("company", COMPANY)
def test_a_torch_loader_pads_within_the_cap_whatever_draws(company):
    data = [(torch.ones(length), int(i % 4 == 0)) for i, length in enumerate(long_tailed(300))]
    loaders = (DataLoader(part, 8, shuffle=True, collate_fn=padded) for part in (data, data[:8]))
    learn = Learner(DataLoaders(*loaders, device="cpu"), Pool(1, 2), F.cross_entropy)
    policies = [BatchByLength(lambda item: len(item[0]), max_tokens=128), *COMPANY[company]()]
    costs = shapes_in(learn, policies, 3).prod(1)
    assert costs.max() <= 128 and costs.sum() < 1.2 * long_tailed(300) @ policies[0].stats.seen


@pytest.mark.parametrize("max_tokens", [None, 60])
@pytest.mark.parametrize("company", ["balance", "prune", "size"])
def test_it_changes_no_draw(company, max_tokens):
    alone, beside = (
        fit([*COMPANY[company](), *extra]) for extra in ([], [BatchByLength(LENGTHS, max_tokens=max_tokens)])
    )
    assert all(sorted(alone.rows(e)) == sorted(beside.rows(e)) for e in range(2))


def test_a_fastai_text_loader_needs_no_lengths(files):
    learn = texts(files)[0]
    lengths = np.array([len(x) for x, _ in learn.dls.train_ds])
    shapes = shapes_in(learn, [policy := BatchByLength(max_tokens=3 * lengths.max())])
    assert shapes.prod(1).max() <= 3 * lengths.max() and len(set(shapes[:, 0])) > 1 and (policy.stats.seen == 1).all()
    assert shapes_in(learn, [BatchByLength()])[0].tolist() == [8, lengths.max()]
    item = learn.dls.train_ds.items.index[np.flatnonzero(lengths == lengths.max())[0]]
    with pytest.raises(ValueError, match=rf"\(item {item}\).* has length {lengths.max()}\b"):
        learn.fit(1, cbs=BatchByLength(max_tokens=lengths.max() - 1))


def test_a_loaders_own_sort_key_orders_batches_but_is_no_count_of_tokens():
    train_dl = SortedDL(list(zip(*tensors())), sort_func=lambda item: 1 + int(item[0][0]) % 2, bs=8, num_workers=0)
    learn = make_learner(DataLoaders(train_dl, make_dls().valid, device="cpu"))
    assert np.mean([np.ptp(np.array(batch) % 2) for batch in fit(BatchByLength(), 1, learn).epochs[0]]) < 0.2
    with pytest.raises(ValueError, match="default `sort_func`"):
        learn.fit(1, cbs=BatchByLength(max_tokens=30))


FORMS = {
    "list": np.ndarray.tolist,
    "floats": lambda lengths: lengths.astype(np.float32),
    "bytes": lambda lengths: lengths.astype(np.uint8),
    "text": lambda lengths: [f" {length}" for length in lengths],
    "tensor": torch.tensor,
    "masked": np.ma.array,
    "column": lambda lengths: lengths[:, None],
    "nullable": partial(pd.Series, dtype="Int64"),
    "categorical": partial(pd.Series, dtype="category"),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_lengths_gives_one_plan(form):
    clean, other = (fit(BatchByLength(x, max_tokens=300, seed=0), 1) for x in (LENGTHS, FORMS[form](LENGTHS)))
    assert clean.epochs == other.epochs


@pytest.mark.parametrize("bad", [0, -3, np.nan, np.inf, None, pd.NA, "", "a whole sentence", [4, 2]])
def test_a_bad_length_is_refused_by_sample_before_its_window(bad):
    learn = make_learner()
    with pytest.raises(ValueError, match="`lengths`.*the sample at idx 17 has"):
        learn.fit(2, cbs=BatchByLength([*LENGTHS[:17], bad, *LENGTHS[18:]], start=0.5))
    assert learn.train_iter == 0


def test_rows_that_never_train_need_no_length():
    lengths = np.where(np.arange(N) % 2, np.nan, LENGTHS)
    assert len(PlanLoader(Subset(DATA, range(0, N, 2)), 8, BatchByLength(lengths))) == 6
    loader = DataLoader(DATA, 8, sampler=range(0, N, 2))
    learn = make_learner(DataLoaders(loader, DataLoader(DATA, 8), device="cpu"))
    assert sorted(fit(BatchByLength(lengths), 1, learn).rows(0)) == list(range(0, N, 2))


@pytest.mark.parametrize(
    "policies, options, message",
    [
        (lambda: BatchByLength(), {}, "needs `lengths`"),
        (lambda: BatchByLength(LENGTHS[1:]), {}, "`lengths` has 95 values, but it needs 96"),
        (lambda: BatchByLength(np.ones((N, 5))), {}, r"one number for each sample.*\(96, 5\)"),
        (lambda: BatchByLength(np.ma.array(LENGTHS, mask=np.arange(N) == 17)), {}, "idx 17 has nan"),
        (lambda: BatchByLength(LENGTHS > 5), {}, "got bool values"),
        (lambda: BatchByLength([5] * 95 + [99], max_tokens=50), {}, "idx 95 has length 99.*at least 99"),
        (lambda: BatchByLength(LENGTHS, max_tokens=0), {}, "`max_tokens`"),
        (lambda: BatchByLength(LENGTHS, max_tokens="512"), {}, "`max_tokens`"),
        (lambda: BatchByLength(LENGTHS, max_tokens=30), {"fixed_shape": True}, "`fixed_shape` or `max_tokens`"),
        (lambda: [BatchByLength(LENGTHS), BatchByBin(LENGTHS)], {}, "both arrange"),
        (lambda: [BatchByLength(LENGTHS), KeepTogether(np.arange(N) // 2)], {}, "both arrange"),
    ],
)
def test_bad_arguments(policies, options, message):
    with pytest.raises(ValueError, match=message):
        len(PlanLoader(DATA, 8, policies(), **options))


def test_lengths_that_are_all_equal_get_a_warning():
    with pytest.warns(UserWarning, match="Every sample has length 2"):
        PlanLoader(DATA, 8, BatchByLength(len))  # That of the pair
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        PlanLoader(DATA, 8, BatchByLength(LENGTHS))
