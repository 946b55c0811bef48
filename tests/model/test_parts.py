"""What a part keeps of its photos."""

import numpy as np
import pytest
from helpers.features import (
    EXACT,
    WIDTH,
    assert_close,
    blank_model,
    draw,
    evidence_of,
    moments_of,
    noise_of,
    teach,
)
from numpy.linalg import norm

from everlearn.model.arrays import from_upper_triangle, upper_triangle
from everlearn.model.parts import PHOTO, Summary, pooled, spread_of
from everlearn.stats import summarising


def summary_of(features, settings=None):
    [part] = teach(blank_model(settings), features, "a").parts
    return part.summaries["head"]


def scatter_in(summary):
    rows = summary.rows_of(PHOTO)
    return rows.T @ rows


def scatter_of(features):
    return moments_of(features, np.zeros(len(features), int)).scatter


def test_contrasts_sum_to_the_weighted_scatter():
    points, weights = 5 + noise_of(7, 3), np.float32([1, 2, 0.1, 1, 4, 1, 0.5])
    weight, mean, rows = spread_of(points, weights)
    assert (weight, len(rows)) == (pytest.approx(9.6), 6)
    assert_close(mean, np.average(points, axis=0, weights=weights))
    assert_close(rows.T @ rows, np.cov(points.T, aweights=weights, bias=True) * 9.6, atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 10, 100])
@pytest.mark.parametrize(
    ("settings", "error"), [(None, 0.01), (EXACT, 1e-5)], ids=["int8", "exact"]
)
def test_rows_sum_to_the_scatter(count, settings, error, monkeypatch):
    monkeypatch.setattr(summarising, "CHUNK", 7)
    features, _ = draw([count])
    summary = summary_of(features, settings)
    assert len(summary.rows) == (min(count - 1, WIDTH) if settings else count - 1)
    assert_close(summary.mean, features.mean(axis=(0, 1)))
    assert norm(scatter_in(summary) - scatter_of(features)) <= 2 * error * norm(
        scatter_of(features)
    )


@pytest.mark.parametrize("count", [3, 4, 12])
def test_no_fixed_sum_of_the_stored_arrays_gives_a_photo_back(count):
    """The best such sum, fitted to many parts, does no better than the mean."""
    stored, photos = [], []
    for features in noise_of(200, count, 1, WIDTH):
        summary = summary_of(features, EXACT)
        stored.append(summary.rows.T)
        photos.append(features[0, 0] - summary.mean)
    stored, photos = np.concatenate(stored), np.concatenate(photos)
    weights = np.linalg.lstsq(stored, photos, rcond=None)[0]
    assert norm(photos - stored @ weights) > 0.98 * norm(photos)


def test_rows_depend_on_the_scatter_alone_and_change_as_little_as_it_does():
    def rows_from(given):
        by_kind, rng = [given, given[:0], given[:0]], np.random.default_rng(1)
        return Summary.of(9, 8, given[0], by_kind, rng, exact=True, most_rows=8).rows

    rows, turn = noise_of(8, WIDTH), np.linalg.qr(noise_of(8, 8))[0]
    assert_close(rows_from(turn @ rows + 1e-6), rows_from(rows), atol=1e-3)


def test_dropping_rows_adds_no_bias():
    parts = noise_of(300, 20, 1, WIDTH) * np.linspace(0.2, 2, WIDTH, dtype=np.float32)
    fewer = [summary_of(features).with_fewer_rows([4, 4, 4]) for features in parts]
    assert {len(each.rows) for each in fewer} == {4}
    ours, whole = sum(map(scatter_in, fewer)), sum(map(scatter_of, parts))
    assert_close(ours.diagonal(), whole.diagonal(), rtol=0.15)


def test_pooling_is_teaching_at_once():
    features, _ = draw([15])
    pool = pooled(
        [summary_of(some, EXACT) for some in np.split(features, [1, 2, 9])],
        100,
        np.random.default_rng(0),
    )
    assert (pool.photos, pool.freedom) == (15, pytest.approx(14))
    assert_close(scatter_in(pool), scatter_of(features), atol=1e-4)


def test_crops_count_by_the_size_of_their_class():
    features, _ = draw([20], views=3)
    model = blank_model()
    for some in np.split(features, 4):
        model = teach(model, some, "a")
        count = model.card.images["a"]
        extra = evidence_of(model).moments().scatter - scatter_of(features[:count, :1])
        expected = features[:count].var(axis=1, ddof=1).sum() * (1 - count / 20) * (count < 14)
        assert extra.trace() == pytest.approx(expected, rel=0.25, abs=1)


def test_a_triangle_is_stored_without_its_zeros():
    matrix = np.triu(noise_of(5, 5))
    assert len(values := upper_triangle(matrix)) == 15
    assert np.array_equal(from_upper_triangle(values, symmetric=False), matrix)
    assert np.array_equal(
        from_upper_triangle(values, symmetric=True), matrix + np.triu(matrix, 1).T
    )
