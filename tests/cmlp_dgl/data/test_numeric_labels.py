"""Reading a regression's labels, binning them, and recognizing a quantity without a task."""

import numpy as np
import pandas as pd
import pytest

from cmlp_dgl import Tables
from cmlp_dgl.config import Config
from cmlp_dgl.data.label_bins import find_inlier_range, fit_bin_edges, round_edges
from cmlp_dgl.data.sources import load_dataset
from cmlp_dgl.data.splits import TEST
from cmlp_dgl.metrics.conformal import add_link_bands, fit_regression_head
from cmlp_dgl.metrics.decision_rule import ValidationSet
from runtime import InputError
from runtime.encoders.numeric_labels import encode_numbers
from runtime.modelfile.regression_head import RegressionHead
from tests.support import make_small_graph, save_arrays

ROW_COUNT = 2000
RNG = np.random.default_rng(0)
NUMBERS = RNG.lognormal(7, 1, ROW_COUNT).round(2)
FEATURES = pd.DataFrame({"x": RNG.normal(size=ROW_COUNT)})


def load_table(labels, name="y", separator=",", **settings):
    decimal = "," if separator == ";" else "."
    table = FEATURES.assign(**{name: labels})
    table.to_csv("nodes.csv", index=False, sep=separator, decimal=decimal)
    return load_dataset(Tables("nodes.csv", label=name), Config(**settings))


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("y", RNG.integers(18, 84, ROW_COUNT)),
        ("age", RNG.integers(0, 66, ROW_COUNT)),
        ("y", RNG.negative_binomial(3, 0.2, ROW_COUNT)),
        ("y", NUMBERS),
        ("age", ["90+", *(18 + np.arange(1, ROW_COUNT) % 66)]),
    ],
)
def test_quantity_without_task_names_both_choices(name, labels):
    with pytest.raises(InputError, match=r"quantity.*task='regression'.*task='classification'"):
        load_table(labels, name)
    assert len(load_table(labels, name, task="classification").classes) == len(set(labels))


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("y", RNG.integers(0, 66, ROW_COUNT)),
        ("y", RNG.geometric(0.1, ROW_COUNT)),
        ("rating", RNG.integers(1, 11, ROW_COUNT) / 2),
        ("industry_code", 100 * RNG.integers(1, 50, ROW_COUNT)),
        ("storeId", 100 + np.arange(ROW_COUNT) % 40),
        ("zip", 60601 + np.arange(ROW_COUNT) % 40),
        ("diagnosis_code", (2500 + np.arange(ROW_COUNT) % 40) / 10),
        ("department", [f"{index % 40 * 7:03}" for index in range(ROW_COUNT)]),
    ],
)
def test_class_ids_and_few_levels_need_no_task(name, labels):
    assert len(load_table(labels, name).classes) == len(set(labels))


@pytest.mark.parametrize(
    ("format_number", "separator"),
    [
        ("${:,.2f}".format, ","),
        ("{} kg".format, "\t"),
        (lambda number: f"{number:,.2f}".translate(str.maketrans(",.", ".,")), ";"),
    ],
)
def test_formatted_labels_and_missing_markers_equal_plain_numbers(format_number, separator):
    cells = ["", "N/A", "unknown", *map(format_number, NUMBERS[3:])]
    dataset = load_table(cells, separator=separator, task="regression")
    np.testing.assert_array_equal(dataset.target.numbers, [np.nan] * 3 + [*NUMBERS[3:]])
    assert (dataset.labels[:4] < 0).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([*NUMBERS[1:], "high"], {}, "data row 2000.*'high'.*needs a number"),
        ([*NUMBERS[1:], np.inf], {}, "data row 2000"),
        ([*NUMBERS[2:] / 1000, 9999, 9999], {}, "unlabelled='9999'.*as_class='9999'"),
        (["10 m", *NUMBERS[1:]], {}, "data row 1.*'10 m' is not a number"),
        (np.arange(ROW_COUNT) % 5 - 1, {}, "unlabelled='-1'.*as_class='-1'"),
        (5, {}, "every label is 5"),
        (NUMBERS, {"multi_label": True}, "omit multi_label"),
        (NUMBERS, {"task": None, "loss": "mae"}, "loss='mae' needs task='regression'"),
    ],
)
def test_invalid_labels_or_settings_name_their_cause(labels, settings, message):
    with pytest.raises(InputError, match=message):
        load_table(labels, **{"task": "regression"} | settings)


