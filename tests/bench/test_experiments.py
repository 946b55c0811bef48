"""Experiment files: ours in miniature, and a user's own."""

import json
import re

import pytest
import timm
import torch
from helpers.models import write_backbone
from helpers.paths import ROOT
from safetensors.torch import save_file

from everlearn import SettingError
from everlearn.bench import experiment, report
from everlearn.bench.estimate import TaskSize, count_passes
from everlearn.bench.experiment import built_in_experiments, load_experiment
from everlearn.recipes.catalogue import recipe_of
from everlearn.recipes.settings import configured

# Those with a kind of figure of their own. Drawing is slow, so the others go without.
DRAWN = {"os-figure-6": "sweep-lines", "os-figure-2": "drift", "os-figure-4": "batch_latency"}


@pytest.fixture(scope="module")
def miniature(data_set, tmp_path_factory):
    """The options that shrink any experiment. All share one folder, and so their common runs."""
    root = tmp_path_factory.mktemp("experiments")
    torch.manual_seed(0)
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "num_heads": 2}
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape)
    backbone = write_backbone(root / "backbone", vit.state_dict())
    (other := root / "other").mkdir()
    save_file(
        timm.create_model("test_resnet", num_classes=0).state_dict(), other / "model.safetensors"
    )
    config = {
        "architecture": "test_resnet",
        "num_classes": 0,
        "pretrained_cfg": {"input_size": [3, 32, 32]},
    }
    (other / "config.json").write_text(json.dumps(config))
    counts = ("--tasks", 2, "--classes", 4, "--images", 2, "--epochs", 1, "--seeds", 0)
    return root, (data_set, "--backbone", backbone, "--size", 16, "--out", root, *counts)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", built_in_experiments())
def test_every_experiment_runs_in_miniature(name, run, miniature, light_runs, monkeypatch):
    (root, words), axis = miniature, experiment._parse_axis
    monkeypatch.setattr(
        experiment, "_parse_axis", lambda text: axis(text)[-2 if name in DRAWN else -1 :]
    )
    if name not in DRAWN:
        monkeypatch.setattr(report, "_figures", lambda *_: [])
    if network := {"os-table-4": "loss.reference", "os-table-7": "prompts.query"}.get(name):
        words += ("--set", f"{network}={root / 'other'}")
    if name == "os-table-10":  # this data has no domains
        words += ("--by", "class")
    status, said, noted = run("bench", "--experiment", name, *words)
    assert status == 0, noted
    assert "This is not the paper's setting: backbone" in said
    assert "not the paper&#39;s setting" in (root / "report.html").read_text()
    results = json.loads((root / "results.json").read_text())
    assert all(cell["seeds"] == 1 for cell in results["summary"])
    assert ("  published" in said) == any(cell["published"] for cell in results["summary"])
    assert name not in DRAWN or list(root.glob(f"report-figures/*-{DRAWN[name]}.pdf"))
    if name == "os-table-9":
        ours = [cell["training_flops_ratio"]["mean"] for cell in results["summary"]]
        assert ours == pytest.approx([1, 1.33, 1, 1, 1, 0.67, 1], abs=0.05)  # as published
    if name == "os-figure-2":
        [], [by_block] = results["runs"][0]["drift"]
        assert (len(by_block), min(by_block) > 0) == (12, True)


def test_there_is_one_for_each_table_and_figure_of_results():
    names = {f"os-table-{number}" for number in range(1, 12)}
    names |= {f"os-figure-{number}" for number in (1, 2, 4, 5, 6)}
    names |= {f"cps-{name}" for name in ("comparison", "reduction", "ablation", "sweep", "cost")}
    assert set(built_in_experiments()) == names


def test_the_papers_settings_reach_the_runs():
    table = load_experiment("os-table-1", ["coda", "dual-prompt"], {"device": "cpu"})
    cells = {(cell.row, cell.column): cell for cell in table.cells}
    coda, dual = cells["CODA-Prompt", "20 tasks"], cells["DualPrompt", "5 tasks"].runs[0]
    assert (table.changes, len(coda.runs), coda.published) == ([], 5, {"acc": 72.37, "f_n": 0.96})
    wanted = {"prompts.components": 5, "prompts.length": 8, "training.batch": 128}
    assert (
        coda.runs[0].settings.items()
        >= (wanted | {"training.epochs": 50, "training.clip": 0}).items()
    )
    assert (dual.settings["prompts.length"], dual.protocol.tasks) == (20, 5)
    shares = {
        (cell.runs[0].method, cell.runs[0].settings["training.prompt_share"])
        for cell in load_experiment("cps-comparison", ["cps", "coda"], {}).cells
    }
    assert shares == {("coda", 1), ("cps", 0.4), ("cps", 0.2), ("cps", 0.6)}
    assert load_experiment("os-table-2", [], {"epochs": 20, "size": 112}).changes == ["size 112"]
    given = {"epochs": 2, "set": ["er:training.epochs=1"]}
    cells = load_experiment("os-table-2", ["er", "coda"], given).cells
    assert [cell.runs[0].settings["training.epochs"] for cell in cells] == [1, 2]


