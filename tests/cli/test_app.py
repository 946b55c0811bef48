"""What holds across the commands: their JSON, their output for people, and how failures end."""

import json

import pytest
from helpers.marks import needs_torch, torch_case
from helpers.pictures import write_colours

from everlearn import Learner
from everlearn.cli import terminal


@needs_torch
def test_the_contract_as_json(run, backbone, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0)
    model = tmp_path / "new folder" / "model.safetensors"
    fixed = ["--method", "cps", "--backbone", backbone, "--size", 24, "--set", "tokens=top-k"]
    for task, (data, flags) in enumerate([("first", fixed), ("second", fixed), ("first", [])], 1):
        code, out, err = run("learn", model, photos / data, "--epochs", 3, "--json", *flags)
        report = json.loads(out)
        assert (code, report["task"], report["images"], report["skipped"]) == (0, task, 16, [])
        assert len(report["new_classes"]) == (2 if task < 3 else 0)
        assert report["seconds"] > 0
        assert report["peak_memory_bytes"] > 0
        assert "epoch 3/3, head: 48/48 images" in err
        assert "\x1b" not in err

    info = json.loads(run("info", model, "--json")[1])
    assert info["classes"] == ["green", "red", "blue", "yellow"]
    assert (info["tasks"], info["method"], info["format"]) == (3, "cps", 3)
    assert (info["backbone"], info["settings"]["tokens"]) == (str(backbone), "top-k")

    lines = map(json.loads, run("predict", model, photos / "test", "--json")[1].splitlines())
    lines = list(lines)
    assert lines == [vars(each) for each in Learner.load(model).predict(photos / "test")]
    right = sum(f"/{line['label']}/" in line["path"] for line in lines)
    result = json.loads(run("eval", model, photos / "test", "--json")[1])
    assert (result["accuracy"], result["images"]) == (right / 16, len(lines))
    assert sum(result["per_class"].values()) == right / 4


