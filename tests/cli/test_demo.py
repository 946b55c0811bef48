"""`everlearn demo`"""

import json
from types import SimpleNamespace

from everlearn.cli import demo, demo_box


def test_the_demo_leaves_what_its_suggestions_need(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "SIZE", 14)
    (tmp_path / "everlearn-demo").mkdir()
    code, out, err = run("demo")
    assert "Warning" not in err  # advice on photos, which the user did not choose
    lessons, suggestions, serving = out.split("\n\n")
    assert (code, lessons.count("Accuracy")) == (0, 5)
    assert (tmp_path / "everlearn-demo-2" / "digits.safetensors").is_file()
    assert [run(*line.split()[1:])[0] for line in suggestions.splitlines()[1:]] == [0, 0, 0, 0]

    *_, command, option, config = serving.split()
    assert (command, option) == ("serve", "--config")
    events = list(map(json.loads, run("watch", option, config, "--json")[1].splitlines()))

    def answers(sensor):
        return [not at["unknown"] and at["label"] for at in events if at["sensor"] == sensor]

    assert answers("Doorstep") == ["empty", False, "empty", "parcel", False]
    assert answers("Garage") == ["shut", "open", "shut"]


def test_on_windows_the_demo_suggests_commands_that_its_prompt_can_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "SIZE", 14)
    monkeypatch.setattr(demo_box, "TAUGHT_FRAMES", 1)
    monkeypatch.setattr(demo, "sys", SimpleNamespace(argv=[r"Scripts\everlearn"]))
    monkeypatch.setattr("everlearn.errors.sys", SimpleNamespace(platform="win32"))
    assert '  Scripts\\everlearn info "my demo/digits.safetensors"' in run("demo", "my demo")[1]
