import pytest

from everlearn import SettingError
from everlearn.methods.recipe import METHODS
from everlearn.methods.settings import configured, settings_of
from everlearn.tokens.sampling import TopK


def test_text_becomes_values_and_the_kind_is_chosen_first():
    changes = {"tokens.drop": ".5", "tokens": "top-k", "training.batch": "32"}
    recipe = configured(METHODS["coda"], changes)
    assert recipe.tokens == TopK(drop=0.5)
    assert recipe.training.batch == 32
    assert isinstance(recipe.training.batch, int)


@pytest.mark.parametrize("method", METHODS)
def test_settings_describe_a_recipe_whole(method):
    for other in METHODS.values():
        assert configured(other, settings_of(METHODS[method])) == METHODS[method]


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
        ({"images.test": "left"}, "centre, whole"),
    ],
)
def test_a_wrong_setting_is_refused_with_what_would_do(settings, advice):
    with pytest.raises(SettingError, match=advice):
        configured(METHODS["cps"], settings)
