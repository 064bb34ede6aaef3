"""What counts as a policy's state, and what becomes of it between fits."""

import io
import json
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from adapters import DATA, train
from fastai.callback.all import Callback, CancelFitException, ShortEpochCallback
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import Alternate, N, fit, make_learner, tensors
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn
from fastai_dynsample.tensors.packing import checksum, pack, unpack


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and same(a.float().numpy(), b.float().numpy())
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b or (a != a and b != b)


ARRAYS = hnp.arrays(st.sampled_from([bool, "u1", "i8", "f2", "f8"]), hnp.array_shapes(min_dims=0, min_side=0))
KEYS = st.integers() | st.text() | st.tuples(st.integers(), st.text())
LEAVES = st.none() | st.booleans() | st.floats() | KEYS | ARRAYS | ARRAYS.map(lambda a: torch.tensor(a).bfloat16())
VALUES = st.recursive(
    LEAVES | st.sets(KEYS), lambda part: st.lists(part) | st.tuples(part) | st.dictionaries(KEYS, part), max_leaves=8
)


@given(VALUES)
def test_a_packed_value_comes_back_through_json(value):
    packed = json.dumps(pack(value, arrays := {}))
    assert same(unpack(json.loads(packed), arrays), value) and checksum(value) != checksum([value])


class Rich(dyn.SamplePolicy):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def prepare_plans(self, ctx):
        self.inverse = ~self.mask

    def init_state(self, ctx):
        self.dice, self.counts = np.random.default_rng(0), Counter()
        self.recent, self.by_name = deque(maxlen=2), defaultdict(list)

    def select(self, ctx):
        return ~self.inverse

    def update_state(self, ctx):
        self.counts[ctx.epoch % 2, "a"] += 1
        self.recent.append(self.dice.random())
        self.by_name["loss"].append(np.nanmean(ctx.stats.loss))
        self.late = torch.tensor(ctx.epoch)


class Masked(dyn.SamplePolicy):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def select(self, ctx):
        return self.mask


def test_whatever_the_hooks_set_is_saved():
    train("PlanLoader", [first := Rich(np.ones(N, bool))], 3)
    dyn.save_sampling(first, "state")
    dyn.load_sampling(second := Rich(np.ones(N, bool)), "state")
    dyn.PlanLoader(DATA, 8, second)
    assert all(same(getattr(first, name), getattr(second, name)) for name in ("counts", "recent", "by_name", "late"))
    assert first.dice.random() == second.dice.random() and second.recent.maxlen == 2


@pytest.mark.parametrize("cls", [Rich, Masked])
def test_loading_never_overwrites_an_argument(cls):
    fit(saved := cls(np.arange(N) < 32), 1)
    dyn.save_sampling(saved, "state")
    dyn.load_sampling(policy := cls(np.arange(N) >= 80), "state")
    assert sorted(fit(policy, 1).rows(0)) == list(range(80, N)) and policy.stats.epochs == 2


def test_state_that_cannot_be_saved_is_named():
    class Holder(dyn.SamplePolicy):
        def init_state(self, ctx):
            self.helper = io.BytesIO()

    with pytest.raises(TypeError, match="`helper`, a BytesIO"):
        dyn.PlanLoader(DATA, 8, Holder()).state_dict()


@pytest.mark.parametrize("cls", [dyn.PlanSampler, dyn.PlanLoader])
def test_len_does_not_move_a_policy_that_counts_while_it_plans(cls):
    def resumed(look):
        first, second = (cls(DATA, 8, Alternate(), seed=0) for _ in range(2))
        list(first), look(first)
        second.load_state_dict(first.state_dict())
        return [list(map(int, batch if cls is dyn.PlanSampler else batch[0])) for batch in second]

    assert resumed(len) == resumed(lambda loop: next(iter(loop))) == resumed(id)


def test_a_start_epoch_other_than_the_saved_one_is_refused():
    fit([dyn.SampleByLoss(), dyn.SaveSampling("state")], 2)
    dyn.load_sampling(policy := dyn.SampleByLoss(), "state")
    with pytest.raises(ValueError, match="after 2 epochs.*`start_epoch=1`"):
        make_learner().fit(4, start_epoch=1, cbs=policy)
    make_learner().fit(4, start_epoch=2, cbs=policy)
    assert policy.stats.epochs == 4


def test_a_missing_file_says_where_the_callback_writes():
    make_learner(path="elsewhere").fit(1, cbs=[dyn.TrackSamples(), dyn.SaveSampling("s")])
    with pytest.raises(FileNotFoundError, match="learn.path / 's'"):
        dyn.load_sampling(dyn.TrackSamples(), "s")


def test_a_path_that_cannot_be_written_fails_before_the_first_batch(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="SaveSampling cannot write file/s"):
        (learn := make_learner()).fit(2, cbs=[dyn.TrackSamples(), dyn.SaveSampling("file/s")])
    assert learn.train_iter == 0


def test_policies_that_trained_apart_keep_what_they_measured():
    fit(track := dyn.TrackSamples(), 3), fit(even := dyn.BalanceClasses(), 4)
    scored = track.stats.scored.copy()
    with pytest.warns(UserWarning, match="trained apart"):
        spy = fit([track, even], 1)
    assert track.stats is even.stats and track.stats.epochs == 5
    assert track.stats.scored.tolist() == (scored + np.bincount(spy.rows(0), minlength=N)).tolist()


def test_a_corrected_label_starts_its_class_stats_afresh():
    (x, right), track = tensors(), dyn.TrackSamples()
    wrong = torch.where(torch.arange(N) == 50, (right + 1) % 3, right)
    train("PlanLoader", [track], 3, data=(data := TensorDataset(x, wrong)))
    data.tensors[1][50] = right[50]
    train("PlanLoader", [track], 1, data=data)
    assert track.stats.scored[49:52].tolist() == [4, 1, 4] and track.stats.label[50] == right[50]


