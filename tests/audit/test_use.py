"""`UseAudit`, through real fits. The oracle is a fit on data that was corrected by hand."""

import pickle
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from audited import NAMES, WRONG, audit, classes, colours, file_of, given, picture, points, table, write_folder
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.vision import all as fv
from hugging_face import TASKS, weights_of
from pictures import conv_net
from support import parameters, quiet
from torch import nn
from torch.utils import data as tud

import fastai_dynsample as dyn

X, CODES = torch.tensor(points()).float(), torch.tensor(np.searchsorted(NAMES, given(150)))


def dataset(y=CODES, x=X):
    return tud.TensorDataset(x, y)


def weights_in(policies, data=None):
    loader, weights = dyn.PlanLoader(data or dataset(), 50, policies), np.zeros(len(data or X))
    for idx, *_ in loader:
        weights[idx] = loader.weights(idx)
    return weights


def test_each_row_has_the_weight_that_the_manual_says():
    x = X.clone()
    x[[3, 6]], x[9, 0], x[12, 0], x[15] = x[0].clone(), 60, np.nan, x[18]
    found = audit(dataset(x=x))
    found.decide([WRONG[0], 15], "keep")
    found.decide([WRONG[1]], "accept")
    found.decide([6, 20], "drop")
    expected = np.ones(150)
    expected[[0, 3, 9, 18]], expected[[6, 20, 12, WRONG[2]]] = 0.5, 0
    np.testing.assert_allclose(weights_in(dyn.UseAudit(found), dataset(x=x)), expected)


def test_weights_fall_as_the_chance_rises():
    found = audit(dataset())
    found.table["p_wrong"] = np.linspace(0, 1, 150)
    found.table.loc[0, "p_wrong"] = np.nan
    weights = weights_in(dyn.UseAudit(found))
    assert (np.diff(weights) <= 0).all() and weights[0] == 1 and weights[-1] == 0 and len(set(weights)) > 50


TARGETS = {  # The targets, the new label of row 7, its target, and the loss
    "classes": (CODES, 0, 0, fv.CrossEntropyLossFlat()),
    "one-hot": (nn.functional.one_hot(CODES).float(), 0, [1, 0, 0], nn.CrossEntropyLoss()),
    "tags": ((X[:, :3] > 1).float(), [0, 2], [1, 0, 1], nn.BCEWithLogitsLoss()),
    "numbers": (X[:, :3] / 7, [0.5, 1, 2], [0.5, 1, 2], nn.MSELoss()),
}


@pytest.mark.parametrize("name, others", [
    *((name, list) for name in TARGETS),
    ("classes", lambda: [fv.MixUp()]),
    ("classes", lambda: [dyn.BalanceClasses(), dyn.AdjustLogits(), dyn.SkipEasy()]),
])  # fmt: skip
def test_a_fit_is_that_on_corrected_data(name, others):
    y, label, target, loss_func = TARGETS[name]
    found, corrected, stored = audit(dataset(y)), y.clone(), y.clone()
    found.decide(found.table.index, "keep")
    found.decide(range(7, 100, 3), "accept", label)
    found.decide([0, 5], "drop")
    corrected[7:100:3] = torch.tensor(target).to(y.dtype)

    class ByHand(dyn.SamplePolicy):
        def select(self, ctx):
            return ~np.isin(np.arange(150), [0, 5])

    def fitted(y, policy):
        fv.set_seed(0)
        dls = fv.DataLoaders(*(fv.TfmdDL(dataset(y), 10, shuffle=True, num_workers=0) for _ in range(2)), device="cpu")
        learn = quiet(fv.Learner(dls, nn.Linear(8, 3), loss_func))
        learn.fit(3, 0.05, cbs=[policy, *others()])
        return parameters(learn)

    torch.testing.assert_close(fitted(y, dyn.UseAudit(found, seed=0)), fitted(corrected, ByHand(seed=0)))
    assert y.equal(stored)


class Seen(fv.Callback):
    """Each training item's label and weight, as the loss got them."""

    order, run_valid = 60, False

    def __init__(self):
        self.labels = {}

    def after_pred(self):
        items = self.learn.dls.train_ds.items
        for idx, y in zip(self.learn.sample_idx.tolist(), self.learn.yb[0]):
            name = items.index[idx] if isinstance(items, pd.DataFrame) else items[idx].stem
            vocab = self.learn.dls.vocab
            self.labels[name] = vocab[int(y)] if y.numel() == 1 else [vocab[i] for i in y.nonzero()[:, 0]]


