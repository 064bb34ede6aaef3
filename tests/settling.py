"""Small models whose first layers have all but no learning rate, and fits of them with FreezeSettled."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import params, set_seed
from support import make_dls, parameters, quiet
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastai_dynsample as dyn

EPOCHS, RATES = 5, [1e-7, 1e-2]


class Counted(nn.Linear):
    """It counts the rows that it computes."""

    rows = 0

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


class Deep(nn.Module):
    """`middle` is whatever a test puts among the first layers."""

    def __init__(self, middle=None, norm=True):
        super().__init__()
        self.first, self.middle = Counted(4, 16), middle or nn.Identity()
        self.second = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16) if norm else nn.LayerNorm(16))
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        return self.head(self.second(self.middle(F.relu(self.first(x[:, 1:])))))


def body_and_head(model):
    head = params(model.head)
    return [[part for part in params(model) if all(part is not other for other in head)], head]


def settling_learner(make=Deep, dls=None, **options):
    dls = make_dls() if dls is None else dls
    set_seed(1)
    model = make().to(vars(dls).get("_device") or "cpu")
    return quiet(Learner(dls, model, CrossEntropyLossFlat(), splitter=body_and_head, **options))


@dataclass
class Fitted:
    learn: Learner
    freeze: dyn.FreezeSettled

    @property
    def weights(self):
        return parameters(self.learn).cpu()

    @property
    def reused(self):
        return self.freeze.state_dict()["reused"]


def fitted(make=Deep, cbs=list, dls=make_dls, epochs=EPOCHS, max_gb=2, **options):
    result = Fitted(settling_learner(make, dls(), **options), dyn.FreezeSettled(max_gb))
    result.learn.fit_one_cycle(epochs, RATES, cbs=[result.freeze, *cbs()])
    return result


def as_without_the_cache(atol=2e-5, **options):
    """A fit with the cache, after checking that it is the fit in which every row is computed."""
    ours, computed = fitted(**options), fitted(max_gb=0, **options)
    assert ours.freeze.frozen == computed.freeze.frozen != {} and not computed.reused
    torch.testing.assert_close(ours.weights, computed.weights, rtol=0, atol=atol)
    torch.testing.assert_close(ours.learn.recorder.values, computed.learn.recorder.values, rtol=0, atol=10 * atol)
    return ours


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def encoder_trainer(policies, family="bert", rows=96, dropout=0.1, **options):
    """A Trainer for three layers, of which the first two and the embeddings have all but no learning rate."""
    import transformers as hf
    from hugging_face import TASKS, WORDS

    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    if family == "bert":
        drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=WORDS, num_labels=3, **sizes, **drops))
    elif family == "llama":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=WORDS, pad_token_id=0, **sizes))
    else:
        ends = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=3, n_head=2, **ends))
    groups = [{"params": [], "lr": rate} for rate in (1e-8, 1e-3)]
    for name, parameter in model.named_parameters():
        groups[not any(part in name for part in ("embed", "wte", "wpe", ".0.", ".1."))]["params"].append(parameter)
    task, given = TASKS["classes" if family == "bert" else "causal"], {"optimizers": (torch.optim.AdamW(groups), None)}
    usual = {"num_train_epochs": 4, "per_device_train_batch_size": 8, "max_grad_norm": 1}
    return task.trainer(policies, data=task.dataset(rows), model=model, given=given, **usual | options)
