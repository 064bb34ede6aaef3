"""Each trainer and loss of a language model, against the stock trainer and against samples that run one at a time."""

import numpy as np
import pytest
import torch
from language_models import SETUPS, WEIGHTS, N, by_hand, flat, watched
from support import assert_same_stats, stats_of

import fastai_dynsample as dyn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
every_setup = pytest.mark.parametrize("name", SETUPS)


def weighing(weights=WEIGHTS):
    return [dyn.WeightSamples(weights), dyn.TrackSamples()]


@every_setup
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 3, "bf16": True}], ids=["plain", "bf16"])
def test_weights_of_1_give_the_stock_trainers_model(name, options):
    results = []
    for policies in None, weighing(np.ones(N)):
        trainer = SETUPS[name].trainer(policies, num_train_epochs=2, logging_steps=1, **options)
        trainer.train()
        results.append((flat(trainer.model), [log.get("loss") for log in trainer.state.log_history]))
    assert torch.equal(results[0][0], results[1][0]) and results[0][1] == results[1][1]
    assert (trainer.stats.seen == 2).all()


@every_setup
@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_sample_has_its_own_loss_and_weight(name, accumulate):
    updates = watched(trainer := SETUPS[name].trainer(weighing(), gradient_accumulation_steps=accumulate))
    trainer.train()
    parameters, losses = by_hand(SETUPS[name], updates, WEIGHTS)
    np.testing.assert_allclose(trainer.stats.loss, losses, rtol=2e-3, atol=1e-4)
    torch.testing.assert_close(flat(trainer.model), parameters, rtol=1e-3, atol=1e-4)
    assert (parameters - by_hand(SETUPS[name], updates, np.ones(N))[0]).abs().max() > 5e-4


@every_setup
def test_so_it_has_in_bf16(name):
    updates = watched(trainer := SETUPS[name].trainer(weighing(), bf16=True, gradient_accumulation_steps=4))
    trainer.train()
    (parameters, losses), (unweighted, _) = (by_hand(SETUPS[name], updates, each) for each in (WEIGHTS, np.ones(N)))
    np.testing.assert_allclose(trainer.stats.loss, losses, rtol=0.1)
    assert (flat(trainer.model) - parameters).norm() < 0.3 * (unweighted - parameters).norm()


@every_setup
def test_a_resumed_fit_ends_as_the_whole_one(name):
    def fit(checkpoint, **options):
        policies = [*weighing(), dyn.SampleByLoss(start=0.5)]
        trainer = SETUPS[name].trainer(policies, num_train_epochs=2, per_device_train_batch_size=2, **options)
        if checkpoint and "experts" in name:  # The stock Trainer, too, leaves their weights out when it resumes
            trainer.model.load_state_dict(type(trainer.model).from_pretrained(checkpoint).state_dict())
        trainer.train(checkpoint)
        return trainer

    whole = fit(None, save_strategy="steps", save_steps=2)
    for step in 2, (whole.state.global_step - 1) // 2 * 2:
        resumed = fit(f"saved/checkpoint-{step}")
        assert torch.equal(flat(whole.model), flat(resumed.model))
        assert_same_stats(stats_of(whole), stats_of(resumed))