def test_minus_one_is_unlabeled_only_below_non_negative_labels():
    labels = np.append(NUMBERS[2:], [-1, -1])
    assert (load_table(labels, task="regression").labels < 0).sum() == 2
    assert load_table(labels, task="regression", as_class="-1").labels.min() == 0
    labels[0] = -0.5
    assert load_table(labels, task="regression").labels.min() == 0


def test_bins_do_not_depend_on_test_labels(tmp_path):
    arrays = make_small_graph() | {"y": NUMBERS[:300].copy()}
    config = Config(task="regression")
    dataset = load_dataset(save_arrays(tmp_path / "a.npz", arrays), config)
    arrays["y"][dataset.split.assignments == TEST] *= 1000
    changed = load_dataset(save_arrays(tmp_path / "b.npz", arrays), config)
    assert changed.target.head == dataset.target.head


@pytest.mark.parametrize(
    "numbers", [[0, 1], [0] * 999 + [1], [1e-30, 2e-30, 5e-30], [0] * 70 + [*NUMBERS[:30]]]
)
def test_every_bin_separates_some_training_labels(numbers):
    numbers = np.array(numbers, float)
    edges, _ = round_edges(fit_bin_edges(numbers), find_inlier_range(numbers))
    targets = encode_numbers(numbers, edges)
    assert targets.shape[1] >= 2 and np.ptp(targets, axis=0).all()


@pytest.mark.parametrize("offset", [0, -3e3, 1.7e9])
def test_rounded_edges_enclose_the_labels_and_equal_only_a_frequent_one(offset):
    numbers = np.append(np.random.default_rng(0).lognormal(7, 1, 700), [1e7 / 3, *[1 / 3] * 300])
    numbers += offset
    edges, bounds = round_edges(fit_bin_edges(numbers), find_inlier_range(numbers))
    assert set(edges) & set(numbers) == {1 / 3 + offset}
    assert (np.diff(edges) >= 0).all() and edges[-1] > numbers.max()
    assert bounds == (edges[0], edges[-2]) and bounds[1] > np.sort(numbers)[-2]


def test_inlier_range_excludes_only_isolated_extremes():
    numbers = RNG.normal(size=1000)
    expected = (numbers.min(), numbers.max())
    assert find_inlier_range(np.append(numbers, [-40, 50, 1e9])) == expected
    assert find_inlier_range(NUMBERS) == (NUMBERS.min(), NUMBERS.max())


@pytest.mark.parametrize("is_predictable", [False, True])
def test_mean_includes_outliers_only_if_the_model_predicts_them(is_predictable):
    labels = np.append(np.linspace(0, 1, 490), [100] * 10)
    head = RegressionHead(edges=[0, 0.5, 1, 100], bounds=(0, 1))
    probabilities = encode_numbers(labels, np.array(head.edges))
    if not is_predictable:
        probabilities[:, -1] = np.random.default_rng(0).uniform(0, 0.04, len(labels))
    head = fit_regression_head(head, ValidationSet(probabilities, labels))
    assert head.decide(probabilities).max() == (100 if is_predictable else 1)


def test_conformal_intervals_correct_an_overconfident_model_at_each_coverage():
    rng = np.random.default_rng(0)
    means = rng.normal(size=8000)
    labels = means + rng.normal(0, 0.6, len(means))
    edges = fit_bin_edges(labels)
    probabilities = 1 / (1 + np.exp(5 * ((edges[:-1] + edges[1:]) / 2 - means[:, None])))
    head = RegressionHead(edges=edges.tolist(), bounds=(edges[0], edges[-1]))
    head = fit_regression_head(head, ValidationSet(probabilities[:4000], labels[:4000]))
    for coverage in (0.5, 0.9, 0.99):
        [mass] = head.get_interval_masses(coverage)
        _, lower, upper = head.compute_interval(probabilities[4000:], mass)
        is_covered = (lower <= labels[4000:]) & (labels[4000:] <= upper)
        assert is_covered.mean() == pytest.approx(coverage, abs=0.02)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([" $-   ", " $45.60 ", "- €", "-", "-nan"], [0, 45.6, 0, np.nan, np.nan]),
        (["True", "FALSE"], [1, 0]),
        (["n/a", "0:28:22", "1 days 00:00:05", "90 min"], [np.nan, 1702, 86405, 5400]),
        (["90 min", "30 min"], [90, 30]),
    ],
)
def test_accounting_zeros_booleans_and_durations_are_numbers(cells, expected):
    dataset = load_table(np.resize(cells, ROW_COUNT), task="regression")
    np.testing.assert_array_equal(dataset.target.numbers[: len(cells)], expected)


