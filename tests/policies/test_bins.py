import numpy as np
import pytest
from support import fit, make_dls, make_learner

from fastai_dynsample import BatchByBin


def bins_of(spy, sizes, epoch=0):
    bins = np.repeat(np.arange(len(sizes)), sizes)
    assert all(len(set(bins[batch])) == 1 for batch in spy.epochs[epoch])
    return [bins[batch[0]] for batch in spy.epochs[epoch]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ten_twenty_thirty(workers, drop_last):
    spy = fit(BatchByBin(sizes=[10, 20, 30]), n=60, num_workers=workers, drop_last=drop_last)
    assert spy.sizes(0) == spy.sizes(1) == [8, 2, 8, 8, 4, 8, 8, 8, 6]
    assert bins_of(spy, [10, 20, 30]) == [0, 0, 1, 1, 1, 2, 2, 2, 2]
    assert sorted(spy.rows(0)) == list(range(60)) and spy.epochs[0] != spy.epochs[1]


@pytest.mark.filterwarnings("ignore:With last='drop'")
@pytest.mark.parametrize(
    "kwargs, sizes",
    [
        ({}, [3, 2, 2, 2, 2]),
        ({"last": "drop"}, [3, 3]),
        ({"last": "pad"}, [3] * 5),
        ({"min_bs": 3}, [3] * 5),
        ({"min_bs": 1}, [3, 3, 1, 2, 1]),
    ],
)
def test_leftovers(kwargs, sizes):
    policy = BatchByBin(sizes=[7, 2, 1], **kwargs)
    spy = fit(policy, 1, learn=make_learner(make_dls(10, bs=3), norm=kwargs.get("min_bs") != 1))
    assert spy.sizes(0) == sizes and bins_of(spy, [7, 2, 1]) == sorted(bins_of(spy, [7, 2, 1]))
    assert policy.stats.seen.max() == 1 and policy.stats.seen.sum() == (6 if kwargs.get("last") == "drop" else 10)


def test_dropping_a_whole_bin_warns():
    with pytest.warns(UserWarning, match="1 bins do not train"):
        fit(BatchByBin(sizes=[5, 91], last="drop"), 1)


def test_keys_go_in_sorted_order_and_an_unshuffled_loader_stays_so():
    keys = np.array(["b", "a", "c"] * 4)
    assert fit(BatchByBin(keys), 1, n=12, shuffle=False).epochs[0] == [[1, 4, 7, 10], [0, 3, 6, 9], [2, 5, 8, 11]]


def test_shuffle_bins():
    order = bins_of(fit(BatchByBin(sizes=[32] * 3, shuffle_bins=True, seed=0)), [32] * 3)
    assert order != sorted(order) == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"sizes": [10, 20]}, "add up to .* 96, but they add up to 30"),
        ({"sizes": [97, -1]}, "`sizes`"),
        ({}, "either"),
        ({"bins": [0] * 96, "sizes": [96]}, "either"),
        ({"sizes": [96], "last": "wrap"}, "`last`"),
        ({"sizes": [96], "min_bs": 9}, "`min_bs`"),
        ({"bins": [0, "a"] * 48}, "cannot be sorted"),
    ],
)
def test_bad_arguments(kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(BatchByBin(**kwargs, start=0.5), 2)
