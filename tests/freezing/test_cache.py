"""Kept outputs save work, and a fit with them is always the fit without them."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, MixUp, hook_outputs
from fastai.data.all import DataLoaders, TfmdDL
from fastai.torch_core import TensorImage
from hypothesis import given
from hypothesis import strategies as st
from settling import EPOCHS, Counted, Deep, as_without_the_cache, fitted
from support import POLICIES, N, make_dls, tensors
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.resnet import BasicBlock

from fastai_dynsample.freezing.digests import row_digests, word_sums


def test_later_epochs_compute_two_rows_of_a_batch_in_training_and_in_validation(capsys):
    counts = []
    note = Callback(after_epoch=lambda cb: counts.append(cb.learn.model.first.rows))
    ours = as_without_the_cache(cbs=lambda: [note])
    assert counts[4] - counts[3] == 2 * (12 + 3) and counts[9] - counts[8] == N + 20
    assert f"It reused their output for {ours.reused} rows" in capsys.readouterr().out


@pytest.mark.parametrize("name", POLICIES)
def test_with_every_policy(name):
    ours = as_without_the_cache(cbs=lambda: POLICIES[name](seed=0), epochs=8, make=lambda: Deep(norm=False))
    assert ours.reused > 0


def test_past_the_memory_limit_rows_are_computed_again():
    room = 20 * (16 * 4 + 1000) / 2**30
    some, every = fitted(max_gb=room), fitted()
    assert 0 < some.reused <= 20 * (EPOCHS - 1) < every.reused
    torch.testing.assert_close(some.weights, every.weights, rtol=0, atol=2e-5)


class Jitter(Callback):
    run_valid = False

    def __init__(self, share):
        self.share = share

    def before_batch(self):
        self.learn.xb = (self.x + 1e-3 * torch.randn_like(self.x) * (torch.rand(len(self.x), 1) < self.share),)


@pytest.mark.parametrize("change", [lambda: Jitter(1), lambda: MixUp(8.0)])
def test_inputs_that_change_are_never_reused(change, capsys):
    assert as_without_the_cache(cbs=lambda: [change()]).reused == 0
    assert "since what they are given changes from epoch to epoch" in capsys.readouterr().out


def test_with_some_rows_augmented_the_others_are_reused():
    assert 20 < as_without_the_cache(cbs=lambda: [Jitter(0.4)]).reused < 200


EDITS = {
    "a weight, through .data": lambda model: model.first.weight.data[3, 1].add_(1e-3),
    "a buffer": lambda model: model.second[1].running_var.mul_(1.001),
    "loaded weights": lambda model: model.first.load_state_dict({"bias": torch.ones(16)}, strict=False),
    "a sign": lambda model: model.first.bias.data.neg_(),
    "a setting": lambda model: setattr(model.second[1], "eps", 0.5),
    "a setting, by very little": lambda model: setattr(model.second[1], "eps", 2e-5),
    "a new hook": lambda model: model.first.register_forward_hook(lambda module, x, out: out * 2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_layer_that_has_changed_is_computed_again(edit):
    def change(cb):
        if cb.train_iter == 29 and cb.training:
            EDITS[edit](cb.learn.model)

    assert as_without_the_cache(cbs=lambda: [Callback(before_batch=change)], atol=3e-6).reused > 0


class Does(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.last = work, torch.zeros(())

    def forward(self, x):
        return self.work(self, x)


def remembers(self, x):
    x, self.last = x + self.last, x.detach()[0].mean()
    return x


NOT_OF_THE_ROW = {
    "noise in training": lambda self, x: x + self.training * torch.randn_like(x),
    "rare noise": lambda self, x: x + (torch.rand(len(x), 1) < 0.02),
    "the batch's mean": lambda self, x: x - x.mean(0),
    "the place in the batch": lambda self, x: x + torch.arange(len(x))[:, None] / 8,
    "the last batch": remembers,
}


@pytest.mark.parametrize("name", NOT_OF_THE_ROW)
def test_a_layer_whose_output_is_not_of_its_row_alone_is_not_skipped(name):
    ours = as_without_the_cache(make=lambda: Deep(Does(NOT_OF_THE_ROW[name])))
    assert ours.learn.model.first.rows >= EPOCHS * N


def test_dropout_among_frozen_layers_ends_and_that_after_them_goes_on():
    def make():
        model = Deep(nn.Dropout(0.5))
        model.head.insert(1, nn.Dropout(0.5))
        return model

    modes = []
    note = Callback(
        after_pred=lambda cb: cb.training and modes.append((cb.model.middle.training, cb.model.head[1].training))
    )
    assert as_without_the_cache(make=make, cbs=lambda: [note]).reused > 200
    assert (modes[0], modes[20]) == ((True, True), (False, True))


class Skips(Deep):
    def forward(self, x):
        early = self.first(x[:, 1:])
        return self.head(self.second(early) + early.mean(0))


class Hooked(Deep):
    """As fastai's U-Net."""

    def __init__(self):
        super().__init__()
        self.kept = hook_outputs([self.first, self.second[0]], detach=False)

    def forward(self, x):
        return self.head(self.second(self.first(x[:, 1:])) + sum(self.kept.stored))


