"""The manual's examples run, its links lead somewhere, and its tables are whole."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from helpers.clips import film
from helpers.manual import blocks, text_of
from helpers.marks import needs_torch
from helpers.paths import ROOT
from helpers.pictures import shots, write_colours

from everlearn import Learner
from everlearn.cli import app, bench
from everlearn.recipes.catalogue import METHODS
from everlearn.recipes.settings import configured, settings_of

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def commands(page):
    lines = re.findall(r"^(?:\.venv/bin/)?everlearn (.*)", "".join(blocks(page, "sh")), re.M)
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]


@pytest.fixture
def shop(backbone, tmp_path, monkeypatch):
    """The files that the examples name. A miniature stands in for the default backbone."""
    monkeypatch.chdir(tmp_path)
    for name in ("facebook/dinov2-small", "dinov2-small"):
        shutil.copytree(backbone, name)
    photos = Path("photos")
    write_colours(photos / "week1", ["red", "green"], count=2)
    write_colours(photos / "week2", ["blue"], count=2)
    write_colours(photos / "kiwis", ["yellow"], count=2)
    write_colours(photos / "field", ["red", "green"], count=25, seed=1)
    for name in ("new.jpg", "kiwi.jpg", "lime.jpg"):
        shutil.copy(photos / "week1" / "red" / "0.png", name)


@pytest.mark.parametrize(
    ("pages", "classes"),
    [
        (["README.md"], ["green", "red", "blue", "kiwi"]),
        (["docs/usage.md"], ["green", "red", "kiwi fruit", "lime"]),
        (
            ["docs/teaching.md", "docs/export.md", "docs/deploying.md"],
            ["green", "red", "blue", "kiwi fruit", "kiwi"],
        ),
    ],
)
def test_the_examples_run(pages, classes, shop, run):
    for page in pages:
        for words in commands(page):
            status, _, noted = run(*words)
            assert status == 0, (words, noted)
        for example in blocks(page, "python"):
            exec(example, {})
    assert Learner.load("shop.safetensors").classes == classes


def test_the_fleet_examples_run(shop, run):
    """Its two scripts are run in `test_fleet_scripts.py`."""
    for words in commands("docs/fleet.md"):
        status, _, noted = run(*words) if {"$round", "$1"}.isdisjoint(words) else (0, "", "")
        assert status == 0, (words, noted)
    exec(blocks("docs/fleet.md", "python")[0], {})
    assert Learner.load("both.safetensors").classes == ["green", "red", "blue", "yellow"]


def test_the_camera_examples_run(shop, run, capsys):
    for name, colour in {"empty": "green", "car": "red", "shut": "blue", "open": "yellow"}.items():
        film(Path(f"{name}.mp4"), shots(colour, 20))
    for words in commands("docs/camera.md"):
        status, said, noted = run(*words)
        assert status == 0, (words, noted)
    assert said.split()[:3] == ["0.0", "s", "car"]
    for example in blocks("docs/camera.md", "python"):
        exec(example, {})
    assert capsys.readouterr().out == "0.0 car\n"


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
@needs_torch
def test_commands_too_long_to_run_here_are_at_least_accepted(page, run, monkeypatch):
    """`bench` goes as far as its list of runs, which checks methods, settings and files."""
    monkeypatch.chdir(ROOT)
    for name in ("sweep.run_sweep", "launchers.choose_launcher"):
        monkeypatch.setattr(f"everlearn.bench.{name}", lambda *_, **__: None)
    for name in ("_list_runs", "_say_results"):
        monkeypatch.setattr(bench, name, lambda *_: None)
    for name, *words in commands(page):
        if name == "bench":
            assert run(name, *words)[0] == 0, words
        else:
            assert typer.main.get_command(app.app).commands[name].make_context(name, words)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", text_of(target), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", at).lower().replace(" ", "-") for at in headings]


def test_every_setting_is_documented():
    table = re.findall(r"^\| `(.+?)` \|", text_of("docs/settings.md"), re.M)
    recipes = [each.recipe for each in METHODS.values()]
    recipes.append(configured(METHODS["auto"].recipe, {"prompts": "shared"}))
    assert set(table) == {name for recipe in recipes for name in settings_of(recipe)}


def test_every_method_is_documented():
    assert set(re.findall(r"^\| `([^`]+)` \|", text_of("docs/methods.md"), re.M)) == set(METHODS)
