"""The paired intervals, held to SciPy's and to the 95% that they promise."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from bench.intervals import coverage, intervals


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8, 31, 1000])
def test_even_windows_with_no_skew_or_drift_get_students_interval(count):
    random = np.random.default_rng(count)
    half = random.uniform(0, 0.01, count // 2)
    first = random.uniform(0.1, 1, count)
    second = first + 0.02 + np.append(np.outer(half, [1, -1]), [0] * (count % 2))
    [found] = intervals(np.stack([np.full(count, 511), first, second], 1)[None])
    assert found == pytest.approx([0.02, *stats.ttest_rel(second, first).confidence_interval()])


def test_one_window_has_no_interval_and_equal_models_have_no_gap():
    [[mean, *bounds]] = intervals(np.array([[[511, 0.1, 0.3]]]))
    assert mean == pytest.approx(0.2) and np.isnan(bounds).all()
    assert intervals(np.array([[[511, 0.1, 0.1], [9, 0.4, 0.4]]])).tolist() == [[0, 0, 0]]


def test_windows_that_drift_get_a_wider_interval_than_when_shuffled():
    drifting = np.stack([np.full(16, 511), np.zeros(16), np.linspace(0, 1, 16)], 1)
    shuffled = np.random.default_rng(0).permutation(drifting)
    wide, narrow = (high - low for _, low, high in intervals(np.stack([drifting, shuffled])))
    assert wide > 2 * narrow


@pytest.mark.parametrize("size", [4, 8, 16])
@pytest.mark.parametrize("pair", [(1, 2), (1, 3), (2, 3)])
def test_short_samples_of_a_real_text_cover_its_difference(size, pair):
    windows = np.loadtxt(Path(__file__).with_name("windows.txt"))[:, [0, *pair]]
    draws = np.random.default_rng(0).integers(len(windows), size=(4000, size))
    assert 0.94 < coverage(windows, draws) < 0.98


@pytest.mark.parametrize("size", [4, 8, 16])
def test_short_samples_with_a_long_tail_cover_the_difference(size):
    """Windows are hard or easy for both models, positions have a heavy tail, and as in
    conversations the windows have unequal numbers of them."""
    random = np.random.default_rng(0)
    counts = random.integers(30, 400, 1000)
    windows = np.array(
        [
            [count, *(random.lognormal(0, 1.5, (2, count)).mean(1) * [0.02, 0.03] * hardness)]
            for count, hardness in zip(counts, random.lognormal(0, 0.4, 1000), strict=True)
        ]
    )
    assert 0.935 < coverage(windows, random.integers(1000, size=(8000, size))) < 0.97
