"""What PlanLoader yields. What it shares with PlanSampler is in test_passes.py."""

import multiprocessing
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from adapters import DATA
from fastai.torch_core import TensorImage
from support import Items, N, tensors
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, default_collate

import fastai_dynsample as dyn
from fastai_dynsample import PlanLoader


class Dicts:
    def __len__(self):
        return N

    def __getitem__(self, i):
        return {"row": i, "text": "a" * (i % 5)}


class Columns(Dicts):
    """Gives whole batches, in a form that only its own `collate_fn` knows."""

    def __getitems__(self, idx):
        return {"rows": torch.tensor(idx)}


def by_length(items):
    assert all(set(item) == {"row", "text"} for item in items)
    items[:] = sorted((item for item in items if item["row"] != 3), key=lambda item: item["text"])
    return default_collate(items)


@pytest.mark.parametrize("data", [DATA, Items(*tensors()), Dicts(), list(range(N))], ids=type)
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_those_of_a_torch_loader(data, workers):
    ours, stock = PlanLoader(data, 10, shuffle=False, num_workers=workers), DataLoader(data, 10)
    assert len(ours) == len(stock)
    for step, ((idx, *parts), batch) in enumerate(zip(ours, stock, strict=True)):
        assert idx.dtype == torch.int64 and idx.tolist() == list(range(N))[10 * step : 10 * step + 10]
        assert repr(parts) == repr(batch if isinstance(batch, list) else [batch])


@pytest.mark.parametrize("workers", [0, 2])
def test_indices_and_weights_follow_a_collate_function_that_sorts_and_drops(workers):
    policies = [dyn.WeightSamples(np.arange(N)), dyn.TrackSamples()]
    loader = PlanLoader(Dicts(), 8, policies, collate_fn=by_length, num_workers=workers)
    for idx, batch in loader:
        assert idx.tolist() == batch["row"].tolist() == loader.weights(idx).tolist()
        loader.update(idx, batch["row"])
    np.testing.assert_array_equal(loader.stats.loss, np.where(np.arange(N) == 3, np.nan, np.arange(N)))


def test_a_dataset_that_reads_whole_batches():
    batches = list(PlanLoader(Columns(), 8, collate_fn=lambda batch: batch))
    assert len(batches) == 12 and all(torch.equal(idx, batch["rows"]) for idx, batch in batches)


def test_batches_and_weights_go_to_the_device_and_indices_stay():
    idx, x, y = next(iter(loader := PlanLoader(DATA, 8, device="meta")))
    assert [t.device.type for t in (idx, x, y, loader.weights(idx))] == ["cpu", "meta", "meta", "meta"]


def test_a_resumed_pass_loads_only_what_is_left():
    first, second = (PlanLoader(Items(*tensors()), 8, seed=0) for _ in range(2))
    taken = [batch[0] for _, batch in zip(range(5), first)]
    second.load_state_dict(first.state_dict())
    second.dataset.reads.clear()
    rest = [batch[0] for batch in second]
    assert sorted(torch.cat(taken + rest).tolist()) == list(range(N))
    assert second.dataset.reads == torch.cat(rest).tolist()


@pytest.mark.parametrize("when", [3, 11])
def test_a_look_from_inside_the_loop_disturbs_nothing(when):
    loader = PlanLoader(DATA, 8, dyn.TrackSamples(), num_workers=1, persistent_workers=True)
    for step, (idx, *_) in enumerate(loader):
        loader.update(idx, idx)
        if step == when:
            next(iter(loader))
    assert loader.stats.epochs == 1 and loader.stats.loss.tolist() == list(range(N))


def test_accelerate_passes_it_through_and_checkpoints_it():
    def prepared():
        accelerator, loader = Accelerator(cpu=True), PlanLoader(DATA, 8, dyn.TrackSamples(), seed=0)
        accelerator.register_for_checkpointing(loader)
        assert accelerator.prepare(loader) is loader
        return accelerator, loader

    (saver, first), (resumer, second) = prepared(), prepared()
    for _, (idx, *_) in zip(range(6), first):
        first.update(idx, idx)
    saver.save_state("saved"), resumer.load_state("saved")
    assert len([second.update(idx, idx) for idx, *_ in second]) == 6
    assert second.stats.loss.tolist() == list(range(N))


@pytest.mark.parametrize("kwargs", [{"batch_size": 4}, {"sampler": [0]}, {"batch_sampler": [[0]]}, {"in_order": False}])
def test_arguments_that_would_override_the_plan_are_refused(kwargs):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(kwargs))}"):
        PlanLoader(DATA, 8, **kwargs)


def test_an_update_for_another_batch_or_a_second_one_is_refused():
    idx, *_ = next(iter(loader := PlanLoader(DATA, 8, dyn.TrackSamples())))
    with pytest.raises(ValueError, match="not those of a batch that is due"):
        loader.update(idx ^ 1, idx)
    loader.update(idx, idx)
    with pytest.raises(ValueError, match="at most once"):
        loader.update(idx, idx)


class Ragged(Dicts):
    """One item in twenty is shorter than the rest."""

    def __getitem__(self, i):
        return torch.full((3 if i % 20 == 7 else 8,), i), i


class InFileOrder(Dicts):
    def __getitems__(self, idx):
        return [self[i] for i in sorted(idx)]


