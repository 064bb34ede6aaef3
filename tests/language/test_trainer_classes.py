"""`with_sampling`, the trainers that it refuses, `sample_losses`, and what a Trainer does to a batch or a model."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from hugging_face import TASKS
from language_models import HF, LR, PAIRS, SETUPS, SIZES, WEIGHTS, N, Setup, by_hand, dpo, flat, plain, samples, watched
from torch._dynamo.backends.debugging import aot_eager
from torch.nn.parallel import scatter_gather
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trainers import arguments

import fastai_dynsample as dyn
from fastai_dynsample.transformers import SamplingTrainer, with_sampling


def weighing():
    return [dyn.WeightSamples(WEIGHTS), dyn.TrackSamples()]


def assert_as_by_hand(setup, trainer=None):
    updates = watched(trainer := trainer or setup.trainer(weighing()))
    trainer.train()
    parameters, losses = by_hand(setup, updates, WEIGHTS)
    np.testing.assert_allclose(trainer.stats.loss, losses, rtol=2e-3, atol=1e-4)
    torch.testing.assert_close(flat(trainer.model), parameters, rtol=1e-3, atol=1e-4)


def test_the_classes_that_it_gives():
    made = with_sampling(trl.SFTTrainer)
    assert with_sampling(hf.Trainer) is SamplingTrainer and with_sampling(made) is made is with_sampling(trl.SFTTrainer)
    assert issubclass(made, trl.SFTTrainer) and made.__name__ == "SamplingSFTTrainer"
    for wrong in dict, HF.trainer():
        with pytest.raises(TypeError, match="takes a subclass of `transformers.Trainer`"):
            with_sampling(wrong)


@pytest.mark.parametrize("name", ["Seq2Seq", "SFT, packing"])
def test_the_order_of_two_bases_does_not_matter(name):
    class Both(SETUPS[name].kind, SamplingTrainer):
        pass

    assert_as_by_hand(replace(SETUPS[name], kind=Both))


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer", "DistillationTrainer"])
def test_a_trainer_that_generates_its_batches_is_refused_by_name(name):
    with pytest.raises(TypeError, match=f"{name} generates its own batches"):
        with_sampling(type("Mine", (getattr(trl, name),), {}))


class TwoPasses(hf.Trainer):
    """It runs each sample by itself, so no output has the batch's rows."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        rows = zip(inputs["input_ids"], inputs["attention_mask"], inputs["labels"])
        self.each = torch.stack([model(x[None], mask[None], labels=y[None]).loss for x, mask, y in rows])
        return self.each.mean()

    def sample_losses(self, outputs, inputs):
        return self.each


def test_sample_losses_may_be_in_the_class_that_it_gets_and_may_be_all_that_has_the_samples():
    assert_as_by_hand(Setup(TwoPasses, terms=lambda *arguments: plain(*arguments).mean()[None], form="tokens"))


def test_a_reward_trainer_needs_only_sample_losses():
    class Mine(trl.RewardTrainer):
        def sample_losses(self, outputs, inputs):
            chosen, rejected = outputs.logits[:, 0].chunk(2)
            return F.softplus(rejected - chosen)

    def terms(model, first, sample):
        chosen, rejected = (model(torch.tensor([sample[0] + answer])).logits[0] for answer in sample[1:])
        return F.softplus(rejected - chosen)

    setup = Setup(
        Mine, lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**SIZES, num_labels=1)), terms, "pairs"
    )
    assert_as_by_hand(setup)


def test_dpo_with_a_term_for_the_chosen_answers_tokens():
    trainer = PAIRS.trainer(dyn.TrackSamples(), loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5], learning_rate=0.0)
    trainer.train()
    model = PAIRS.model()
    expected = [(dpo(model, model, sample) + plain(model, model, sample).mean() / 2).item() for sample in samples()]
    np.testing.assert_allclose(trainer.stats.loss, expected, rtol=1e-4)


class NoLogits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = HF.model()

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.model(input_ids, attention_mask, labels=labels).loss}


@pytest.mark.parametrize("message, make", [
    ("returns no `logits`", lambda policy: HF.trainer(policy, given={"model": NoLogits()})),
    ("'aot' losses compare each pair", lambda policy: PAIRS.trainer(policy, loss_type="aot")),
])  # fmt: skip
def test_each_cause_of_unknown_losses_is_named(message, make):
    with pytest.raises(ValueError, match=f"{message}.*sample_losses"):
        make(dyn.TrackSamples()).train()
    (trainer := make(dyn.EpochSize(8))).train()
    assert trainer.stats.seen.sum() == 8


def test_label_issues_points_to_the_audit_where_there_are_no_logits():
    (trainer := SETUPS["SFT"].trainer(dyn.TrackSamples())).train()
    with pytest.raises(ValueError, match=r"audit_data\(trainer\)"):
        dyn.label_issues(trainer.stats)


def on_two_devices(trainer, monkeypatch):
    """`DataParallel` needs GPUs. This is its own `forward`, with the copies between devices left out."""
    monkeypatch.setattr(scatter_gather, "Scatter", SimpleNamespace(apply=lambda ids, _, dim, x: x.chunk(len(ids), dim)))
    join = SimpleNamespace(
        apply=lambda _, dim, *parts: torch.cat([part if part.ndim else part.view(1) for part in parts], dim)
    )
    monkeypatch.setattr(scatter_gather, "Gather", join)
    wrapper = torch.nn.DataParallel(trainer.model)
    wrapper.device_ids, wrapper.dim, wrapper.output_device, wrapper.src_device_obj = [0, 1], 0, 0, torch.device("cpu")
    wrapper.replicate = lambda module, ids: [module] * len(ids)
    wrapper.parallel_apply = lambda replicas, args, kwargs: [
        each(*a, **k) for each, a, k in zip(replicas, args, kwargs)
    ]
    trainer.args._n_gpu, trainer._wrap_model = 2, lambda *_, **__: wrapper
    trainer._train_batch_size = trainer.args.train_batch_size
    return trainer


