"""Wrong labels, against planted errors and the chance that Bayes' rule gives."""

import numpy as np
import pandas as pd
import pytest
from audited import NAMES, WRONG, audit, classes, given, keys_of, points
from scipy.special import softmax
from sklearn.datasets import make_circles, make_moons
from sklearn.metrics import f1_score

from fastai_dynsample.audit.finders.graph import Graph, on_the_sphere
from fastai_dynsample.audit.finders.predictors import Forest, Ridge
from fastai_dynsample.audit.running import Running


def of_points(x, y, **options):
    return audit(pd.DataFrame({"label": list(y)}), features=x, **options)


def noisy(n, n_classes, gap, share, seed):
    """Points, labels, which are wrong, and the true chance of that."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(n_classes, size=n)
    x, wrong = rng.normal(size=(n, 20)) + gap * np.eye(20)[truth], rng.random(n) < share
    y = (truth + wrong * rng.integers(1, n_classes, n)) % n_classes
    right = softmax(gap * x[:, :n_classes], 1)[np.arange(n), y]
    other = (1 - right) * share / (n_classes - 1)
    return x, y, wrong, other / (other + right * (1 - share))


@pytest.mark.parametrize("n_classes, gap, share", [(2, 3.5, 0.1), (4, 3.5, 0.05), (4, 3, 0.2), (10, 4.5, 0.3)])
@pytest.mark.parametrize("seed", range(2))
def test_the_chance_is_near_that_of_bayes_rule(n_classes, gap, share, seed):
    x, y, wrong, bayes = noisy(3000, n_classes, gap, share, seed)
    found = of_points(x, y).table
    assert found.p_wrong.mean() == pytest.approx(share, rel=0.3) and np.abs(found.p_wrong - bayes).mean() < 0.05
    assert f1_score(wrong, found.wrong_label.to_numpy(bool)) > f1_score(wrong, bayes > 0.45) - 0.07


@pytest.mark.parametrize("gap, most, is_weak", [(6, 0.002, False), (3, 0.02, False), (1.3, 0.1, True), (0, 0.02, True)])
def test_clean_labels_get_few_flags_and_weak_features_are_named(gap, most, is_weak):
    found = of_points(*noisy(2000, 4, gap, 0, 0)[:2])
    assert (
        found.table.wrong_label.mean() <= most
        and ("cannot tell the classes apart" in " ".join(str(found).split())) == is_weak
    )


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_many_rows_are_judged_alike_whatever_seed_made_them(seed):
    x, y, wrong, bayes = noisy(80_000, 10, 5, 0.1, seed)
    found = audit(pd.DataFrame({"label": y}), probs=softmax(5 * x[:, :10], 1)).table
    assert f1_score(wrong, found.wrong_label.to_numpy(bool)) > f1_score(wrong, bayes > 0.45) - 0.03


@pytest.mark.parametrize("make", [make_moons, make_circles])
@pytest.mark.parametrize("as_table", [False, True])
def test_classes_that_no_line_parts(make, as_table):
    x, y = make(600, noise=0.1 if make is make_moons else 0.03, random_state=0)
    y[WRONG] = 1 - y[WRONG]
    found = audit(pd.DataFrame(x).assign(label=y)) if as_table else of_points(x, y)
    assert set(WRONG) <= set(keys_of(found, "wrong_label")) and found.table.wrong_label.sum() <= 5


def test_a_class_may_have_a_far_patch_of_its_own():
    x, y = points(900, 32), classes(900)
    x[:60:3] = points(900, 32, seed=1)[1:60:3] + 10 * np.eye(32)[9]  # Twenty ants look more like bees, but stand apart
    assert of_points(x, y).table.wrong_label.sum() <= 2


def test_errors_that_fill_a_region_are_found():
    x, y, _, _ = noisy(3000, 4, 3.5, 0, 0)
    wrong = (y < 2) & (x[:, 10] + x[:, 11] > 1.2) & (np.random.default_rng(1).random(3000) < 0.7)
    assert f1_score(wrong, of_points(x, np.where(wrong, y + 2, y)).table.wrong_label.to_numpy(bool)) > 0.75


@pytest.mark.parametrize("jitter", [0, 1e-3])
@pytest.mark.parametrize("as_table", [False, True])
def test_copies_do_not_vouch_for_each_other(jitter, as_table):
    rows = np.append(np.arange(150), np.full(40, WRONG[0]))
    x, y = points()[rows] + jitter * np.random.default_rng(0).normal(size=(190, 8)), given(150)[rows]
    found = audit(pd.DataFrame(x).assign(label=y)) if as_table else of_points(x, y)
    assert keys_of(found, "wrong_label") == [*WRONG, *range(150, 190)]
    assert keys_of(found, "duplicate_of") == list(range(150, 190))


def test_the_order_of_the_rows_does_not_matter():
    x, df, order = points(900, 24, 4), pd.DataFrame({"label": given(900)}), np.random.default_rng(0).permutation(900)
    shuffled = audit(df.iloc[order], features=x[order]).table.sort_index()
    pd.testing.assert_frame_equal(shuffled, audit(df, features=x).table, atol=0.01, check_index_type=False)


def test_rarity_is_no_evidence():
    x, y = points(300, 24), given(300).astype(object)
    for number, rows in enumerate(np.split(np.arange(200, 218), np.cumsum([1, 2, 3] * 3)[:-1])):
        x[rows], y[rows] = x[rows] + 3 * np.eye(24)[8 + number], f"rare {number}"
    assert keys_of(of_points(x, y), "wrong_label") == WRONG


def test_the_rare_class_is_found_among_the_common_one():
    x, y, _, _ = noisy(6000, 2, 4.5, 0, 0)
    rows = np.flatnonzero((y == 0) | (np.arange(6000) % 40 == 0))
    hidden = (y[rows] == 1) & (np.arange(len(rows)) % 4 == 0)
    assert f1_score(hidden, of_points(x[rows], y[rows] & ~hidden).table.wrong_label.to_numpy(bool)) > 0.8


HAS = np.random.default_rng(0).random((400, 4)) < 0.4
TAGGED = 7 * HAS + np.random.default_rng(1).normal(size=HAS.shape)
TAG_FORMS = {
    "lists": lambda has: (pd.DataFrame({"label": [list(np.array(list("abcd"))[row]) for row in has]}), {}),
    "text": lambda has: (
        pd.DataFrame({"label": ["; ".join(np.array(list("abcd"))[row]) for row in has]}),
        {"label_delim": ";"},
    ),
    "columns": lambda has: (pd.DataFrame(has, columns=list("abcd")), {"label": list("abcd")}),
}


@pytest.mark.parametrize("form", TAG_FORMS)
def test_tags(form):
    has = HAS.copy()
    has[WRONG, [0, 1, 2]] ^= True
    data, options = TAG_FORMS[form](has)
    found = audit(data, features=TAGGED, **options)
    assert keys_of(found, "wrong_label") == WRONG
    assert [set(tags) for tags in found.table.suggested[WRONG]] == [
        set(np.array(list("abcd"))[row]) for row in HAS[WRONG]
    ]
    assert found.counts("label").rows.tolist() == has.sum(0).tolist()


def test_rare_tags_do_not_crowd_out_wrong_ones():
    planted, tags = np.arange(5, 400, 27), [list(np.flatnonzero(row)) for row in HAS]
    for row in planted:
        tags[row] = list(set(tags[row]) ^ {row % 4})
    for number, row in enumerate(range(1, 400, 9)):
        tags[row].append(10 + number // 2)
    found = audit(pd.DataFrame({"label": tags}), features=TAGGED, task="tags")
    assert set(found.table.p_wrong.nlargest(len(planted)).index) == set(planted) <= set(keys_of(found, "wrong_label"))
    assert not found.table.wrong_label[1::9].drop(planted, errors="ignore").any()


@pytest.mark.parametrize("as_table", [False, True])
def test_numbers_with_a_typo_and_misses_that_grow(as_table):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1000, 3))
    truth = 100 * np.exp(x[:, 0] + x[:, 1] ** 2)
    y = truth * rng.lognormal(0, 0.05, 1000)
    y[WRONG] *= [1e6, 3, -1]
    y[0] = np.nan
    found = audit(pd.DataFrame(x).assign(label=y)) if as_table else of_points(x, y)
    assert set(WRONG) <= set(keys_of(found, "wrong_label")) and found.table.wrong_label.sum() <= 12
    np.testing.assert_allclose(found.table.suggested[[0, *WRONG]], truth[[0, *WRONG]], 0.25)
    assert found.table.label.dtype == float and found.problems.to_dict() == {0: "it has no label"}


def test_of_several_numbers_the_wrong_one_is_changed():
    x = np.random.default_rng(0).uniform(-1, 1, (300, 4))
    df = pd.DataFrame({"width": x[:, 0] * 1000, "height": x[:, 1]})
    df.loc[WRONG, "height"] += 2
    found = audit(df, label=["width", "height"], features=x)
    assert keys_of(found, "wrong_label") == WRONG
    np.testing.assert_allclose(found.table.suggested[WRONG].tolist(), x[WRONG, :2] * [1000, 1], atol=0.25)


SURE = softmax(points()[:, :3], 1)


@pytest.mark.parametrize("probs", [SURE, pd.DataFrame(SURE, columns=NAMES)[NAMES[::-1]], np.eye(3)[classes(150)]])
@pytest.mark.parametrize("features", [None, np.random.default_rng(0).normal(size=(150, 8))])
def test_held_out_predictions_judge_alone_or_beside_useless_features(probs, features):
    found = audit(pd.DataFrame({"label": given(150)}), probs=probs, features=features)
    assert keys_of(found, "wrong_label") == WRONG and "weak" not in str(found)
    assert found.table.outlier.isna().all() == (features is None)


def test_two_fair_views_beat_either():
    x, y, wrong, _ = noisy(3000, 4, 2.2, 0.15, 0)
    truth = np.random.default_rng(0).integers(4, size=3000)
    probs = softmax(2.2 * (np.random.default_rng(5).normal(size=(3000, 4)) + 2.2 * np.eye(4)[truth]), 1)
    each = [{"features": x}, {"probs": probs}, {"features": x, "probs": probs}]
    *alone, both = (
        f1_score(wrong, audit(pd.DataFrame({"label": y}), **one).table.wrong_label.to_numpy(bool)) for one in each
    )
    assert both > max(alone) + 0.05


def test_rows_without_a_prediction_are_not_judged():
    probs = np.where(np.arange(150)[:, None] < 100, SURE, np.nan)
    found = audit(pd.DataFrame({"label": given(150)}), probs=probs, checks="labels")
    assert (
        keys_of(found, "wrong_label") == WRONG
        and found.table.wrong_label.isna().tolist() == [False] * 100 + [True] * 50
    )


def test_leave_one_out_is_what_fitting_without_the_row_gives():
    from scipy import sparse
    from sklearn.linear_model import Ridge as Oracle

    x, y, teachers = points(40), np.eye(3)[classes(40)], np.arange(40) % 7 > 0
    found = Ridge(x, sparse.csr_matrix(y), teachers)(np.arange(40), 2.0)
    for row in range(40):
        others = teachers & (np.arange(40) != row)
        np.testing.assert_allclose(found[row], Oracle(2.0).fit(x[others], y[others]).predict(x[[row]])[0], atol=1e-9)


def test_the_forest_does_not_see_a_rows_own_label():
    from scipy import sparse

    x, y = np.random.default_rng(0).normal(size=(2, 500, 1))
    found = Forest(x, sparse.csr_matrix(y), np.arange(500) < 400)(np.arange(500))
    assert abs(np.corrcoef(found[:, 0], y[:, 0])[0, 1]) < 0.15 and found.std() > 0.1


@pytest.mark.parametrize(
    "width, most_exact, least_found", [(2, 10_000, 1), (40, 10_000, 1), (8, 100, 0.98), (80, 100, 0.9)]
)
def test_the_graph_holds_the_nearest_rows(width, most_exact, least_found, monkeypatch):
    from sklearn.neighbors import NearestNeighbors

    monkeypatch.setattr("fastai_dynsample.audit.finders.graph.MOST_EXACT", most_exact)
    monkeypatch.setattr("fastai_dynsample.audit.finders.graph._CELLS", 1 << 17)
    graph = Graph.of(on_the_sphere(points(641, width), np.arange(641)), Running(quiet=True))
    distances, nearest = NearestNeighbors(n_neighbors=30).fit(graph.points.astype(float)).kneighbors()
    assert (
        np.mean([np.isin(ours, theirs).mean() for ours, theirs in zip(graph.neighbours, nearest)]) >= least_found - 1e-3
    )
    np.testing.assert_allclose(graph.distances[:, 0], distances[:, 0], 0.1 if least_found < 1 else 1e-4)
