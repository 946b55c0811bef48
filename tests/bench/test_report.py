"""What `bench` says beside its figures, and how its report fits a window."""

import json
import os
import re
import shutil

import pytest
from helpers.pictures import tinted

from everlearn.bench import metrics, report
from everlearn.bench.datasets import write_images
from everlearn.bench.metrics import MEASURES

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
FORMS = ("results.md", "results.tex", "report.html")


@pytest.fixture
def bench(run, backbone, tmp_path, light_runs, monkeypatch):
    """What it printed. It draws no figures."""
    monkeypatch.setattr(report, "_figures", lambda *_: [])

    def bench(data, *words):
        status, said, noted = run("bench", data, "--backbone", backbone, "--out", tmp_path, *words)
        assert status == 0, noted
        return said

    return bench


def test_chance_by_hand():
    even = metrics.chance_level([["a", "b"] * 25, ["c", "d"] * 25])
    assert (even.accuracy, even.limit) == pytest.approx((0.25, 0.25 + 2 * 0.0433), abs=1e-4)
    assert metrics.chance_level([["a"] * 9 + ["b"], ["c", "d"]]).accuracy == pytest.approx(0.45)
    domains = metrics.chance_level([["a", "a", "a", "b"], ["a", "b"]])
    assert domains.accuracy == pytest.approx((0.75 + 0.5) / 2)
    assert metrics.chance_level([["a"]] * 9).limit == pytest.approx(1)


@pytest.mark.parametrize("words", [[], ["--final-only"]])
def test_a_run_at_chance_is_said_to_be(words, bench, tmp_path, tmp_path_factory):
    """Each class is tested on the very same images, so no model can do better."""
    data = tmp_path_factory.mktemp("alike")
    for name in range(4):
        write_images(tinted([name], 5)[0], data / "train" / f"c{name}")
        write_images(tinted(range(4), 2, seed=1)[0], data / "test" / f"c{name}")
    caveat = "ncm; slda: Accuracy cannot be told from chance, which is 25.0%."
    assert caveat in bench(data, "--method", "ncm,slda", *words)
    assert f'<p class="caveat">{caveat}' in (tmp_path / "report.html").read_text("utf-8")
    results = json.loads((tmp_path / "results.json").read_text())
    assert caveat in results["caveats"]
    assert [run["chance"]["accuracy"] for run in results["runs"]] == [0.25, 0.25]
    assert caveat in bench(data, "--method", "ncm,slda", *words), "when the runs are reused"


def test_only_the_runs_at_chance_are_named(bench, data_set, tmp_path):
    words = ("--method", "ncm,slda", "--seeds", "0,1")
    assert "from chance" not in bench(data_set, *words)
    last = json.loads((tmp_path / "results.json").read_text())["runs"][-1]
    file = tmp_path / "runs" / last["id"] / "result.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"matrix": [[1], [0, 0.5]]}))
    assert ". slda (1 of 2 runs): Accuracy cannot be told from chance" in bench(data_set, *words)


@pytest.mark.parametrize(
    ("words", "heading"),
    [
        (["--method", "ncm"], "32 pixels, no epochs of training"),
        (["--method", "cps,ncm", "--epochs", 1, "--size", 16], "16 pixels, 1 epoch"),
        (["--method", "cps", "--sweep", "training.epochs=2,3"], "32 pixels, 2 or 3 epochs"),
    ],
)
def test_a_tables_heading_gives_the_size_and_the_epochs(words, heading, bench, data_set, tmp_path):
    assert heading in bench(data_set, *words).splitlines()
    texts = {name: (tmp_path / name).read_text("utf-8") for name in FORMS}
    assert all(heading in text for text in texts.values())
    assert heading in re.findall("<h2>(.*)</h2>", texts["report.html"])[0]
    assert ("<dt>Epochs</dt>" in texts["report.html"]) == ("cps" in words[1])


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH or in $CHROMIUM")
def test_a_table_of_every_measure_is_whole_in_a_window_of_1200_pixels(bench, data_set, tmp_path):
    from playwright.sync_api import sync_playwright

    (file := tmp_path / "own.toml").write_text(f"show = {list(MEASURES)}\n[[rows]]\nmethod = 'l2p'")
    words = ("--epochs", 1, "--seeds", "0,1", "--sweep", "prompts.length=4")
    bench(data_set, "--experiment", file, *words)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        report = browser.new_page(viewport={"width": 1200, "height": 800})
        report.goto((tmp_path / "report.html").as_uri())
        frame, table = (report.locator(each).bounding_box() for each in (".wide", "table"))
        assert report.locator("th").count() == 2 + len(MEASURES)
    assert table["x"] + table["width"] <= frame["x"] + frame["width"] <= 1200
