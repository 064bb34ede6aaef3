"""Named models, the cache, memory and ranks."""

import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from audited import (
    WRONG,
    audit,
    colours,
    counts,
    file_of,
    given,
    keys_of,
    picture,
    texts,
    write_folder,
    write_image_model,
    write_text_model,
)
from digit_files import DIGITS
from PIL import Image
from support import ROOT, run_ranks

import fastai_dynsample as dyn
from fastai_dynsample.audit.running import Running
from fastai_dynsample.audit.samples.embedders import embedder_for

hf.logging.disable_progress_bar()
CPU = torch.device("cpu")


def test_an_image_model_gives_what_its_own_processor_would():
    folder, images = write_image_model("model"), [picture(number, 16) for number in range(3)]
    pixels = hf.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    hidden = hf.AutoModel.from_pretrained(folder)(**pixels).last_hidden_state.detach()
    expected = torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1)
    np.testing.assert_allclose(embedder_for(folder, "images", Running(device=CPU))(images), expected, atol=0.05)
    assert keys_of(audit(write_folder(), features=Path(folder)), "wrong_label") == sorted(map(file_of, WRONG))


def test_a_text_model_gives_the_mean_of_each_text_alone():
    folder, some = write_text_model("model"), ["beea " * 100, "anta", "catb catc"]
    model, tokenizer = hf.AutoModel.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    means = [model(torch.tensor([tokenizer(text).input_ids[:32]])).last_hidden_state[0].mean(0) for text in some]
    expected = torch.nn.functional.normalize(torch.stack(means)).detach()
    np.testing.assert_allclose(embedder_for(folder, "text", Running(device=CPU))(some), expected, atol=0.01)
    assert keys_of(audit(pd.DataFrame({"text": texts(), "label": given(150)}), features=folder), "wrong_label") == WRONG


def test_a_models_own_code_is_not_run():
    config = Path(write_text_model("model"), "config.json")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    Path("model/own.py").write_text("open('ran', 'w')")
    with pytest.raises(ValueError, match="custom code"):
        audit(pd.DataFrame({"text": texts()}), features="model")
    assert not Path("ran").exists()


def test_the_real_defaults():
    """It downloads both models, 180 MB in all."""
    topics = {
        "weather": ["Will it {} tomorrow?", "The forecast says {} for the weekend.", "I hope it does not {} tonight."],
        "food": ["How do I cook {}?", "We had {} for dinner.", "This recipe needs more {}."],
    }
    words = {
        "weather": "rain snow hail drizzle thunder sleet freeze storm",
        "food": "rice pasta beans soup fish eggs lamb tofu",
    }
    rows = [(form.format(word), topic) for topic in topics for form in topics[topic] for word in words[topic].split()]
    df = pd.DataFrame([*rows, ("Is it going to be sunny and warm on Monday?", "food")], columns=["text", "label"])
    assert keys_of(audit(df), "wrong_label") == [48]
    rows = np.flatnonzero(np.isin(DIGITS.target, (0, 1)))[:24]
    images = [Image.fromarray(np.uint8(15 * DIGITS.images[row])) for row in rows]
    labels = DIGITS.target[rows] ^ (np.arange(24) == 4)
    df = pd.DataFrame(
        {"image": [*images, images[1].resize((64, 64), Image.Resampling.BICUBIC)], "label": [*labels, labels[1]]}
    )
    found = audit(df).table
    assert found.p_wrong.idxmax() == 4 and found.duplicate_of.dropna().to_dict() == {24: 1}


class Counting:
    def __init__(self, most=np.inf, scale=1):
        self.seen, self.most, self.scale = 0, most, scale

    def __call__(self, images):
        if self.seen >= self.most:
            raise KeyboardInterrupt
        self.seen += len(images)
        return colours(images) * np.linspace(1, self.scale, 27)


def test_a_stopped_or_repeated_audit_goes_on():
    root, expected = write_folder(), audit("data", features=colours, cache=False).table
    assert not Path("cached features").exists()
    with pytest.raises(KeyboardInterrupt):
        audit(root, features=Counting(most=64))
    pd.testing.assert_frame_equal(audit(root, features=(second := Counting())).table, expected)
    picture(500).save(shutil.move(root, "moved") / Path(file_of(1)))
    audit("moved", features=(third := Counting()))
    assert (second.seen, third.seen) == (120 - 64 + 4, 1 + 4)  # Four are embedded again, to check the cache


def test_features_of_another_embedder_by_the_same_name_are_not_used():
    root = write_folder()
    audit(root, features=Counting())
    pd.testing.assert_frame_equal(
        *(audit(root, features=Counting(scale=3), cache=cache).table for cache in (True, False))
    )
    audit(root, features=write_image_model("model"))
    write_image_model("model", seed=1)
    pd.testing.assert_frame_equal(*(audit(root, features="model", cache=cache).table for cache in (True, False)))


def test_images_are_never_all_in_memory():
    alive, most = [], []

    def embed(images):
        alive.extend(map(weakref.ref, images))
        most.append(sum(image() is not None for image in alive))
        return colours(images)

    audit(write_folder(n=200), features=embed)
    assert len(alive) == 200 and max(most) <= 64


def test_the_approximate_index_finds_the_same(monkeypatch):
    df = pd.DataFrame({"text": [*texts(), texts()[0] + "."], "label": [*given(150), "ant"]})
    monkeypatch.setattr("fastai_dynsample.audit.finders.graph.MOST_EXACT", 100)
    found = audit(df, features=counts)
    assert keys_of(found, "wrong_label") == WRONG and keys_of(found, "duplicate_of") == [150]


def test_ranks_share_the_embedding_and_agree():
    root = write_folder(n=150)
    (root / "train/ant/empty.png").touch()
    printed = run_ranks(2, ROOT / "tests/audit/ranks_worker.py", forked=True).stdout
    expected = audit(root, features=colours, cache=False)
    for rank in range(2):
        found = dyn.Audit.load(f"{rank}.npz")
        pd.testing.assert_frame_equal(found.table, expected.table)
        assert found.problems.equals(expected.problems)
    assert [int(Path(f"{rank}.txt").read_text()) for rank in range(2)] == [87, 63]
    assert printed.count("Audit of 151 images") == 1