@dataclass
class Padded:
    x: torch.Tensor
    y: torch.Tensor

    def to(self, device):
        return Padded(self.x.to(device), self.y.to(device))


def padded(items):
    return pad_sequence([x for x, _ in items], True), torch.tensor([y for _, y in items])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", [padded, lambda items: Padded(*padded(items)), lambda items: [[y for _, y in items]]])
def test_a_collate_function_that_sorts_a_copy_is_refused(form, seed):
    with pytest.raises(ValueError, match="reorders the rows"):
        list(PlanLoader(Ragged(), 16, seed=seed, collate_fn=lambda b: form(sorted(b, key=lambda item: len(item[0])))))


def test_a_getitems_that_sorts_is_refused_and_a_random_one_is_not():
    class Flipping(Dicts):
        def __getitems__(self, idx):
            return [(i, int(torch.rand(()) < 0.5)) for i in idx]

    with pytest.raises(ValueError, match="`__getitems__` reorders"):
        list(PlanLoader(InFileOrder(), 8))
    torch.manual_seed(0)
    assert all(torch.equal(idx, rows) for idx, rows, _ in PlanLoader(Flipping(), 8))


def test_items_that_are_none_may_be_left_out():
    data = [None if i % 10 == 3 else i for i in range(N)]
    loader = PlanLoader(data, 8, collate_fn=lambda items: torch.tensor([i for i in items if i is not None]))
    assert all(torch.equal(idx, rows) for idx, rows in loader)


@pytest.mark.parametrize("collate", [
    lambda items: pack_sequence([x for x, _ in items], enforce_sorted=False),
    lambda items: padded(items)[1].view(2, 2),
    lambda items: padded(items)[1].repeat(2),
])  # fmt: skip
def test_a_batch_may_have_any_shape(collate):
    assert len(list(PlanLoader(Ragged(), 4, collate_fn=collate))) == 24


def test_a_batch_keeps_its_types_on_the_way_to_the_device():
    def collate(items):
        x, y = padded(items)
        return Padded(x, y), UserDict(x=x), namedtuple("Pair", "x name")(x, "a")

    _, own, mapping, pair = next(iter(PlanLoader(Ragged(), 4, collate_fn=collate, device="meta")))
    assert own.x.is_meta and mapping["x"].is_meta and pair.x.is_meta and type(mapping) is UserDict


def test_a_generator_seeds_the_order():
    a, b, c = (next(iter(PlanLoader(DATA, 8, generator=torch.Generator().manual_seed(s))))[0] for s in (1, 1, 2))
    assert a.tolist() == b.tolist() != c.tolist()


class Growing(dyn.SamplePolicy):
    def select(self, ctx):
        return np.arange(ctx.n) < 16 * (ctx.epoch + 1)


def test_the_position_runs_evenly_through_each_epoch_and_across_a_resume():
    first, second, positions = PlanLoader(DATA, 8, Growing()), PlanLoader(DATA, 8, Growing()), []
    for _ in range(2):
        for idx, *_ in first:
            first.update(idx)
            positions.append(first.position)
            if len(positions) == 3:
                second.load_state_dict(first.state_dict())
    assert positions == [0, 0.5, 1, 1.25, 1.5, 1.75] and (first.position, second.position) == (2, 1.25)
    assert [second.position for _ in second] == positions[3:]


@pytest.mark.filterwarnings("error:`len`")
def test_a_loop_that_never_asks_past_the_end_gets_the_right_len_or_is_told():
    def lengths(set_epoch):
        loader, found = PlanLoader(DATA, 8, Growing()), []
        for epoch in range(3):
            if set_epoch:
                loader.set_epoch(epoch)
            found.append(len(loader))
            batches = iter(loader)
            for _ in range(found[-1]):
                loader.update(next(batches)[0])
        return found

    assert lengths(True) == [2, 4, 6]
    with pytest.warns(UserWarning, match="`len` gave 2.*This epoch has 4"):
        lengths(False)


def test_a_late_update_is_never_dropped_in_silence():
    loader = PlanLoader(DATA, 48, dyn.BalanceClasses())
    for step, (idx, *_) in enumerate(loader):
        if not step:
            loader.update(idx)
    with pytest.raises(ValueError, match="after its epoch had ended"):
        loader.update(idx)


def test_persistent_workers_end_with_the_loader():
    before = set(multiprocessing.active_children())
    next(iter(loader := PlanLoader(DATA, 8, num_workers=1, persistent_workers=True)))
    (worker,) = set(multiprocessing.active_children()) - before
    del loader
    assert not worker.is_alive()


@pytest.mark.parametrize("kind", [torch.Tensor, TensorImage])
def test_trying_a_collate_function_copies_only_the_rows_of_a_tensor(kind):
    def collate(items):
        copied.extend(item.x.untyped_storage().nbytes() for item in items if item.x.data_ptr() not in own)
        assert {type(item.x) for item in items} == {kind}
        return torch.stack([item.x for item in items])

    items, copied = [SimpleNamespace(x=row) for row in torch.rand(1000, 5).as_subclass(kind)], []
    own = {item.x.data_ptr() for item in items}
    next(iter(dyn.PlanLoader(items, 8, dyn.EpochSize(16), collate_fn=collate)))
    assert set(copied) == {5 * 4}