class Twice(Deep):
    def forward(self, x):
        return self.head(self.second(self.first(x[:, 1:])) + self.second(self.first(-x[:, 1:])))


class Sometimes(Deep):
    """Its trial passes, since few batches take the other way."""

    def forward(self, x):
        early = self.first(x[:, 1:])
        late = self.second(early)
        return self.head(late + early if len(x) > 4 and x[0, 0] % 5 == 0 else late)


@pytest.mark.parametrize("make", [Skips, Hooked, Twice, Sometimes])
def test_layers_whose_inner_outputs_are_needed_are_not_skipped(make):
    assert as_without_the_cache(make=make).learn.model.first.rows > 0.8 * EPOCHS * N


def test_it_says_why_it_only_freezes(capsys):
    fitted(Twice)
    assert "It reused none of their output, since the frozen layers run more than once" in capsys.readouterr().out


@pytest.mark.parametrize("keeps", [lambda out: out, lambda out: out.mean(1).tolist(), len])
def test_a_hook_sees_every_row_unless_it_only_counts_them(keeps):
    seen = []

    def make():
        model = Deep()
        model.first.register_forward_hook(lambda module, x, out: seen.append(keeps(out)))
        return model

    fitted(make)
    sizes = [size if keeps is len else len(size) for size in seen[-15:]]
    assert sizes == ([2] * 15 if keeps is len else [8] * 14 + [4])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.first = nn.Embedding(9, 16), Counted(16, 16)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2)
        self.head = nn.Linear(16, 3)

    def forward(self, tokens):
        hidden = self.layers(self.first(self.words(tokens % 9)), src_key_padding_mask=tokens > 8)
        return self.head(hidden.mean(1))  # The padding counts, so another width is another output


def text_dls():
    def pad(rows):
        tokens = pad_sequence([tokens for tokens, _ in rows], batch_first=True, padding_value=9)
        return tokens, torch.tensor([y for _, y in rows])

    rows = [(torch.tensor([i % 3, i % 7, i % 5, 0, 0, 0][: 3 + (i % 16 == 0) * (i % 3 + 1)]), i % 3) for i in range(N)]
    return DataLoaders(*(DataLoader(rows, 8, shuffle, collate_fn=pad) for shuffle in (True, False)), device="cpu")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_other_padding_or_another_mask_is_another_input():
    ours = as_without_the_cache(make=Encoder, dls=text_dls)
    assert "layers.layers.1" in ours.freeze.frozen and ours.reused > 50


class MaskedIfPadded(Encoder):
    "In validation, torch hands the layers nested tensors if there is a mask. The trial's rows need none."

    def __init__(self, first):
        super().__init__()
        self.first = first

    def forward(self, tokens):
        mask = tokens > 8 if (tokens[:, 3:4] > 8).any() else None
        return self.head(self.layers(self.first(self.words(tokens % 9)), src_key_padding_mask=mask)[:, 0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("first", [nn.Identity, lambda: nn.Linear(16, 16)])
def test_layers_that_pass_nested_tensors_are_computed_again(first):
    def dls():
        both = text_dls()
        both.valid.dataset.append(both.valid.dataset.pop(0))  # Now the first batch has no padding
        return both

    assert as_without_the_cache(make=lambda: MaskedIfPadded(first()), dls=dls).reused > 50


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        relu = nn.ReLU()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), relu, BasicBlock(4, 4), relu, BasicBlock(4, 4))
        self.head = nn.Sequential(relu, nn.Flatten(), nn.Linear(64, 3))
        self.to(memory_format=torch.channels_last)
        self.forms = set()

    def forward(self, x):
        hidden = self.body(x)
        self.forms.add((type(hidden), hidden.is_contiguous(memory_format=torch.channels_last)))
        return self.head(hidden)


