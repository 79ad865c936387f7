"""The paired intervals, held to SciPy's and to the 95% that they promise."""

import numpy as np
import pytest
from scipy import stats

from bench.intervals import coverage, intervals


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8, 31, 1000])
def test_even_windows_with_no_skew_get_students_interval(count):
    random = np.random.default_rng(count)
    half = random.normal(0, 0.01, count // 2)
    first = random.uniform(0.1, 1, count)
    second = first + 0.02 + np.concatenate([half, -half, [0] * (count % 2)])
    [found] = intervals(np.stack([np.full(count, 511), first, second], 1)[None])
    assert found == pytest.approx([0.02, *stats.ttest_rel(second, first).confidence_interval()])


def test_one_window_has_no_interval_and_equal_models_have_no_gap():
    [[mean, *bounds]] = intervals(np.array([[[511, 0.1, 0.3]]]))
    assert mean == pytest.approx(0.2) and np.isnan(bounds).all()
    assert intervals(np.array([[[511, 0.1, 0.1], [9, 0.4, 0.4]]])).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("size", [4, 8, 16])
def test_short_samples_cover_the_whole_texts_difference(size):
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