def test_a_folder_that_was_moved_split_anew_and_added_to():
    (write_folder() / "train/ant/999.png").write_text("spoilt")
    found = audit("data", features=colours)
    found.decide([file_of(row) for row in WRONG[:2]], "accept")
    found.decide(file_of(1), "drop")
    found.save("audit.npz")
    root = fv.Path(shutil.move("data", "elsewhere"))
    picture(300).save(root / "train/ant/300.png")
    splitter = fv.FuncSplitter(lambda file: file.stem in ("002", "003"))
    block = fv.DataBlock((fv.ImageBlock, fv.CategoryBlock), get_y=fv.parent_label, splitter=splitter)
    dls = block.dataloaders(sorted(fv.get_image_files(root)), bs=7, num_workers=0, drop_last=False)
    learn = quiet(fv.Learner(dls, conv_net(3), cbs=dyn.UseAudit("audit.npz")))
    with pytest.warns(dyn.SamplingWarning, match="1 of the training samples are not in the audit"):
        learn.fit(1, cbs=(seen := Seen()))
    expected = {f"{row:03}": NAMES[row % 3] for row in [0, *range(4, 120), 300]} | {
        f"{WRONG[2]:03}": given(120)[WRONG[2]]
    }
    assert seen.labels == expected


@pytest.mark.parametrize("key", [None, "name"])
def test_a_table_is_relabelled_under_tabular_loaders(key):
    df = table().assign(name=[f"r{i}" for i in range(150)])
    found = audit(df, key=key)
    found.decide(found.table.wrong_label, "accept")
    moved = df.sample(frac=1, random_state=0).reset_index(drop=True) if key else df[::-1]
    names = {"cont_names": list("abcd"), "cat_names": ["shop"], "y_names": "label"}
    dls = TabularDataLoaders.from_df(moved, procs=[Categorify], **names, valid_idx=[0], bs=149)
    quiet(tabular_learner(dls, layers=[4])).fit(1, cbs=[dyn.UseAudit(found), seen := Seen()])
    assert len(seen.labels) == 149
    assert all(label == NAMES[int(moved.name[row][1:]) % 3] for row, label in seen.labels.items())


def test_tags_are_changed_under_image_loaders():
    write_folder()
    df = pd.DataFrame({"file": map(file_of, range(120)), "tags": [f"{name} all" for name in given(120)]})
    dls = fv.ImageDataLoaders.from_df(df, "data", label_delim=" ", valid_pct=0, bs=8, num_workers=0)
    found = audit(dls, features=colours)
    found.decide(7, "accept", ["bee"])
    quiet(fv.Learner(dls, conv_net(4))).fit(1, cbs=[dyn.UseAudit(found), seen := Seen()])
    assert seen.labels[7] == ["bee"] and seen.labels[8] == ["all", "cat"]


def test_under_the_trainer():
    task = TASKS["classes"]
    data = task.dataset().cast_column("label", datasets.ClassLabel(names=NAMES.tolist()))
    found = audit(data.remove_columns("text"))
    found.decide(found.table.index, "keep")
    found.decide([0, 1], "accept", "cat")
    corrected = data.map(lambda row, at: {"label": 2 if at < 2 else row["label"]}, with_indices=True)
    ours = task.trainer([dyn.UseAudit(found, seed=0)], data=data)
    by_hand = task.trainer([dyn.PruneSamples(seed=0)], data=corrected)
    ours.train(), by_hand.train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(by_hand.model))


def test_a_plain_loop_gets_the_new_labels_and_a_sampler_refuses_them():
    found = audit(pd.DataFrame({"label": given(150)}), features=points())  # The dataset has only the classes' numbers
    found.decide(WRONG, "accept")
    for idx, _, y in dyn.PlanLoader(dataset(), 16, pickle.loads(pickle.dumps(dyn.UseAudit(found)))):
        assert y.tolist() == classes(150)[idx].tolist()
    with pytest.raises(ValueError, match="PlanSampler only chooses"):
        dyn.PlanSampler(dataset(), 16, dyn.UseAudit(found))