def image_dls():
    x, y = tensors()
    data = TensorDataset(F.interpolate(x[:, 1:].reshape(-1, 2, 2, 1), 6), y)
    dls = DataLoaders(*(TfmdDL(data, 8, shuffle=shuffle, num_workers=0) for shuffle in (True, False)), device="cpu")
    torch.manual_seed(0)
    return dls


class Autocast(Callback):
    order = 20  # After fastai has made the inputs plain tensors

    def before_batch(self):
        self.learn.xb, self.context = (TensorImage(self.x),), torch.autocast("cpu", enabled=self.half)
        self.context.__enter__()

    def after_pred(self):
        self.context.__exit__(None, None, None)
        self.learn.pred = self.pred.float()


@pytest.mark.parametrize("half", [False, True])
def test_a_convolutional_network_keeps_its_type_and_layout_in_any_precision(half):
    autocast = type("Autocast", (Autocast,), {"half": half})
    ours = as_without_the_cache(
        make=Convolutional, dls=image_dls, cbs=lambda: [autocast()], atol=1e-2 if half else 2e-5
    )
    assert "body.5" in ours.freeze.frozen and ours.reused > 200 and ours.learn.model.forms == {(TensorImage, True)}


def test_embeddings_alone_are_not_worth_keeping(capsys):
    def make():
        model = TimeFirst()
        model.head.rnn = model.rnn  # So that it has the head's learning rate
        return model

    assert list(fitted(make).freeze.frozen) == ["words"] and "as quick to compute" in capsys.readouterr().out


def test_batches_too_small_for_the_trial_are_computed(capsys):
    assert as_without_the_cache(dls=lambda: make_dls(bs=3), epochs=2).reused == 0
    assert "since the batches have fewer than 4 rows" in capsys.readouterr().out


class TimeFirst(nn.Module):
    """Every text starts and ends with the same token, so those steps look alike in all batches."""

    def __init__(self):
        super().__init__()
        self.words, self.rnn, self.head = nn.Embedding(3, 8), nn.GRU(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        tokens = F.pad((x[:, 1:] > 0.7).long(), (1, 1), value=2)
        return self.head(self.rnn(self.words(tokens.t()))[0][-1])


class OneOutput(nn.GRU):
    def forward(self, x):
        return (super().forward(x)[0],)


def test_steps_in_time_are_not_taken_for_rows():
    def make():
        model = TimeFirst()
        model.rnn = OneOutput(8, 8)
        return model

    assert as_without_the_cache(make=make).reused == 0


class Stashes(Deep):
    def forward(self, x):
        self.early = self.first(x[:, 1:])
        return self.head(self.second(self.early))


def test_a_tensor_that_the_model_sets_aside_has_every_row():
    sizes = set()
    fitted(Stashes, lambda: [Callback(before_backward=lambda cb: sizes.add(len(cb.learn.model.early)))])
    assert sizes == {8}


def test_a_model_that_changes_its_input_is_never_run_twice():
    class Halves(Sometimes):
        def forward(self, x):
            x[:, 1:] /= 2
            return super().forward(x)

    assert as_without_the_cache(make=Halves).reused == 0


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]), st.integers(0, 99))
def test_rows_have_the_same_digest_only_if_they_are_equal(dtype, seed):
    rows = torch.tensor(list(itertools.product([-1, 0, 1], repeat=5))).to(dtype)
    rows = rows[torch.randint(len(rows), (300,), generator=torch.Generator().manual_seed(seed))]
    digests = row_digests(rows, 300)
    assert torch.equal((digests[:, None] == digests).all(2), (rows[:, None] == rows).all(2))
    assert torch.equal(row_digests(rows[7:9], 2), digests[7:9])


def test_the_least_change_to_a_layer_shows():
    weights = torch.randn(1000, 100, generator=torch.Generator().manual_seed(0))
    before = word_sums([weights], weights.device)
    weights[5, 5] = torch.nextafter(weights[5, 5], torch.tensor(9.0))
    assert word_sums([weights], weights.device) != before
