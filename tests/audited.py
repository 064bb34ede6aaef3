"""Small data with planted faults, and tiny embedders that need no download."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import fastai_dynsample as dyn

NAMES = np.array(["ant", "bee", "cat"])
WRONG = [7, 38, 81]  # Rows of each kind of data that get the next class


def audit(data, **options):
    return dyn.audit_data(data, quiet=True, **options)


def keys_of(found, column):
    marks = found.table[column]
    return found.table.index[marks.notna() if column == "duplicate_of" else marks].tolist()


def classes(n):
    return np.arange(n) % 3


def given(n):
    codes = classes(n)
    codes[WRONG] += 1
    return NAMES[codes % 3]


def points(n=150, width=8, gap=8, seed=0):
    return np.random.default_rng(seed).normal(size=(n, width)) + gap * np.eye(3, width)[classes(n)]


def table(n=150):
    """Numbers and a category."""
    df = pd.DataFrame(points(n, 4), columns=list("abcd")).round(4)
    return df.assign(shop=np.random.default_rng(1).choice(["north", "south"], n), label=given(n))


def picture(number, size=48):
    """Its colour is its class, and its blotches are its own."""
    blotches = np.random.default_rng(number).integers(0, 110, (12, 12, 3)) + 120 * np.eye(3, dtype=int)[number % 3]
    return Image.fromarray(np.uint8(blotches)).resize((size, size), Image.Resampling.BICUBIC)


def colours(images):
    return np.stack([np.asarray(image.resize((3, 3), Image.Resampling.BOX)).ravel() for image in images])


def file_of(number, n=120):
    return f"{'valid' if number % 4 == 0 else 'train'}/{given(n)[number]}/{number:03}.png"


def write_folder(root="data", n=120):
    for number in range(n):
        (path := Path(root, file_of(number, n))).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(path)
    return Path(root)


WORDS = [[f"{name}{letter}" for letter in "abcdefghijkl"] for name in NAMES]


def texts(n=150):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS[code], 8)) for code in classes(n)]


def counts(batch):
    return np.array([[text.lower().count(word) for words in WORDS for word in words] for text in batch])


def write_image_model(folder, seed=0):
    import torch
    import transformers as hf

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=8, **sizes)).save_pretrained(folder)
    hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def tokenizer():
    import tokenizers
    import transformers as hf

    vocab = {word: code for code, word in enumerate(["[PAD]", "[UNK]", *np.ravel(WORDS).tolist()])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def bert_config(**options):
    import transformers as hf

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    return hf.BertConfig(vocab_size=38, max_position_embeddings=32, **sizes, **options)


def write_text_model(folder):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    hf.BertModel(bert_config()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
