import re
import shutil
from pathlib import Path

import pytest
from conftest import write_colours

from everlearn import Learner
from everlearn.methods.recipe import METHODS
from everlearn.methods.settings import settings_of

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(("page", "classes"), [("README.md", 2), ("docs/usage.md", 4)])
def test_the_python_examples_run(page, classes, backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A local folder of the default's name stands in for it, to keep this quick.
    shutil.copytree(backbone, tmp_path / "facebook" / "dinov2-small")
    photos = write_colours(tmp_path / "photos" / "week1", ["red", "green"], count=2)
    for name in ("new.jpg", "kiwi.jpg", "lime.jpg"):
        shutil.copy(photos / "red" / "0.png", name)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec(example, {})
    assert len(Learner.load("shop.safetensors").classes) == classes


def test_every_setting_is_documented():
    table = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/methods.md").read_text("utf-8"), re.M)
    assert set(table) == {name for recipe in METHODS.values() for name in settings_of(recipe)}
