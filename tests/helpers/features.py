"""Made-up features, and models that are taught them without a backbone."""

from dataclasses import asdict, replace

import numpy as np
from numpy.testing import assert_allclose

from everlearn.model import changes
from everlearn.model.arrays import HEAD
from everlearn.model.card import BackboneRecord, Card, Preprocessing
from everlearn.model.merge import MergeInput, merge
from everlearn.model.model import Model
from everlearn.recipes.parts import Statistics
from everlearn.stats.cross_validation import split_of
from everlearn.stats.evidence import Evidence
from everlearn.stats.fitting import head_in, with_fitted_heads
from everlearn.stats.head import HeadDesign
from everlearn.stats.moments import Moments
from everlearn.stats.summarising import Summariser

WIDTH = 24
EXACT = Statistics(features="class", score="linear", views=1)


def assert_close(found, expected, atol=1e-5, rtol=1.3e-6):
    assert_allclose(found, expected, atol=atol, rtol=rtol, equal_nan=False)


def noise_of(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def draw(counts, seed=0, views=1, noise=1.0):
    """Features [B, V, F] with correlated noise around fixed class means, and their labels."""
    fixed, rng = np.random.default_rng(99), np.random.default_rng(seed)
    mixing = fixed.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5
    means = 3 + 0.5 * fixed.normal(size=(len(counts), WIDTH))
    labels = rng.permutation(np.repeat(range(len(counts)), counts))
    spread = noise * rng.normal(size=(len(labels), views, WIDTH)) @ mixing
    return (means[labels, None] + spread).astype(np.float32), labels


def design_of(settings=None, width=WIDTH):
    """It takes features as they are, where pooled tokens are scaled."""
    return HeadDesign(replace(settings or Statistics(), features="class"), (), width)


def moments_of(features, labels):
    blank = Moments.zeros(classes=int(labels.max()) + 1, features=features.shape[2])
    return blank.added(features, labels)


def fitted(features, labels, settings=None):
    """A head that is not tuned."""
    return design_of(settings, features.shape[2]).fitted(moments_of(features, labels))


def blank_model(settings=None):
    head = {f"head.{name}": value for name, value in asdict(design_of(settings).settings).items()}
    card = Card(
        method="auto",
        settings={"prompts": "none", "head": "statistics", **head},
        backbone=BackboneRecord("none", "0", heads=1, depth=1, eps=1e-6, antialias=False),
        preprocessing=Preprocessing(32, (0, 0, 0), (1, 1, 1)),
        pools=(),
        precision="auto",
    )
    return Model(card.with_first_version(), {})


def hash_of(features):
    """[B], the same for the same features [B, V, F]."""
    return np.ascontiguousarray(features[:, 0, :2]).view(np.int64)[:, 0]


def teach(model, features, names, places=None):
    """The model after a task of these features [B, V, F]. Its head is not fitted yet."""
    if isinstance(names, str):
        names = [names] * len(features)
    classes = list(dict.fromkeys(map(str, names)))
    labels = np.array([classes.index(str(name)) for name in names])
    order = labels.argsort(kind="stable")
    features, labels = features[order], labels[order]
    settings = model.card.settings
    design = design_of(Statistics(score=settings["head.score"], views=settings["head.views"]))
    split = split_of(labels.tolist(), (), 0, np.random.default_rng(0))
    summariser = Summariser(design, labels.tolist(), split, hash_of(features).tolist())
    for _ in summariser.passing(iter(features)):
        pass
    hashes = np.column_stack([hash_of(features)] * 2)
    statistics = {
        name: (hashes[labels == label], {HEAD: summariser.summaries[label]})
        for label, name in enumerate(classes)
    }
    return changes.taught(
        model,
        {name: len(own) for name, (own, _) in statistics.items()},
        preprocessing=model.card.preprocessing,
        arrays={},
        statistics=statistics,
        places=places or {},
        drift={},
        epochs=0,
        seed=0,
        seconds=0.0,
    )


def last_id(model):
    return model.card.history[-1].id


def head_of(model):
    return head_in(with_fitted_heads(model), HEAD)


def evidence_of(model):
    return Evidence(model, HEAD, len(model.counted[0][1].summaries[HEAD].mean))


def merged(*models, bases=(), replacing=None):
    def sources(some):
        return [MergeInput.in_memory(f"m{at}", each) for at, each in enumerate(some)]

    own = replacing and MergeInput.in_memory("own", replacing)
    return merge(sources(models), sources(bases), replacing=own)
