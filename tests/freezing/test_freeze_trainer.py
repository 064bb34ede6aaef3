"""FreezeSettled under the Hugging Face Trainer, and under both trainers on two ranks."""

import pytest
import torch
import transformers as hf
from hugging_face import TASKS, weights_of
from launch import Launch
from settling import encoder_trainer, flops

import fastai_dynsample as dyn

FAMILIES = {"bert": "bert.encoder.layer.1", "llama": "model.layers.1", "gpt2": "transformer.h.1"}


def trained(max_gb=2, company=list, resume=None, **options):
    trainer = encoder_trainer([freeze := dyn.FreezeSettled(max_gb), *company()], **options)
    trainer.train(resume)
    assert all(parameter.requires_grad for parameter in trainer.model.parameters())
    assert all(part.training for part in trainer.model.modules())
    return weights_of(trainer.model), freeze.frozen, freeze.state_dict()["reused"]


def by_length():
    return [dyn.BatchByLength(lambda row: len(row["input_ids"]), seed=0), dyn.SkipEasy(0.9)]


@pytest.mark.parametrize("company", [list, by_length])
@pytest.mark.parametrize("family", FAMILIES)
def test_kept_outputs_change_nothing(family, company):
    (ours, frozen, reused), (computed, also, _) = (trained(gb, company, family=family) for gb in (2, 0))
    assert frozen == also and FAMILIES[family] in frozen and reused > 30
    torch.testing.assert_close(ours, computed, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 2, "rows": 192, "warmup_steps": 5}, {"max_steps": 50}]
)
def test_it_is_the_stock_trainer_with_those_layers_frozen_by_hand(options):
    ours, frozen, _ = trained(dropout=0, **options)
    stock = encoder_trainer(None, dropout=0, **options)

    class ByHand(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            for name in [name for name, step in frozen.items() if step == state.global_step]:
                stock.model.get_submodule(name).requires_grad_(False)

    stock.add_callback(ByHand())
    stock.train()
    assert FAMILIES["bert"] in frozen
    torch.testing.assert_close(ours, weights_of(stock.model), rtol=0, atol=5e-5)


def test_neftune_goes_on_adding_its_noise():
    trainer, modes = encoder_trainer(freeze := dyn.FreezeSettled(), neftune_noise_alpha=5), set()
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda module, args: modes.add(module.training))
    trainer.train()
    assert freeze.frozen and modes == {True} and freeze.state_dict()["reused"] == 0


def test_in_bf16():
    (ours, frozen, reused), (computed, *_) = (trained(gb, bf16=True) for gb in (2, 0))
    assert FAMILIES["bert"] in frozen and reused > 30
    torch.testing.assert_close(ours, computed, rtol=0, atol=3e-3)


def test_with_gradient_checkpointing_it_still_saves_the_backward_pass():
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    (ours, frozen, reused), (plain, also, _) = trained(dropout=0, **options), trained(dropout=0)
    assert frozen == also and reused > 30
    torch.testing.assert_close(ours, plain, rtol=0, atol=5e-5)
    assert flops(lambda: trained(0, **options)) < 0.7 * flops(encoder_trainer(None, **options).train)


@pytest.mark.parametrize("step", [5, 20])
def test_a_resumed_fit_ends_as_the_whole_one(step):
    whole, frozen, _ = trained(save_strategy="steps", save_steps=step)
    rest, again, _ = trained(resume=f"saved/checkpoint-{step}")
    assert again == frozen
    torch.testing.assert_close(rest, whole, rtol=0, atol=5e-5)


def test_as_a_trainers_callback_or_twice_it_is_refused():
    with pytest.raises(TypeError, match="in the `policies` of a SamplingTrainer"):
        TASKS["classes"].trainer(given={"callbacks": [dyn.FreezeSettled()]})
    with pytest.raises(ValueError, match="twice"):
        TASKS["classes"].trainer([dyn.FreezeSettled(), dyn.FreezeSettled()])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return Launch("freezing/freeze_worker.py", 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.xdist_group("freezing ranks")
@pytest.mark.parametrize(
    "name", ["Learner", "Learner, accumulating", "Learner, SkipEasy", "Trainer", "Trainer, strict"]
)
def test_ranks_freeze_alike_and_train_as_without_the_cache(ranks, name):
    (first, second), (computed, _) = ranks[name, 2], ranks[name, 0]
    assert first["frozen"] == second["frozen"] == computed["frozen"] != {} and first["reused"] and second["reused"]
    assert torch.equal(first["weights"], second["weights"]) and first["still"] and first["trains"]
    torch.testing.assert_close(first["weights"], computed["weights"], rtol=0, atol=5e-5)
