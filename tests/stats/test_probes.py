"""Probes, against really fitting a head without them."""

import numpy as np
import pytest
from helpers.features import (
    assert_close,
    blank_model,
    design_of,
    draw,
    evidence_of,
    fitted,
    head_of,
    teach,
)

from everlearn.recipes.parts import Statistics
from everlearn.stats.probes import held_out, shifts_of


@pytest.mark.parametrize("score", ["cosine", "linear", "plain-cosine"])
def test_a_real_photo_as_a_probe_scores_as_if_it_were_held_out(score):
    settings = Statistics(score=score)
    features, labels = draw([30] * 4)
    head = fitted(features, labels, settings)
    for photo, label in enumerate(labels[:8]):
        shift = (features[photo] - head.discriminant.means[label]) * (30 / 29) ** 0.5
        probe = held_out(head, [(label, shift, 1)])
        logits = probe.logits(head, 1)
        without = fitted(np.delete(features, photo, 0), np.delete(labels, photo), settings)
        expected = without.scorer(features[photo])
        assert_close(probe.distances(head), expected.distances[:, label], rtol=0.05)
        spread = np.ptp(expected.logits)
        assert_close(
            logits - logits.mean(),
            expected.logits - expected.logits.mean(),
            atol=0.03 * spread,
        )


@pytest.mark.parametrize("photos", [4, 12, 100])
@pytest.mark.parametrize("score", ["cosine", "linear"])
def test_probes_lie_as_far_off_as_fresh_photos(photos, score):
    features, labels = draw([photos] * 30)
    order = labels.argsort(kind="stable")
    model = teach(
        blank_model(design_of(Statistics(score=score)).settings), features[order], labels[order]
    )
    head, classes = head_of(model), evidence_of(model).classes
    probes = held_out(head, [(label, *shifts_of(own)) for label, own in enumerate(classes)])
    fresh, truth = draw([50] * 30, seed=1)
    distances = head.scorer(fresh[:, 0]).distances[range(len(truth)), truth]
    # A probe lies around a mean that is itself off, which the limits allow for in small classes.
    share = np.median(probes.distances(head)) / np.median(distances)
    assert 0.9 - 0.4 / photos < share < 1.12
