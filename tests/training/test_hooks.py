"""The one protocol: what the built-in policies may use, and what each hook does."""

import ast
import re
from functools import partial, partialmethod, wraps

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from adapters import ADAPTERS, DATA, LR, new_model, train
from fastai.callback.all import Callback
from fastai.tabular.all import Categorify, DataLoaders, Normalize, TabularDataLoaders, tabular_learner
from manual import cells
from support import ROOT, N, fit, make_datasets_dls, make_learner, manual_source, quiet, tensors
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import fastai_dynsample as dyn
from fastai_dynsample.engine.context import Context
from fastai_dynsample.engine.hooks import HOOKS

PACKAGE = ROOT / "fastai_dynsample"
MANUAL = "".join(cells("adapters/learner/policy", "markdown") + cells("hooks", "markdown"))
LABELS = DATA.tensors[1].numpy()
every_adapter = pytest.mark.parametrize("adapter", ADAPTERS)


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.endswith("__")


def private_reads(source):
    """What `source` takes from others that is private: as an attribute, by `getattr` or by an import."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) != "self":
            found.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            is_foreign = ast.unparse(node.args[0]) != "self" and is_private(getattr(node.args[1], "value", None))
            found += [ast.unparse(node)] * is_foreign
        elif isinstance(node, ast.ImportFrom):
            found += [alias.name for alias in node.names if is_private(alias.name)]
    return found


def policy_sources():
    sources = [path.read_text() for path in (PACKAGE / "policies").glob("[a-z]*.py")]
    assert len(sources) >= 9
    return [*sources, manual_source("InfoBatch"), manual_source("Bandit")]


def test_a_policy_reads_no_private_member_of_anything_else():
    assert [read for source in policy_sources() for read in private_reads(source)] == []
    assert len(private_reads("from a import _b\nctx._draft, self._own, self.stats._store, getattr(x, '_y')")) == 4


def test_a_policy_takes_nothing_from_the_engine_but_its_public_face():
    for source in policy_sources():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fastai_dynsample"):
                names = {alias.name for alias in node.names}
                assert not names & {"store_of", "record_of"}
                if node.module.split(".")[1] not in ("core", "judging", "policies"):
                    assert names <= {"Context", *dyn.__all__}, node.module
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                assert node.attr != "_record"


def test_the_manual_names_every_hook_and_every_member_of_ctx():
    members = []

    class Curious(dyn.SamplePolicy):
        def init_state(self, ctx):
            members.extend(name for name in dir(ctx) if not name.startswith("_"))

    dyn.PlanSampler(N, 8, Curious())
    assert {"values", "rng"} <= set(members) >= {name for name in vars(Context) if not name.startswith("_")}
    assert [name for name in (*HOOKS, *members) if not re.search(rf"`{name}[`(]", MANUAL)] == []


class Counting(dyn.SamplePolicy):
    def init_state(self, ctx):
        self.inits, self.updates = getattr(self, "inits", 0) + 1, []

    def update_state(self, ctx):
        self.updates.append((ctx.epoch, ctx.stats.epochs, int(ctx.stats.seen.sum())))


@every_adapter
def test_update_state_comes_once_after_each_epoch_and_init_state_once(adapter):
    train(adapter, [policy := Counting(start=0.5)], 3)
    train(adapter, [policy], 2)
    assert policy.inits == 1
    assert policy.updates == [(epoch, done, done * N) for done, epoch in enumerate([0, 1, 2, 0, 1], 1)]


def test_nothing_but_training_updates_state():
    learn = make_learner(make_datasets_dls(), cbs=(policy := Counting()))
    learn.fit(3)
    learn.get_preds(), learn.validate(), learn.tta(n=1)
    learn.lr_find(num_it=30, stop_div=False, show_plot=False, suggest_funcs=None)
    dyn.plot_batches(learn.dls, policy)
    loader = dyn.PlanLoader(DATA, 8, fresh := Counting())
    len(loader), next(iter(loader)), len(loader), loader.state_dict(), next(iter(loader))
    assert len(policy.updates) == 3 and fresh.updates == []


def test_a_method_with_a_hooks_name_must_have_its_arguments():
    class Old(dyn.SamplePolicy):
        def setup(self):
            raise AssertionError

        update = reset = observe = update_state = setup

    with pytest.raises(TypeError, match=r"`Old.update_state` has the name of a SamplePolicy hook.*must take \(ctx\)"):
        fit(Old(), 2)
    del Old.update_state
    fit(policy := Old(), 2)
    assert policy.stats.epochs == 2


@pytest.mark.parametrize("name", ["draw_samples", "arrange"])
@pytest.mark.parametrize(
    "wrap", [staticmethod, classmethod, partial, partialmethod, lambda f: wraps(f)(lambda *args: f(*args))]
)
def test_a_hook_is_called_however_it_is_written(name, wrap):
    def hook(*args):
        return args[-1].pool[:8] if name == "draw_samples" else [args[-1].pool[:8]]

    assert sorted(fit(type("Mine", (dyn.SamplePolicy,), {name: wrap(hook)})(), 1).rows(0)) == list(range(8))


def test_a_hook_that_is_set_on_one_policy_is_refused():
    (policy := dyn.SamplePolicy()).select = lambda ctx: ctx.allowed
    with pytest.raises(TypeError, match="Make it a method"):
        fit(policy, 1)


def test_values_of_a_table_come_by_idx_in_every_form():
    df = pd.DataFrame({"x": np.arange(40.0), "site": list("abcd") * 10, "y": list("pq") * 20}, index=range(100, 140))
    dls = TabularDataLoaders.from_df(
        df, ".", [Categorify, Normalize], ["site"], ["x"], "y", valid_idx=list(range(0, 40, 4)), bs=8, device="cpu"
    )

    class Reader(dyn.SamplePolicy):
        def init_state(self, ctx):
            self.got = [ctx.values(form) for form in ("x", df.x[::-1], "site", df.site)]

    quiet(tabular_learner(dls, layers=[4])).fit(1, cbs=(reader := Reader()))
    rows = df.loc[dls.train_ds.items.index]
    assert [got.tolist() for got in reader.got] == [rows.x.tolist()] * 2 + [rows.site.tolist()] * 2


def test_values_from_a_function_of_the_item():
    class Reader(dyn.SamplePolicy):
        def init_state(self, ctx):
            self.got = ctx.values(lambda item: int(item[0][0]) * 2)

    dyn.PlanLoader(DATA, 8, reader := Reader())
    assert reader.got.tolist() == list(range(0, 2 * N, 2))


class Size(dyn.SamplePolicy):
    def __init__(self, size):
        super().__init__(seed=0)
        self.size = size

    def resize_epoch(self, size, ctx):
        return self.size

    def turns_taken(self, ctx):
        return ctx.stats.seen


@every_adapter
def test_a_resized_epoch_gives_every_sample_a_turn_before_any_repeats(adapter):
    done = train(adapter, [Size(40)], 5)
    assert [len(done.rows(epoch)) for epoch in range(5)] == [40] * 5
    for epochs in range(1, 6):
        assert np.ptp(np.bincount(np.concatenate([done.rows(e) for e in range(epochs)]), minlength=N)) <= 1


def test_quotas_and_budgets_work_inside_a_resized_epoch():
    for others, size in ([dyn.BalanceClasses()], 60), ([dyn.BalanceClasses(), dyn.SkipEasy(0.5)], 30):
        done = train("PlanLoader", [Size(60), *others], 3)
        assert [np.bincount(LABELS[done.rows(e)]).tolist() for e in range(3)] == [[size // 3] * 3] * 3


class Shares(dyn.SamplePolicy):
    def class_quotas(self, ctx):
        classes = ctx.classes()
        return dyn.Quotas(classes, [{0: 8, 1: 32, 2: 24}[name] for name in classes.names])


@every_adapter
def test_a_users_quotas_hold_in_every_batch_beside_a_rate(adapter):
    done = train(adapter, [Shares(), dyn.SampleByLoss()], 3)
    assert all(np.bincount(LABELS[batch]).tolist() == [1, 4, 3] for epoch in done.epochs for batch in epoch)


@every_adapter
def test_a_draws_weights_a_score_only_mask_and_a_shift_give_the_hand_written_gradient(adapter):
    weights, shift, scored = np.linspace(0.5, 2, N), np.array([1.0, -0.5, 0.25]), np.arange(N) % 3 == 0

    class All(dyn.SamplePolicy):
        def score_only(self, ctx):
            return scored

        def draw_samples(self, ctx):
            return ctx.pool[::2], weights

        def shift_logits(self, ctx):
            assert sorted(ctx.drawn) == list(range(0, N, 2)) and np.allclose(ctx.weights, weights * ~scored)
            return shift

    done, model, (x, y) = train(adapter, [policy := All()], 1, bs=N), new_model(), DATA[::2]
    losses = F.cross_entropy(model(x) + torch.tensor(shift), y, reduction="none")
    own_losses = F.cross_entropy(model(x), y, reduction="none").detach()
    (losses * torch.tensor(weights * ~scored)[::2]).mean().backward()
    expected = torch.cat([(p - LR * p.grad).flatten() for p in model.parameters()])
    torch.testing.assert_close(done.parameters, expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(policy.stats.loss[::2], own_losses, rtol=1e-5)


@every_adapter
def test_trusts_multiply_into_the_gradient(adapter):
    trust = np.linspace(0, 1, N)

    class Trust(dyn.SamplePolicy):
        def trust_labels(self, ctx):
            return trust

        def update_state(self, ctx):
            np.testing.assert_allclose(ctx.trust, trust**2, rtol=1e-6)

    done, model, (x, y) = train(adapter, [Trust(), Trust()], 1, bs=N), new_model(), DATA[:]
    (F.cross_entropy(model(x), y, reduction="none") * torch.tensor(trust**2)).mean().backward()
    expected = torch.cat([(p - LR * p.grad).flatten() for p in model.parameters()])
    torch.testing.assert_close(done.parameters, expected, rtol=0, atol=1e-6)


def test_a_shift_is_hidden_from_callbacks_after_the_loss_and_from_validation():
    class Shift(dyn.SamplePolicy):
        def shift_logits(self, ctx):
            return [50, 0, 0]

    def check(cb):
        torch.testing.assert_close(cb.pred, cb.model(cb.x))
        gaps.append((cb.training, float(cb.loss - F.cross_entropy(cb.pred, cb.y))))

    gaps, learn = [], make_learner()
    learn.fit(1, 0, cbs=[Shift(), Callback(after_batch=check)])
    assert max(gap for training, gap in gaps if training) > 10
    assert max(abs(gap) for training, gap in gaps if not training) < 1e-5


@every_adapter
def test_measured_rows_come_back_beside_their_indices(adapter):
    class Measure(dyn.SamplePolicy):
        def measure_rows(self, pred, yb, idx):
            assert not pred.requires_grad or not torch.is_grad_enabled()
            return yb[0] * 1000 + torch.tensor(idx)

        def update_state(self, ctx):
            self.idx, self.measured = ctx.visits.idx, ctx.visits.measured

    done = train(adapter, [policy := Measure(), dyn.BalanceClasses("over")], 2)
    assert policy.idx.tolist() == done.rows(1).tolist()
    assert policy.measured.tolist() == (LABELS[policy.idx] * 1000 + policy.idx).tolist()


@pytest.mark.parametrize("hook, result", [
    ("score_only", np.ones(3, bool)),
    ("trust_labels", np.full(N, 1.5)),
    ("trust_labels", np.full(N, np.nan)),
    ("class_quotas", [1, 2, 3]),
    ("class_quotas", dyn.Quotas(None, [-1])),
    ("class_quotas", dyn.Quotas(None, [1, 2])),
    ("resize_epoch", 2.5),
    ("turns_taken", np.full(N, -1)),
    ("draw_samples", [N]),
    ("draw_samples", ([0], np.full(N, np.nan))),
    ("arrange_batches", [[0, 1]]),
    ("arrange_batches", dyn.Batches(np.arange(4), [3, 3])),
    ("whole_groups", np.arange(N) // 2),
    ("shift_logits", [0, np.inf, 0]),
    ("shift_logits", [0, 1]),
    ("measure_rows", torch.ones(1)),
])  # fmt: skip
def test_a_bad_result_names_the_hook(hook, result):
    policy = type("Mine", (dyn.SamplePolicy,), {hook: lambda self, *args: result})()
    with pytest.raises((TypeError, ValueError), match=hook):
        fit(policy, 1)


def test_a_draw_must_meet_another_policys_quotas():
    class Half(dyn.SamplePolicy):
        def draw_samples(self, ctx):
            return ctx.pool[::2]

    with pytest.raises(ValueError, match=r"must draw `ctx.quotas.counts`"):
        fit([Half(), dyn.BalanceClasses()], 1)


@pytest.mark.parametrize("when", ["prepare_plans", "shift_logits"])
def test_a_shift_goes_to_its_class_whichever_class_comes_first(when):
    class ByShare(dyn.SamplePolicy):
        def prepare_plans(self, ctx):
            self.classes = ctx.classes() if when == "prepare_plans" else None

        def shift_logits(self, ctx):
            classes = self.classes or ctx.classes()
            return self.form(classes.names, classes.sizes)

    def shift(form):
        ByShare.form = staticmethod(form)
        next(iter(loader := dyn.PlanLoader(TensorDataset(*tensors(labels=[1] + [0] * 9)), 4, ByShare())))
        return loader.adjust(torch.zeros(1, 2)).tolist()

    assert shift(lambda names, sizes: dict(zip(names, sizes))) == [[9, 1]]
    assert shift(lambda names, sizes: pd.Series(sizes, names)) == [[9, 1]]
    with pytest.raises(ValueError, match="another order than the model's outputs"):
        shift(lambda names, sizes: sizes)


def test_a_shift_by_name_follows_the_vocab():
    class Shift(dyn.SamplePolicy):
        def shift_logits(self, ctx):
            return {"z": 1, "a": 2}

    df = pd.DataFrame({"x": np.arange(16.0), "y": list("za") * 8})
    dls = TabularDataLoaders.from_df(df, ".", [], [], ["x"], "y", valid_idx=[0, 1], bs=4, device="cpu")
    preds, early, late = [], *(Callback(after_pred=lambda cb: preds.append(cb.pred.detach())) for _ in range(2))
    late.order = 99
    quiet(tabular_learner(dls, layers=[4])).fit(1, cbs=[early, Shift(), late])
    torch.testing.assert_close(preds[1] - preds[0], torch.tensor([[2.0, 1]] * 4))


def test_two_sizes_are_refused():
    with pytest.raises(ValueError, match="both set the epoch's size"):
        fit([Size(30), Size(200)], 1)


def test_a_misspelt_hook_is_refused_and_a_helper_is_not():
    class Typo(dyn.SamplePolicy):
        def loss_weights(self, ctx): ...

        def rates(self, ctx): ...

        def select(self, ctx):
            return self.rates(ctx)

    with pytest.raises(TypeError, match="`Typo.loss_weights` is not a hook.*Did you mean `loss_weight`"):
        dyn.PlanLoader(DATA, 8, Typo())
    del Typo.loss_weights
    dyn.PlanLoader(DATA, 8, Typo())


def test_the_drawn_samples_are_not_guessed_under_a_weighted_loader():
    class Reader(dyn.SamplePolicy):
        def loss_weight(self, ctx):
            return np.bincount(ctx.drawn)

    weighted = DataLoader(DATA, 8, sampler=WeightedRandomSampler(LABELS + 1.0, N))
    with pytest.raises(ValueError, match="`ctx.drawn` is not known"):
        make_learner(DataLoaders(weighted, DataLoader(DATA, 8), device="cpu")).fit(1, cbs=Reader())
