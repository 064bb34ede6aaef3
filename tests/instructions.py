"""An instruction set in real words with planted faults, and tiny models that have learned what answers what."""

from functools import cache

import datasets
import numpy as np
import tokenizers
import torch
import transformers as hf

datasets.disable_progress_bars()

TOPICS = [f"{letter}{ending}" for letter in "abcdefghijklmno" for ending in ("ats", "ogs")]
FILLER = [first + second for first in "bdfgklmn" for second in ("a", "e", "i", "o", "u", "y")]
FACTS = {topic: [f"{topic[:3]}{letter}" for letter in "xy"] for topic in TOPICS}
OTHERS = ["<pad>", "<eos>", "<unk>", "<user>", "<assistant>", "<system>", "Tell", "of", "Be", "brief"]
OTHERS += ["Question:", "Answer:"]
WORDS = OTHERS + TOPICS + FILLER + sum(FACTS.values(), [])
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% if m.role == 'assistant' %}{% generation %}{{ m.content }} <eos>"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
SWAPPED = [3, 20, 41, 58, 75, 100]  # Each has the answer of another topic


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "additional_special_tokens": OTHERS[3:6]}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special)


def exchanges(n=120, seed=0, swapped=SWAPPED):
    rng, rows = np.random.default_rng(seed), []
    for row in range(n):
        topic, other = TOPICS[row % 30], TOPICS[(row + 5 * (row in swapped)) % 30]
        prompt = f"Tell of {topic} {' '.join(rng.choice(FILLER, rng.integers(3, 5)))} {topic}"
        rows.append((prompt, " ".join(rng.choice(FACTS[other], rng.integers(4, 6)))))
    return rows


def said(role, content):
    return {"role": role, "content": content}


def as_tokens(prompt, answer, has_two_sides=False):
    prompt, answer = ([WORDS.index(word) for word in text.split()] for text in (prompt, f"{answer} <eos>"))
    if has_two_sides:
        return {"input_ids": prompt, "labels": answer}
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


FORMS = {
    "completion": lambda prompt, answer: {"prompt": prompt, "completion": f" {answer}"},
    "messages": lambda prompt, answer: {
        "messages": [said("system", "Be brief"), said("user", prompt), said("assistant", answer)]
    },
    "turns": lambda prompt, answer: {"prompt": [said("user", prompt)], "completion": [said("assistant", answer)]},
    "pairs": lambda prompt, answer: {"prompt": prompt, "chosen": f" {answer}", "rejected": " ba be"},
    "text": lambda prompt, answer: {"text": f"{prompt} {answer}"},
    "tokens": as_tokens,
    "two sides": lambda prompt, answer: as_tokens(prompt, answer, True),
}


def dataset(rows, form="completion"):
    sources = ("web" if row % 4 else "own" for row in range(len(rows)))
    return datasets.Dataset.from_list([FORMS[form](*row) | {"source": name} for row, name in zip(rows, sources)])


def new_model(has_two_sides=False):
    torch.manual_seed(0)
    shared = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}
    if has_two_sides:
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
        return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes, **shared))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **shared, bos_token_id=None, use_cache=False))


@cache
def _learned(has_two_sides):
    """From other rows, which are all right. Some have the marks of a chat, and some no topic."""
    model, collate = new_model(has_two_sides), hf.DataCollatorForSeq2Seq(tokenizer())
    optimizer, forms = torch.optim.Adam(model.parameters()), ["{}", "<user> {} <assistant>", "Tell of"]
    forms += ["<system> Be brief <user> {} <assistant>", "Question: {} Answer:"]
    for step in range(steps := 400 if has_two_sides else 150):
        rows = [(forms[(at + step) % 5].format(row[0]), row[1]) for at, row in enumerate(exchanges(30, step + 10, []))]
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / steps)
        model(**collate([as_tokens(*row, has_two_sides) for row in rows])).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return model.state_dict()


def learned_model(has_two_sides=False):
    (model := new_model(has_two_sides)).load_state_dict(_learned(has_two_sides))
    return model


def word_counts(texts):
    return np.array([[text.split().count(word) for word in WORDS] for text in texts], np.float32)