def test_a_label_that_was_corrected_since_is_trusted():
    found = audit(dataset())
    found.decide(WRONG[0], "accept", 0)
    (idx, _, y), *_ = dyn.PlanLoader(fixed := dataset(torch.tensor(classes(150))), 150, dyn.UseAudit(found))
    assert y.tolist() == classes(150)[idx].tolist() and set(weights_in(dyn.UseAudit(found), fixed)) == {1}


def test_decisions_are_read_at_each_fit():
    policy = dyn.UseAudit(found := audit(dataset()))
    assert weights_in(policy)[0] == 1
    found.decide(0, "drop")
    assert weights_in(policy)[0] == 0


def test_what_would_be_wrong_is_refused():
    found = audit(dataset())
    with pytest.raises(ValueError, match="does not describe these samples"):
        weights_in(dyn.UseAudit(found), dataset(CODES.roll(1), X.roll(1, 0)))
    with pytest.raises(ValueError, match="has none of the training samples"):
        weights_in(dyn.UseAudit(audit(table().set_axis([f"r{i}" for i in range(150)]))))
    with pytest.raises(TypeError, match="`audit`"):
        dyn.UseAudit(found.table)
    found.decide(7, "accept", "owl")
    with pytest.raises(ValueError, match="label 'owl', which the training data does not have"):
        weights_in(dyn.UseAudit(found))
    found.decide(7, "accept", 0)
    shifted = lambda items: [part + 1 for part in tud.default_collate(items)]  # noqa: E731
    with pytest.raises(ValueError, match="cannot change these labels"):
        list(dyn.PlanLoader(dataset(), 150, dyn.UseAudit(found), collate_fn=shifted))


def test_rows_that_moved_within_their_classes_are_refused():
    order = CODES.argsort(stable=True)
    found = audit(dataset(CODES[order], X[order]))
    with pytest.raises(ValueError, match="does not describe these samples"):
        weights_in(dyn.UseAudit(found), dataset(CODES[order][1:], X[order][1:]))
    with pytest.raises(ValueError, match="150 rows, and the training data has 149"):
        weights_in(dyn.UseAudit(audit(X)), dataset(CODES[1:], X[1:]))


def test_frames_that_each_number_their_rows_under_a_new_split():
    train = table().drop(columns="label")
    found = audit({"train": train, "test": train[:20].assign(a=0)})
    found.decide(["train/7", "train/8"], "drop")
    dls = TabularDataLoaders.from_df(table(), cont_names=list("abcd"), y_names="label", valid_idx=[0, 9], bs=146)
    quiet(tabular_learner(dls, layers=[4])).fit(1, cbs=[dyn.UseAudit(found), seen := Seen()])
    assert set(range(150)) - set(seen.labels) == {0, 7, 8, 9}


def test_a_folders_audit_serves_a_table_of_its_files_and_not_other_files():
    found = audit(write_folder(), features=colours)
    found.decide([file_of(1), file_of(2)], "drop")
    picture(300).save(f"data/{file_of(2)}")
    df = pd.DataFrame({"name": [file_of(row).removesuffix(".png") for row in range(120)], "label": given(120)})
    learn = quiet(
        fv.Learner(
            fv.ImageDataLoaders.from_df(df, folder="data", suff=".png", valid_pct=0, bs=7, num_workers=0), conv_net(3)
        )
    )
    with pytest.warns(dyn.SamplingWarning, match="1 of the training samples"):
        learn.fit(1, cbs=[dyn.UseAudit(found), seen := Seen()])
    assert set(range(120)) - set(seen.labels) == {1}
    for row in range(120):
        picture(row + 300).save(f"data/{file_of(row)}")
    with pytest.raises(ValueError, match="other content"):
        learn.fit(1, cbs=dyn.UseAudit(found))


def test_class_numbers_under_a_model_that_names_them():
    task = TASKS["classes"]
    found, model = audit(task.dataset().remove_columns("text")), task.model()
    found.decide(0, "accept", 2)
    model.config.id2label = dict(enumerate(NAMES.tolist()))
    (trainer := task.trainer([dyn.UseAudit(found), dyn.TrackSamples()], model=model)).train()
    assert trainer.stats.label[:3].tolist() == [2, 1, 2]
