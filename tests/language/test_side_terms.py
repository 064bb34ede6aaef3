"""Terms that a model adds to its loss: the whole batch's stay in the gradient, and a sample's are refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from language_models import LR, WEIGHTS, N, flat
from trainers import arguments

import fastai_dynsample as dyn
from fastai_dynsample.transformers import SamplingTrainer

X, Y = torch.randn(N, 2, generator=torch.Generator().manual_seed(0)), torch.arange(N) % 3
TERMS = {
    "a penalty": lambda model, hidden, labels: model.head.weight.square().sum() / 10,
    "a small penalty": lambda model, hidden, labels: model.head.weight.square().sum() * 2e-3,
    "a penalty apart": lambda model, hidden, labels: model.apart.square().sum() * 1e-3,
    "activations": lambda model, hidden, labels: hidden.square().mean(),
    "a second head": lambda model, hidden, labels: F.cross_entropy(hidden, labels),
}


class Net(torch.nn.Module):
    def __init__(self, term, returns_it=False, main=F.cross_entropy):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.apart = (
            torch.nn.Linear(2, 4),
            torch.nn.Linear(4, 3),
            torch.nn.Parameter(torch.ones(1)),
        )
        self.term, self.returns_it, self.main = TERMS[term], returns_it, main

    def forward(self, x, labels):
        logits, term = self.head(hidden := self.body(x).tanh()), self.term(self, hidden, labels)
        return {"loss": self.main(logits, labels) + term, "logits": logits} | (
            {"aux_loss": term} if self.returns_it else {}
        )


def trainer_for(model, policies, bs=4, kind=SamplingTrainer, **options):
    options |= {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "num_train_epochs": 1}
    args = arguments(per_device_train_batch_size=bs, train_sampling_strategy="sequential", **options)
    return kind(model, args, train_dataset=[{"x": x, "labels": y} for x, y in zip(X, Y)], policies=policies)


@pytest.mark.parametrize("bs, bf16", [(4, False), (1, False), (4, True)])
@pytest.mark.parametrize("term", list(TERMS)[:4])
def test_a_term_of_the_whole_batch_stays_as_it_is(term, bs, bf16):
    model, losses = Net(term), []
    for idx in torch.arange(N).split(bs):
        with torch.autocast("cpu", enabled=bf16):
            logits, extra = model.head(hidden := model.body(X[idx]).tanh()), model.term(model, hidden, Y[idx])
            each = F.cross_entropy(logits, Y[idx], reduction="none")
        ((each * torch.tensor(WEIGHTS)[idx]).mean() + extra).backward()
        torch.optim.SGD(model.parameters(), LR).step(), model.zero_grad(), losses.extend(each.tolist())
    policies = [dyn.WeightSamples(WEIGHTS), dyn.TrackSamples()]
    (trainer := trainer_for(Net(term, returns_it=term == "activations"), policies, bs, bf16=bf16)).train()
    torch.testing.assert_close(flat(trainer.model), flat(model), rtol=0, atol=1e-3 if bf16 else 1e-6)
    torch.testing.assert_close(trainer.model.apart, model.apart)
    np.testing.assert_allclose(trainer.stats.loss, losses, rtol=0.01 if bf16 else 1e-5)


@pytest.mark.parametrize(
    "term, returns_it", [("activations", False), ("a second head", False), ("a second head", True)]
)
@pytest.mark.parametrize(
    "make, message", [(lambda: dyn.WeightSamples(WEIGHTS), "aux_loss"), (dyn.TrackSamples, "sample_losses")]
)
def test_one_that_may_be_a_samples_own_is_refused(term, returns_it, make, message):
    with pytest.raises(ValueError, match=message):
        (trainer := trainer_for(Net(term, returns_it), make())).train()
    assert trainer.state.global_step == 0


def test_a_side_term_does_not_hide_an_unknown_loss():
    def focal(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none").square().mean()

    with pytest.raises(ValueError, match="not the cross-entropy"):
        (trainer := trainer_for(Net("a penalty", main=focal), dyn.TrackSamples())).train()
    assert torch.equal(flat(trainer.model), flat(Net("a penalty")))


@pytest.mark.parametrize("way", ["with the logits shifted", "compiled"])
def test_where_the_loss_must_be_made_again_a_side_term_is_refused_and_not_dropped(way):
    model = Net("a small penalty")
    if way == "compiled":
        model.compile(backend="aot_eager")
    with pytest.raises(ValueError, match="would not reach the gradient"):
        trainer_for(model, dyn.WeightSamples(WEIGHTS) if way == "compiled" else dyn.AdjustLogits()).train()