@pytest.mark.parametrize(
    "given", [{"by": "class"}, {"precision": "float32"}, {"precision": "auto"}, {"memory": "1GB"}]
)
def test_an_option_that_keeps_the_papers_setting_keeps_its_figures(given):
    table = load_experiment("cps-comparison", ["cps"], given)
    assert (table.changes, table.cells[0].published["acc"]) == ([], 66.89)


def test_a_note_on_published_figures_is_left_out_with_them():
    assert "Jetson" in load_experiment("cps-ablation", [], {"size": 112}).note
    assert not load_experiment("cps-ablation", [], {"data": "digits"}).note


def test_a_run_on_other_data_is_not_named_after_a_columns_data():
    labels = load_experiment("cps-comparison", ["cps"], {"data": "digits", "seeds": [0]}).labels
    assert next(iter(labels.values())) == "CPS-Prompt, column “CIFAR-100”, seed 0"


def test_a_method_that_a_table_lacks_joins_it_at_its_setting():
    _, added = load_experiment("os-table-2", ["coda", "cps"], {}).cells
    assert (added.row, added.runs[0].settings["training.batch"]) == ("cps", 128)
    assert len(load_experiment(None, ["all"], {"data": "digits"}).cells) == 20


def test_a_dry_run_writes_and_downloads_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERLEARN_DATA", str(tmp_path))
    words = ("--experiment", "cps-ablation", "--size", 32, "--out", tmp_path / "out")
    plan = json.loads(run("bench", *words, "--dry-run", "--json")[1])
    seconds = {each["label"]: each["seconds"] for each in plan["runs"]}
    assert (len(seconds), plan["seconds"]) == (15, sum(seconds.values()))
    assert seconds["CPS-Prompt, seed 0"] < seconds["CODA-Prompt, seed 0"]
    assert list(tmp_path.iterdir()) == []


def test_passes_are_counted_by_hand():
    sizes = [TaskSize(train=10, test=1)] * 2
    assert count_passes(recipe_of("slda"), sizes) == 20 + 3
    assert count_passes(recipe_of("cps"), sizes) == pytest.approx(20 * (8 * 2.2 + 12 * 2) + 3 * 2)
    on_trial = configured(recipe_of("auto"), {"prompts": "shared", "tokens.drop": 0.5})
    assert count_passes(on_trial, sizes) == 20 * 2 + 16 * 10 * (2 * 0.5) + 3


def test_the_documented_file_works(tmp_path):
    text = (ROOT / "docs/benchmarks.md").read_text("utf-8")
    [example] = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    (tmp_path / "photos").mkdir()
    (tmp_path / "own.toml").write_text("\ufeff" + example, "utf-8")
    own = load_experiment(str(tmp_path / "own.toml"), [], {})
    assert (len(own.cells), len(own.runs)) == (4, 12)
    assert own.cells[0].runs[0].protocol.data == str(tmp_path / "photos")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("tasks = ", "not TOML"),
        ("taks = 3", "no key 'taks'"),
        ("tasks = 0", "tasks"),
        ("tasks = '3'", "tasks"),
        ("set = 'tokens=all'", "array"),
        ("like = 'mine'", "no setup"),
        ("show = ['speed']", "no measure"),
        ("show = ['acc_ratio']", "relative_to"),
        ("set = ['prompts.lenght=4']", "takes prompts.lenght"),
        ("[[rows]]\n[[rows]]", "Give each a `name`"),
        ("[[rows]]\ntitle = 'late'", "no key 'title'"),
        ("[[rows]]\npublished = {acc = [1, 2]}", "needs 1 published"),
    ],
)
def test_a_wrong_file_is_explained(text, advice, tmp_path):
    (tmp_path / "own.toml").write_text(f"data = 'digits'\n{text}")
    with pytest.raises(SettingError, match=advice):
        load_experiment(str(tmp_path / "own.toml"), [], {})
