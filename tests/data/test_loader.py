import random

import numpy as np
import pytest
import torch
from fastai.callback.data import PartialDL, WeightedDL
from fastai.data.all import DataLoader, DataLoaders, TfmdDL, set_seed
from fastai.text.data import LMDataLoader
from support import POLICIES, Items, N, fit, make_datasets_dls, make_dls, make_learner, run_python, tensors
from torch.utils import data as tud

from fastai_dynsample import BalanceClasses, IndexedDL, SampleByLoss, TrackSamples
from fastai_dynsample.tensors.generators import borrowed_rng, generator_states, set_generator_states

DATA = tud.TensorDataset(*tensors())


def assert_rows_match(dl):
    batches = list(dl)
    for idx, x, y in batches:
        assert (
            idx.dtype == torch.int64 and torch.equal(x, DATA.tensors[0][idx]) and torch.equal(y, DATA.tensors[1][idx])
        )
    return [idx.tolist() for idx, _, _ in batches]


LOADERS = {
    "gathered": lambda w: TfmdDL(DATA, 10, shuffle=True, num_workers=w),
    "itemwise": lambda w: DataLoader(Items(*tensors()), 10, shuffle=True, drop_last=True, num_workers=w),
    "skipping": lambda w: TfmdDL(Items(*tensors(), skip=range(5, 30)), 10, shuffle=True, drop_last=True, num_workers=w),
    "weighted": lambda w: WeightedDL(DATA, 10, wgts=np.arange(N), shuffle=True, num_workers=w),
    "torch": lambda w: tud.DataLoader(Items(*tensors()), 10, shuffle=True, num_workers=w, persistent_workers=w > 0),
    "torch_gathered": lambda w: tud.DataLoader(
        DATA, 10, sampler=tud.WeightedRandomSampler(range(N), 50), num_workers=w
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_it_follows_the_loaders_own_order(kind, workers):
    set_seed(0)
    stock = LOADERS[kind](workers)
    expected = [[x[:, 0].long().tolist() for x, _ in stock] for _ in range(2)]
    set_seed(0)
    dl = IndexedDL(LOADERS[kind](workers))
    assert [assert_rows_match(dl) for _ in range(2)] == expected and len(dl) == len(stock)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["gathered", "itemwise", "torch", "torch_gathered"])
def test_it_loads_just_the_batches_given(kind, workers):
    batches = [[5, 5, 1], [95], list(range(20, 40)), [0, 2]]
    dl = IndexedDL(LOADERS[kind](workers), batches)
    assert assert_rows_match(dl) == assert_rows_match(dl.new()) == batches and len(dl) == 4
    assert dl.one_batch()[0].tolist() == batches[0]


@pytest.mark.parametrize("batches", [[[N]], [[-1]], [[0.5]], [[]], [1, 2], [[True, False]]])
def test_bad_batches(batches):
    with pytest.raises((ValueError, TypeError), match="`batches`"):
        IndexedDL(TfmdDL(DATA), batches)


def test_spawned_workers(tmp_path):
    (tmp_path / "spawn.py").write_text("""
import multiprocessing, torch, support, fastai_dynsample as dyn
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    augment = dyn.AugmentIf([torch.clone], when=lambda stats: stats.loss < 0)
    dls = support.make_dls(skip=[3], num_workers=1, after_batch=[augment])
    dls.loaders[1] = torch.utils.data.DataLoader(support.Items(*support.tensors()), 8)
    print(len(support.fit(dyn.PruneSamples(lambda s: s.loss < 0), 1, learn=support.make_learner(dls)).rows(0)))
    dl = torch.utils.data.DataLoader(dls.valid_ds, 8, num_workers=1, multiprocessing_context="spawn")
    print(all(torch.equal(i, x[:, 0].long()) for i, x, y in dyn.IndexedDL(dl, [[4, 2], [9]])))
""")
    assert run_python("spawn.py").stdout.split() == ["95", "True"]


def key(item):
    return float(item[0][1])


def sort_in_place(items):
    items.sort(key=key)
    return tud.default_collate(items)


@pytest.mark.parametrize("dl", [
    lambda: TfmdDL(DATA, 8, num_workers=0, before_batch=lambda items: [(x, y + 0) for x, y in sorted(items, key=key)]),
    lambda: DataLoader(DATA, 8, before_batch=lambda items: [item for item in items[::-1] if item[1] != 1]),
    lambda: DataLoader(DATA, 8, before_batch=lambda items: [(x.clone(), y.clone()) for x, y in items]),
    lambda: tud.DataLoader(DATA, 8, collate_fn=sort_in_place),
])  # fmt: skip
def test_traceable_reordering_is_followed(dl):
    assert len(assert_rows_match(IndexedDL(dl()))) == 12
    assert len(assert_rows_match(IndexedDL(dl(), [[0, 2, 0, 3, 4]]))[0]) == 5


@pytest.mark.parametrize("dl", [
    lambda: DataLoader(DATA, 8, before_batch=lambda items: [(x.clone(), y.clone()) for x, y in sorted(items, key=key)]),
    lambda: DataLoader(DATA, 8, before_batch=lambda items: [(x.clone(), y.clone()) for x, y in items[::-1]]),
    lambda: DataLoader(DATA, 8, before_batch=lambda items: [(x.clone(), y.clone()) for x, y in items[1:]]),
    lambda: DataLoader(DATA, 8, after_batch=lambda b: (b[0][1:], b[1][1:])),
    lambda: DataLoader(DATA, 8, create_batch=lambda items: tud.default_collate(sorted(items, key=key))),
    lambda: tud.DataLoader(DATA, 8, collate_fn=lambda items: tud.default_collate(sorted(items, key=key))),
    lambda: tud.DataLoader(DATA, 8, collate_fn=lambda items: tud.default_collate(items[1:])),
])  # fmt: skip
def test_untraceable_reordering_is_refused(dl):
    with pytest.raises(ValueError, match="cannot be traced"):
        IndexedDL(dl()).one_batch()


class Stream(tud.IterableDataset):
    def __iter__(self):
        return iter(DATA)

    def __len__(self):
        return N


@pytest.mark.parametrize("dl, message", [
    (lambda: DataLoader(Stream(), 8), "map-style"),
    (lambda: tud.DataLoader(Stream(), 8), "map-style"),
    (lambda: DataLoader(DATA, None), "bs=None"),
    (lambda: LMDataLoader([torch.arange(50)] * 4, bs=2, seq_len=5), "language-model"),
    (lambda: DataLoader(DATA, 8, do_batch=tud.default_collate), "do_batch"),
])  # fmt: skip
def test_unusable_loaders_are_refused(dl, message):
    learn = make_learner(DataLoaders(dl(), TfmdDL(DATA)))
    with pytest.raises(TypeError, match=message):
        learn.fit(2, cbs=TrackSamples(start=0.5))
    assert learn.train_iter == 0


@pytest.mark.parametrize("dl, message", [
    (lambda: WeightedDL(DATA, 8, wgts=np.arange(N), shuffle=True, num_workers=0), "WeightedDL"),
    (lambda: PartialDL(DATA, 8, partial_n=40, num_workers=0), "PartialDL"),
    (lambda: DataLoader(DATA, 8, get_idxs=lambda: list(range(N))[::-1]), "get_idxs"),
    (lambda: tud.DataLoader(DATA, 8, sampler=tud.WeightedRandomSampler(range(N), N)), "WeightedRandomSampler"),
    (lambda: tud.DataLoader(DATA, 8, sampler=tud.RandomSampler(DATA, num_samples=40)), "RandomSampler"),
    (lambda: tud.DataLoader(DATA, batch_sampler=[[0, 1], [2, 3, 4]]), "batch_sampler"),
])  # fmt: skip
def test_a_loaders_own_sampling_is_followed_or_refused(dl, message):
    learn = make_learner(DataLoaders(dl(), TfmdDL(DATA, num_workers=0)))
    assert len(fit(TrackSamples(), 1, learn=learn).epochs[0]) == len(learn.dls.train)
    with pytest.raises(ValueError, match=f"{message}.*SampleByLoss would override"):
        learn.fit(2, cbs=SampleByLoss(start=0.5))


@pytest.mark.parametrize("name", POLICIES)
def test_no_validation_row_is_trained_on(name):
    train = np.random.default_rng(0).permutation(N)[:60].tolist()
    shared = tud.DataLoader(DATA, 8, sampler=tud.SubsetRandomSampler(train))
    for dl, allowed in (shared, train), (TfmdDL(DATA, 8, n=60, shuffle=True, num_workers=0), range(60)):
        spy = fit(POLICIES[name](), learn=make_learner(DataLoaders(dl, tud.DataLoader(DATA, 8))))
        assert set() < set(spy.rows(0)) | set(spy.rows(1)) <= set(allowed)


def test_an_indexed_loader_may_be_the_training_loader():
    dls = make_datasets_dls()
    dls.train = IndexedDL(dls.train)
    learn = make_learner(dls, cbs=BalanceClasses("under"))
    assert len(fit([], learn=learn).rows(1)) == 72
    assert learn.get_preds(ds_idx=0)[1].tolist() == tensors()[1].tolist()
    assert learn.predict(dls.valid_ds.items[0])[2].shape == (3,)
    learn.export("model.pkl")


def test_a_batch_that_skipping_leaves_with_one_row_is_padded():
    policy = SampleByLoss()
    spy = fit(policy, 1, learn=make_learner(make_dls(bs=4, shuffle=False, skip=range(5, 12)), norm=True))
    assert spy.epochs[0][:3] == [[0, 1, 2, 3], [4, 4], [12, 13, 14, 15]] and policy.stats.seen[4] == 1


class Batched(Items):
    def __getitems__(self, idx):
        self.reads.append(tuple(idx))
        return [(self.x[i], self.targets[i]) for i in idx]


class Shifted(tud.TensorDataset):
    def __getitem__(self, i):
        return super().__getitem__(i)[0] + 1, 0


def test_whole_batches_are_read_only_where_that_gives_the_same():
    dataset = Batched(*tensors())
    assert_rows_match(IndexedDL(DataLoader(tud.Subset(dataset, range(N)), 48)))
    assert dataset.reads == [tuple(range(48)), tuple(range(48, N))]
    for dl in (
        DataLoader(Shifted(*tensors()), 8),
        tud.DataLoader(Shifted(*tensors()), 8),
        DataLoader(DATA, 8, after_item=lambda o: (o[0] + 1, 0)),
    ):
        assert torch.equal(IndexedDL(dl).one_batch()[1], DATA.tensors[0][:8] + 1)
    nested = tud.Subset(tud.Subset(DATA, range(N - 1, -1, -1)), [3, -1])
    assert IndexedDL(DataLoader(nested, 2)).one_batch()[1][:, 0].tolist() == [92, 0]


def test_targets_that_number_the_rows_are_no_reordering():
    dl = tud.DataLoader(
        DATA, 8, collate_fn=lambda items: (torch.stack([x for x, _ in items]), torch.arange(len(items)))
    )
    assert IndexedDL(dl, [[5, 2, 9]]).one_batch()[1][:, 0].tolist() == [5, 2, 9]


def test_an_after_batch_that_reorders_the_rows_is_refused():
    data = tud.TensorDataset(torch.arange(16.0), torch.arange(16))
    with pytest.raises(ValueError, match="`after_batch` reorders the rows"):
        next(iter(IndexedDL(DataLoader(data, bs=8, after_batch=lambda batch: tuple(part.flip(0) for part in batch)))))


@pytest.mark.parametrize("has_drawn", [False, True])
def test_an_accelerators_generator_is_set_back_only_if_it_has_moved(has_drawn, monkeypatch):
    state, calls = torch.zeros(8, dtype=torch.uint8), []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: state.clone())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda saved, device: calls.append(saved.tolist()))
    with borrowed_rng(torch.device("cuda")):
        state += has_drawn
    assert calls == [[0] * 8] * has_drawn


def test_generator_states_that_pinning_has_made_lists_are_set():
    states = generator_states()
    want = random.random(), np.random.random()
    version, words, gauss = states["python"]
    set_generator_states(states | {"python": [version, list(words), gauss], "numpy": list(states["numpy"])})
    assert (random.random(), np.random.random()) == want
