import pytest

from everlearn import Learner, SettingError
from everlearn.recipes.catalogue import METHODS, recipe_of
from everlearn.recipes.parts import TopK
from everlearn.recipes.settings import configured, settings_of


def test_text_becomes_values_and_the_kind_is_chosen_first():
    changes = {"tokens.drop": ".5", "tokens": "top-k", "training.batch": "32"}
    recipe = configured(recipe_of("coda"), changes)
    assert recipe.tokens == TopK(drop=0.5)
    assert recipe.training.batch == 32
    assert isinstance(recipe.training.batch, int)


@pytest.mark.parametrize("method", METHODS)
def test_settings_describe_a_recipe_whole(method):
    for other in map(recipe_of, METHODS):
        assert configured(other, settings_of(recipe_of(method))) == recipe_of(method)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"drop": 0.5}, r"tokens\.drop"),
        ({"tokens": "uniform", "tokens.temperature": 1}, "no setting"),
        ({"tokens": "best"}, "top-k"),
        ({"tokens.drop": "1"}, "< 1"),
        ({"tokens.drop": "nan"}, "nan"),
        ({"training.clip": "inf"}, "finite"),
        ({"training.batch": "1.5"}, "int"),
        ({"prompts.length": 7}, "multiple of 2"),
        ({"prompts.attention": "perhaps"}, "true, false"),
        ({"prompts.query": "frozen"}, "backbone, own"),
        ({"images.test": "left"}, "centre, whole"),
    ],
)
def test_a_wrong_setting_is_refused_with_what_would_do(settings, advice):
    with pytest.raises(SettingError, match=advice):
        configured(recipe_of("cps"), settings)


def test_a_setting_of_autos_prompts_needs_them_chosen():
    with pytest.raises(SettingError, match="Set prompts=shared too"):
        configured(recipe_of("auto"), {"prompts.length": 8})
    chosen = configured(recipe_of("auto"), {"prompts.length": 8, "prompts": "shared"})
    assert chosen.prompts.length == 8


@pytest.mark.parametrize(
    ("method", "settings", "reason"),
    [
        ("os-prompt", {"tokens": "critical"}, "query pass"),
        ("os-dual", {"tokens": "top-k"}, "query pass"),
        ("c-prompt", {"prompts.query": "own"}, "same class token"),
        ("c-prompt", {"tokens": "merged"}, "ordinary tokens"),
        ("c-prompt", {"head": "statistics"}, "loss=cross-entropy"),
        ("c-prompt", {"prompts.second_block": 13}, "at most 12"),
        ("slda", {"tokens": "critical"}, "tokens=all"),
        ("ft", {"head": "statistics"}, "out of date"),
        ("er", {"head": "masked-linear"}, "head=linear"),
        ("slda", {"loss": "distillation"}, "trained head"),
        ("coda", {"loss": "qr"}, "prompts.query=own"),
        ("os-prompt++", {"loss.reference": "own"}, "own reference"),
        ("os-prompt++", {"loss.reference_blocks": 13}, "at most 12"),
        ("os-prompt++", {"loss.form": "program", "loss.cosine": "false"}, "loss.form=paper"),
        ("l2p", {"prompts.size": 4}, "at most the size"),
        ("dual-prompt", {"prompts.shared_blocks": 5}, "less than 5"),
    ],
)
def test_parts_that_do_not_go_together_are_refused_at_once(backbone, method, settings, reason):
    with pytest.raises(SettingError, match=reason):
        Learner(backbone, method=method, settings=settings)