def test_typed_durations_are_seconds():
    table = FEATURES.assign(y=pd.to_timedelta(NUMBERS, "s"))
    dataset = load_dataset(Tables(table, label="y"), Config(task="regression"))
    np.testing.assert_allclose(dataset.target.numbers, NUMBERS)


def test_points_that_may_group_thousands_need_a_format():
    with pytest.raises(InputError, match=r"'28.380'.*number-comma"):
        load_table(np.resize(["950", "28.380"], ROW_COUNT), separator=";", task="regression")
    tables = Tables("nodes.csv", label="y", columns={"y": "number-comma"})
    assert load_dataset(tables, Config(task="regression")).target.numbers[1] == 28380
    cells = np.resize(["0.950", "28.380"], ROW_COUNT)
    assert load_table(cells, separator=";", task="regression").target.numbers[1] == 28.38


def test_row_of_totals_is_an_error():
    with pytest.raises(InputError, match="data row 2000 is a row of totals"):
        load_table([*NUMBERS[1:].round(), NUMBERS[1:].sum()], task="regression")


def test_total_of_few_nonzero_labels_is_an_error_unless_they_are_sorted():
    labels = np.zeros(ROW_COUNT)
    labels[[5, 50, 500, -1]] = [1, 1, 1, 3]
    with pytest.raises(InputError, match="data row 2000 is a row of totals"):
        load_table(labels, task="regression")
    assert load_table(np.sort(labels), task="regression").target.numbers[-1] == 3


@pytest.mark.parametrize("has_zero", [False, True])
def test_dash_warns_only_if_no_label_is_zero(caplog, has_zero):
    load_table(["-", 0 if has_zero else 1, *NUMBERS[2:]], task="regression")
    assert ("If it means 0" in caplog.text) != has_zero


IS_MEMBER = np.arange(ROW_COUNT) % 125 == 0


@pytest.mark.parametrize(
    ("column", "labels", "message"),
    [
        (NUMBERS, NUMBERS, "a copy of the label"),
        ((1.19 * NUMBERS).round(2), NUMBERS, "a copy of the label"),
        (np.resize(["poor", "fair", "good"], ROW_COUNT), np.arange(ROW_COUNT) % 3, "a copy"),
        (np.log(NUMBERS).round(1), NUMBERS, "almost perfectly"),
        (IS_MEMBER, IS_MEMBER * (5000 + NUMBERS), ""),
        (FEATURES.x + RNG.normal(0, 0.001, ROW_COUNT), FEATURES.x, "almost perfectly"),
    ],
)
def test_column_is_excluded_only_if_it_determines_the_exact_label(caplog, column, labels, message):
    table = pd.DataFrame({"noise": RNG.normal(size=ROW_COUNT), "other": column, "y": labels})
    dataset = load_dataset(Tables(table, label="y"), Config(task="regression"))
    assert message in caplog.text
    assert ("other" in dataset.preprocessor.column_names) == ("copy" not in message)


def test_link_count_bands_are_calibrated_separately():
    rng = np.random.default_rng(0)
    link_counts = np.append(rng.choice([1, 5, 6], 6000), [2, 500])  # two bands have one row
    labels = rng.normal(size=len(link_counts)) / link_counts**0.5
    edges = fit_bin_edges(labels)
    probabilities = np.tile(encode_numbers(labels, edges).mean(0), (len(labels), 1))
    validation_set = ValidationSet(probabilities, labels)
    head = fit_regression_head(RegressionHead(edges=edges.tolist()), validation_set)
    head = add_link_bands(head, validation_set, link_counts)
    assert head.band_starts == [0, 1, 2]
    _, lower, upper = head.compute_interval(probabilities, head.get_row_masses(link_counts))
    is_covered = (lower <= labels) & (labels <= upper)
    for link_count in (1, 5):
        assert is_covered[link_counts == link_count].mean() == pytest.approx(0.9, abs=0.025)