def summed(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    "name", ["Trainer", "Trainer, smoothing", "Trainer, soft prompt", "Trainer, experts", "compute_loss_func"]
)
def test_two_devices_in_one_process(name, monkeypatch):
    def fit(policies, devices=2):
        given = {} if name in SETUPS else {"compute_loss_func": summed}
        trainer = SETUPS.get(name, HF).trainer(policies, given=given, per_device_train_batch_size=6 // devices)
        (on_two_devices(trainer, monkeypatch) if devices == 2 else trainer).train()
        return trainer

    assert torch.equal(flat(fit(None).model), flat(fit([dyn.WeightSamples(np.ones(N)), dyn.TrackSamples()]).model))
    if name in (
        "Trainer",
        "Trainer, soft prompt",
    ):  # For the others, the stock Trainer's own gradient differs from one device's
        for more in list, lambda: [dyn.BatchByLength(max_tokens=40, seed=0)]:
            one, two = (fit([*weighing(), *more()], devices) for devices in (1, 2))
            torch.testing.assert_close(flat(two.model), flat(one.model), rtol=1e-3, atol=1e-5)
            np.testing.assert_allclose(two.stats.loss, one.stats.loss, rtol=1e-3)


@pytest.mark.parametrize("name", ["Trainer", "Trainer, padding-free", "Trainer, soft prompt", "SFT, packing"])
def test_a_compiled_model(name):
    """It stands in for one: its loss and its logits come out of one node, so the loss has to be made again."""

    class AsOne(torch.autograd.Function):
        @staticmethod
        def forward(ctx, anchor, holder):
            ctx.parts = holder()
            return tuple(part.detach().clone() for part in ctx.parts)

        @staticmethod
        def backward(ctx, *grads):
            torch.autograd.backward(ctx.parts, grads)
            return None, None

    def hide(model, args, outputs):
        key = "logits" if "logits" in outputs else "log_probs"
        parts = outputs["loss"], outputs[key]
        outputs["loss"], outputs[key] = AsOne.apply(torch.zeros(1, requires_grad=True), lambda: parts)

    (trainer := SETUPS[name].trainer(weighing())).model.register_forward_hook(hide)
    assert_as_by_hand(SETUPS[name], trainer)


def test_a_model_that_is_compiled_in_place_is_compiled_once():
    class Net(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": F.cross_entropy(logits := super().forward(input_ids), labels), "logits": logits}

    graphs, results = [], []
    for is_compiled in False, True:
        torch.manual_seed(0)
        model, rows = Net(N, 3), [{"input_ids": i, "labels": i % 3} for i in range(N)]
        if is_compiled:
            model.compile(backend=lambda graph, inputs: graphs.append(graph) or aot_eager(graph, inputs))
        args = arguments(optim="sgd", learning_rate=LR, per_device_train_batch_size=4)
        SamplingTrainer(model, args, train_dataset=rows, policies=weighing()).train()
        results.append(flat(model))
    torch.testing.assert_close(*results)
    assert len(graphs) == 1


def test_an_object_in_a_batch_is_sent_to_the_device():
    class Graph:
        device = None

        def to(self, device, **options):
            (moved := Graph()).device = device
            return moved

    task, devices = TASKS["classes"], []
    (trainer := task.trainer(dyn.TrackSamples())).data_collator = lambda rows: {**task.collator(rows), "graph": Graph()}
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: devices.append(inputs.pop("graph").device), with_kwargs=True
    )
    trainer.train()
    assert set(devices) == {trainer.args.device}


class Peak(TorchDispatchMode):
    """Of the large tensors that are alive."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (part.untyped_storage() for part in tree_leaves(result) if isinstance(part, torch.Tensor)):
            if storage.nbytes() > 50_000 and storage.data_ptr() not in self.alive:
                self.alive[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, storage.data_ptr(), None)
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Every sample has length")
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "name", ["Trainer", "Trainer, smoothing", "Trainer, padding-free", "Trainer, experts", "SFT", "SFT, smoothing"]
)
def test_the_peak_of_memory_is_within_half_the_logits_of_the_stock_trainers(name, bf16, monkeypatch):
    monkeypatch.setitem(SIZES, "vocab_size", 4000)
    if name == "SFT, smoothing":  # TRL's second pass works in tiles, of a fifth of a vocabulary such as Qwen's
        monkeypatch.setattr(trl.trainer.utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", 800)
    rows = np.random.default_rng(0).integers(2, 4000, (8, 64)).tolist()
    data, peaks = type(HF.dataset()).from_dict({"input_ids": rows, "labels": rows}), []
    for policies in None, [dyn.SkipEasy("auto"), dyn.WeightSamples(WEIGHTS[:8]), dyn.BatchByLength()]:
        trainer = SETUPS[name].trainer(policies, data, bf16=bf16)
        with Peak() as peak:
            trainer.train()
        peaks.append(peak.bytes / (4 * 64 * 4000 * 4))
    assert peaks[0] > 0.4 and peaks[1] <= peaks[0] + 0.5