@pytest.mark.parametrize("comeback, sizes", [({"end": 0.5}, [N, 0, N, N]), ({"recheck_every": 2}, [N, 0, N, 0])])
def test_an_empty_epoch_does_not_end_a_fit_whose_samples_come_back(comeback, sizes):
    spy = fit(dyn.PruneSamples(lambda stats: stats.seen > 0, **comeback), 4)
    assert [len(spy.rows(epoch)) for epoch in range(4)] == sizes
    loader = dyn.PlanLoader(DATA, 8, dyn.PruneSamples(lambda stats: stats.seen > 0, **comeback), n_epoch=4)
    with pytest.warns(UserWarning, match="epoch is empty"):
        assert [8 * len([loader.update(idx, idx) for idx, *_ in loader]) for _ in range(4)] == sizes


def test_the_samples_cell_stays_out_of_the_values_when_a_callback_ends_the_fit():
    class Stop(Callback):
        order = 52

        def after_epoch(self):
            raise CancelFitException

    (learn := make_learner()).fit(2, cbs=[dyn.SkipEasy(), Stop()])
    assert len(learn.recorder.values[-1]) == len(learn.final_record) == 2


def test_a_short_epoch_logs_as_a_stock_one_does():
    """TensorBoardCallback writes `recorder.log[2:-1]` under the names at those places, and cannot take None."""

    def logged(policies):
        def note(cb):
            pairs.extend(zip(cb.recorder.metric_names[2:-1], cb.recorder.log[2:-1]))

        pairs, writer = [], Callback(after_epoch=note)
        writer.order = 51
        make_learner().fit(1, cbs=[*policies, ShortEpochCallback(0.5), writer])
        return pairs

    assert [name for name, value in logged([dyn.SkipEasy()]) if value is not None] == [name for name, _ in logged([])]
    assert None not in dict(logged([dyn.SkipEasy()])).values()


def test_an_array_that_no_argument_could_have_made_is_state():
    class Kept(Masked):
        def __init__(self):
            super().__init__(np.ones(N, bool))

    (saved := Kept()).mask[:40] = False
    fit(saved, 1), dyn.save_sampling(saved, "state"), dyn.load_sampling(policy := Kept(), "state")
    assert policy.mask.sum() == N - 40


def test_an_array_that_may_be_an_argument_is_kept_with_a_warning():
    class Below(dyn.SamplePolicy):
        def __init__(self, limit):
            super().__init__()
            self.mask = np.arange(N) < limit

    fit(saved := Below(10), 1), dyn.save_sampling(saved, "state")
    with pytest.warns(UserWarning, match="another `mask`.*`state_attrs`"):
        dyn.load_sampling(policy := Below(20), "state")
    assert policy.mask.sum() == 20


def test_a_change_by_hand_after_len_is_not_lost():
    class Fading(dyn.SamplePolicy):
        def __init__(self):
            super().__init__()
            self.share = np.ones(N)

        def rate(self, ctx):
            self.share *= 0.5
            return self.share

    len(sampler := dyn.PlanSampler(N, 8, policy := Fading()))
    policy.share = np.full(N, 4.0)
    assert [len(list(sampler)) for _ in range(2)] == [6, 24]


def test_mid_epoch_state_that_does_not_fit_is_refused_by_a_loader_and_restarted_by_a_sampler():
    idx, *_ = next(iter(first := dyn.PlanLoader(DATA, 8)))
    first.update(idx)
    with pytest.raises(ValueError, match="middle of an epoch"):
        dyn.PlanLoader(DATA, 16).load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="that epoch starts again"):
        (sampler := dyn.PlanSampler(DATA, 16)).load_state_dict(first.state_dict())
    assert len(sampler) == 6


@pytest.mark.parametrize("cls", [dyn.PlanLoader, dyn.PlanSampler])
def test_mid_epoch_state_holds_its_plan_and_weights_whatever_would_be_planned_now(cls):
    class Dice(dyn.SamplePolicy):
        """It takes its random numbers from no seed, so it never plans the same twice."""

        def rate(self, ctx):
            return np.random.default_rng().random(ctx.n)

        def loss_weight(self, ctx):
            return np.random.default_rng().random(ctx.n)

    def step(loop, batch):
        idx = batch if cls is dyn.PlanSampler else batch[0]
        weights = loop.weights(idx).tolist()
        loop.update(idx)
        return list(map(int, idx)), weights

    first, second = cls(DATA, 8, Dice()), cls(DATA, 8, Dice())
    batches = iter(first)
    step(first, next(batches)), step(first, next(batches))
    second.load_state_dict(first.state_dict())
    rest = [step(first, batch) for batch in batches]
    assert len(rest) > 1 and [step(second, batch) for batch in second] == rest
    assert np.array_equal(first.stats.seen, second.stats.seen)


def test_a_warning_has_our_category_and_points_at_the_users_line():
    with pytest.warns(dyn.SamplingWarning, match="acts in no epoch") as caught:
        dyn.PlanLoader(DATA, 8, dyn.SkipEasy(start=0.9), n_epoch=2)
        make_learner().fit(2, cbs=dyn.SkipEasy(start=0.9))
    assert [found.filename for found in caught if found.category is dyn.SamplingWarning] == [__file__] * 2


def test_a_stored_plan_is_padded_for_a_loader_that_needs_one_shape():
    first = dyn.PlanLoader(DATA, 9)
    first.update(next(iter(first))[0])
    (second := dyn.PlanLoader(DATA, 9, fixed_shape=True)).load_state_dict(first.state_dict())
    assert [len(idx) for idx, *_ in second] == [9] * 10