def test_output_for_people(run, model, photos, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    image = photos / "test" / "red" / "0.png"
    code, out, err = run("predict", model, tmp_path / "notes.txt", image)
    bad, good = out.splitlines()
    assert (code, "unreadable" in bad, good.split()[:2]) == (0, True, [str(image), "red"])
    assert "1 of 2 files" in err

    _, out, err = run("eval", model, photos / "test")
    assert "Accuracy 100.0% on 8 images." in out
    assert "never taught: blue, yellow" in err

    data = write_colours(tmp_path / "data", ["blue", "yellow"])
    (data / "blue").rename(data / "[red]\x1b[2J")
    assert "New classes: [red]\\x1b[2J, yellow." in run("learn", model, data)[1]
    assert "[red]\\x1b[2J (8), yellow (8)" in run("info", model)[1]


def test_a_models_life_by_the_default_method(run, backbone, photos, tmp_path):
    model, field = tmp_path / "model", write_colours(tmp_path / "field", ["red", "blue"], 20, 5)
    out = run("learn", model, photos / "first", "--backbone", backbone)[1]
    assert "prompts" not in out.lower()
    assert "Held-out accuracy 100.0% on 16 of these images." in out

    _, out, _ = run("calibrate", model, field, "--rate", 0.1)
    assert "Of 20 images of known classes" in out
    assert "other classes' images, 100.0% are" in out
    assert run("predict", model, field / "blue" / "0.png")[1].split()[1] == "unknown"
    assert "takes back calibrating" in run("info", model)[1]

    twin = write_colours(tmp_path / "twin", ["red"], count=24, seed=7)
    (twin / "red").rename(twin / "scarlet")
    assert "'scarlet' is hard to tell from 'red'" in run("learn", model, twin)[2]
    assert "taken for" in run("eval", model, field / "red", "--label", "green")[1]

    assert run("undo", model)[1].startswith("Took back learning task 2.")
    assert json.loads(run("rename", model, "red", "r", "--json")[1])["classes"] == ["green", "r"]
    assert f"{model} knows 1 class." in run("forget", model, "green")[1]
    assert run("forget", model, "--purge")[0] == 0
    info = json.loads(run("info", model, "--json")[1])
    assert (info["method"], info["classes"], info["undo"]) == ("auto", ["r"], None)
    assert run("undo", model)[0] == 1


@pytest.mark.parametrize("command", ["learn", "eval", "predict", "calibrate"])
def test_a_bad_file_is_counted_or_with_strict_an_error(run, command, backbone, tmp_path):
    model, data = tmp_path / "model", write_colours(tmp_path / "data", ["red", "blue"], 10)
    taught = write_colours(tmp_path / "taught", ["red", "blue"], 4, seed=1)
    run("learn", model, taught, "--backbone", backbone)
    (data / "red" / "empty.jpg").touch()
    before = model.read_bytes()
    code, _, err = run(command, model, data, "--strict")
    assert (code, "Error: 1 of 21" in err, model.read_bytes()) == (1, True, before)
    code, out, err = run(command, model, data, "--json")
    assert (code, "1 of 21" in err, "it is empty" in out) == (0, True, True)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("learn MODEL nowhere", 1, "no folder or file"),
        ("learn MODEL empty", 1, "no images"),
        ("learn MODEL junk/a", 1, "--label NAME"),
        ("learn MODEL junk/a/1.jpg", 1, "--label NAME"),
        ("learn MODEL nowhere --label a", 1, "no folder or file"),
        ("learn MODEL MODEL", 1, "a model file"),
        ("learn MODEL junk/list --encoding klingon", 2, "no encoding"),
        ("learn MODEL junk", 1, "no images"),
        ("learn MODEL DATA --method coda", 2, "--method auto"),
        ("learn MODEL DATA --size 16", 2, "--size 32"),
        torch_case("learn CPS DATA --set tokens.drop=0.5", 2, "tokens.drop 0.4"),
        torch_case("learn CPS DATA --set tokens=uniform", 2, "tokens critical"),
        ("learn MODEL DATA --set tokens", 2, "NAME=VALUE"),
        ("learn MODEL DATA --epochs 0", 2, "epochs"),
        ("learn MODEL DATA --seed -1", 2, "seed"),
        ("learn MODEL DATA --memory 900", 2, "900MB"),
        ("learn MODEL DATA --memory 1MB --device cpu", 1, "smallest that would do"),
        torch_case("learn CPS DATA --memory 1MB --device cpu", 1, "smallest that would do"),
        ("learn MODEL DATA --device tpu", 2, "cuda"),
        torch_case("learn MODEL DATA --device cuda:99", 1, "no GPU"),
        ("learn MODEL DATA --precision int3", 2, "float32"),
        ("learn MODEL DATA --backbone ./gone", 1, "no backbone"),
        ("learn new DATA --backbone VIT --size 30", 2, "24 or 32"),
        ("learn new DATA --backbone VIT --method best", 2, "cps, coda"),
        ("learn junk/a/1.jpg DATA", 1, "not a model file"),
        ("learn junk/a/1.jpg/model DATA", 1, "Cannot write"),
        ("learn DATA MODEL", 1, "is a folder"),
        ("learn / DATA", 1, "is a folder"),
        ("learn loop DATA", 1, "Cannot write"),
        ("predict new DATA", 1, "no model file"),
        ("predict MODEL nowhere.jpg", 1, "no folder or file"),
        ("predict MODEL empty", 1, "no images"),
        ("eval MODEL DATA", 1, "none of these classes"),
        ("forget MODEL gren", 1, "Did you mean 'green'"),
        ("forget MODEL red blue", 1, "no class 'blue'"),
        torch_case("forget CPS gren", 1, "Did you mean 'green'"),
        ("forget MODEL", 2, "at least one"),
        ("rename MODEL red green", 1, "already"),
        ("rename MODEL blue azure", 1, "no class"),
        ("undo new", 1, "no model file"),
        torch_case("calibrate CPS DATA", 1, "head=statistics"),
        ("calibrate MODEL DATA --rate 5", 2, "such as 0.05"),
        ("calibrate MODEL DATA --rate nan", 2, "such as 0.05"),
        ("info junk/a/1.jpg", 1, "not a model file"),
        ("profile --random-weights --backbone other", 2, "vit-tiny"),
        ("demo junk", 1, "in use"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(
    run, words, status, cause, model, backbone, photos, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    for name in "ab":
        (tmp_path / "junk" / name).mkdir(parents=True)
        (tmp_path / "junk" / name / "1.jpg").write_text("hello")
    (tmp_path / "junk" / "list").write_text("1.jpg,cat")

    def files():
        paths = (path for path in tmp_path.rglob("*") if path.suffix != ".lock")
        return {path: path.is_file() and path.read_bytes() for path in paths}

    places = {"MODEL": model, "DATA": photos / "second", "VIT": backbone}
    if "CPS" in words:
        places["CPS"] = request.getfixturevalue("cps_model")
    before = files()
    code, out, err = run(*(places.get(word, word) for word in words.split()))
    [line] = err.splitlines()
    assert (code, out, line.startswith("Error: ")) == (status, "", True)
    assert cause in line
    assert files() == before
