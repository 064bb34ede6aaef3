"""Tiny language models under each trainer, a small instruction set, and each sample's loss by hand.

A prompt's first word is the number of its row, so the batches show which samples they hold.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import datasets
import numpy as np
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
import trl

from fastai_dynsample.transformers import with_sampling

datasets.disable_progress_bars()
hf.logging.disable_progress_bar()

N, LR, EOS, FIRST_ROW, WORDS = 16, 0.1, 1, 12, 60
WEIGHTS = np.random.default_rng(0).permutation(np.linspace(0, 2, N))
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
SIZES |= {"vocab_size": WORDS, "intermediate_size": 8, "initializer_range": 0.4, "pad_token_id": 0, "use_cache": False}
AUX, SMOOTHING, BETA = 0.5, 0.2, 0.7


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1} | {str(i): i for i in range(2, WORDS)}, "2")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def samples(n=N):
    """The prompt, the answer and a worse answer, as tokens."""
    rng = np.random.default_rng(0)

    def words(most):
        return rng.integers(2, FIRST_ROW, rng.integers(1, most)).tolist()

    return [([FIRST_ROW + i, *words(5)], [*words(9), EOS], [*words(6), EOS]) for i in range(n)]


def text(tokens):
    return "".join(f" {token}" for token in tokens if token != EOS)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def mixtral():
    experts = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": AUX}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **experts, experts_implementation="eager"))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1, "dropout_rate": 0}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes))


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))


def soft_prompt():
    return peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def answer_terms(model, prompt, answer, smoothing=0.0):
    """One sample, with no padding, no batch and no labels."""
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *answer[:-1]]])).logits[0]
    else:
        logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, -len(answer) - 1 : -1]
    return F.cross_entropy(logits, torch.tensor(answer), reduction="none", label_smoothing=smoothing)


def plain(model, first, sample):
    return answer_terms(model, *sample[:2])


def smoothed(model, first, sample):
    return answer_terms(model, *sample[:2], SMOOTHING)


def whole_text(model, first, sample):
    return answer_terms(model, sample[0][:1], sample[0][1:] + sample[1])


def dft(model, first, sample):
    return (terms := plain(model, first, sample)) * (-terms).exp().detach()


def gains(model, first, sample):
    """Of the two answers' log-probabilities, over the `first` model's."""
    return [(answer_terms(first, sample[0], a).detach() - answer_terms(model, sample[0], a)).sum() for a in sample[1:]]


def dpo(*arguments):
    chosen, rejected = gains(*arguments)
    return F.softplus(BETA * (rejected - chosen))[None]


def ipo_and_hinge(model, first, sample):
    chosen, rejected = gains(model, first, sample)
    ipo = (chosen / len(sample[1]) - rejected / len(sample[2]) - 0.5 / BETA) ** 2
    return (0.3 * ipo + 0.6 * (1 - BETA * (chosen - rejected)).clamp(min=0))[None]


def row_of(form, i, prompt, answer, worse):
    source = {"source": "web" if i % 4 else "own"}
    return (
        source
        | {
            "tokens": {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer},
            "two sides": {"input_ids": prompt, "labels": answer},
            "completion": {"prompt": text(prompt), "completion": text(answer)},
            "text": {"text": text(prompt + answer)},
            "pairs": {"prompt": text(prompt), "chosen": text(answer), "rejected": text(worse)},
        }[form]
    )


class Own(hf.Trainer):
    """A user's subclass, which knows nothing of this package."""

    def __init__(self, *args, scale=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale = scale

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        total = F.cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum")
        return self.scale * total * self.args.world_size / num_items_in_batch


@dataclass(frozen=True)
class Setup:
    kind: type = trl.SFTTrainer
    make_model: Callable = llama
    terms: Callable = plain
    form: str = "completion"
    options: dict = field(default_factory=dict)
    collator: Callable | None = None

    def model(self):
        torch.manual_seed(0)
        return self.make_model()

    def dataset(self, n=N):
        return datasets.Dataset.from_list([row_of(self.form, i, *sample) for i, sample in enumerate(samples(n))])

    def trainer(self, policies=None, data=None, given=(), **options):
        """With no `policies` it is the stock trainer."""
        usual = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "report_to": "none", "bf16": False}
        usual |= {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
        usual |= {"per_device_train_batch_size": 4, "num_train_epochs": 1, "dataloader_pin_memory": False}
        configs = {
            trl.SFTTrainer: trl.SFTConfig,
            trl.DPOTrainer: trl.DPOConfig,
            trl.RewardTrainer: trl.RewardConfig,
            hf.Seq2SeqTrainer: hf.Seq2SeqTrainingArguments,
        }
        config = next((config for kind, config in configs.items() if issubclass(self.kind, kind)), hf.TrainingArguments)
        given = {"model": self.model(), "processing_class": (words := tokenizer())} | dict(given)
        if config.__module__.startswith("trl"):
            usual["pad_to_multiple_of"] = 4
        else:
            given["data_collator"] = self.collator() if self.collator else hf.DataCollatorForSeq2Seq(words)
        if config is trl.DPOConfig:
            usual["beta"] = BETA
            given |= {} if isinstance(given["model"], peft.PeftModel) else {"ref_model": self.model()}
        kind, given = (
            (self.kind, given) if policies is None else (with_sampling(self.kind), given | {"policies": policies})
        )
        data = self.dataset() if data is None else data
        trainer = kind(args=config("saved", **usual | self.options | options), train_dataset=data, **given)
        trainer.remove_callback(hf.PrinterCallback)
        return trainer


HF, PAIRS = Setup(hf.Trainer, form="tokens"), Setup(trl.DPOTrainer, terms=dpo, form="pairs")
PACKED = {"packing": True, "max_length": 24, "per_device_train_batch_size": 2}
SETUPS = {
    "Trainer": HF,
    "Trainer, smoothing": replace(HF, terms=smoothed, options={"label_smoothing_factor": SMOOTHING}),
    "Trainer, padding-free": replace(HF, collator=hf.DataCollatorWithFlattening),
    "Trainer, experts": replace(HF, make_model=mixtral),
    "Trainer, LoRA": replace(HF, make_model=lora),
    "Trainer, soft prompt": replace(HF, make_model=soft_prompt),
    "subclass": replace(HF, kind=Own),
    "Seq2Seq": Setup(hf.Seq2SeqTrainer, t5, form="two sides"),
    "SFT": Setup(),
    "SFT, whole text": Setup(terms=whole_text, form="text"),
    "SFT, shuffled": Setup(options={"shuffle_dataset": True}),
    "SFT, dft": Setup(terms=dft, options={"loss_type": "dft"}),
    "SFT, smoothing": Setup(terms=smoothed, options={"label_smoothing_factor": SMOOTHING}),
    "SFT, padding-free": Setup(options={"padding_free": True, "max_length": None}),
    "SFT, packing": Setup(options=PACKED),
    "SFT, packing in one row": Setup(options=PACKED | {"padding_free": True, "shuffle_dataset": True}),
    "SFT, experts": Setup(make_model=mixtral),
    "SFT, LoRA": Setup(make_model=lora),
    "SFT, soft prompt": Setup(make_model=soft_prompt),
    "DPO": PAIRS,
    "DPO, two losses": replace(
        PAIRS, terms=ipo_and_hinge, options={"loss_type": ["ipo", "hinge"], "loss_weights": [0.3, 0.6]}
    ),
    "DPO, LoRA": replace(PAIRS, make_model=lora),
    "DPO, experts": replace(PAIRS, make_model=mixtral),
    "DPO, stored reference": replace(PAIRS, options={"precompute_ref_log_probs": True}),
}


def flat(model):
    return torch.cat([p.detach().float().flatten() for p in model.parameters() if p.requires_grad])


def watched(trainer):
    """Fills with each update's batches: their samples, and their inputs."""
    updates, step = [], trainer.training_step

    def note(model, inputs, *rest):
        if len(updates) <= trainer.state.global_step:
            updates.append([])
        tokens = inputs["input_ids"].chunk(2)[0] if "labels" not in inputs else inputs["input_ids"]
        updates[-1].append(((tokens[tokens >= FIRST_ROW] - FIRST_ROW).tolist(), dict(inputs)))
        return step(model, inputs, *rest)

    trainer.training_step = note
    return updates


def by_hand(setup, updates, weights, divisor=None):
    """The parameters and each sample's first loss, by SGD on one sample at a time. An update holds all ranks."""
    model, first, every, losses = setup.model(), setup.model(), samples(len(weights)), np.full(len(weights), np.nan)
    for batches in updates:
        terms = [{i: setup.terms(model, first, every[i]) for i in idx} for idx, _ in batches]
        counts = [sum(len(own[i]) for i in idx) for own, (idx, _) in zip(terms, batches)]
        for own, count, (idx, inputs) in zip(terms, counts, batches):
            # DPO takes the mean of the batches' means. T5 ignores the count of labels, so the Trainer adds its means up
            usual = {"pairs": count * len(batches), "two sides": count}.get(setup.form, sum(counts))
            loss = sum(weights[i] * own[i].sum() for i in idx) / (divisor or usual)
            if setup.make_model is mixtral:  # The Trainer adds up the batches' terms, and TRL takes their mean
                aux = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).aux_loss
                loss = loss + AUX * aux / (1 if setup.kind is hf.Trainer else len(batches))
            loss.backward()
            for i in own:
                losses[i] = own[i].mean().item() if np.isnan(losses[i]) else losses[i]
        torch.optim.SGD(model.parameters(), LR).step(), model.zero_grad()
    return flat(model), losses
