"""`everlearn predict` and `everlearn eval`"""

import json
from pathlib import Path

from helpers.pictures import write_colours


def test_a_missing_file_among_several_keeps_its_place(model, photos, run):
    status, said, _ = run("predict", model, "gone/a.jpg", photos / "first/red/0.png", "--json")
    first, second = map(json.loads, said.splitlines())
    assert (status, Path(first["path"]).name, second["label"]) == (0, "a.jpg", "red")


def test_the_command_lists_and_restricts_its_answers(model, photos, run, tmp_path):
    def answer(*words):
        status, out, _ = run("predict", model, red, "--json", *words)
        assert status == 0
        return json.loads(out)

    red, stock = photos / "test" / "red" / "0.png", tmp_path / "stock.csv"
    stock.write_bytes(b'\xef\xbb\xbf"green"\r\n\r\n')
    assert answer()["top"] is None
    assert [each["label"] for each in answer("--top", 2)["top"]] == ["red", "green"]
    assert ", green 0." in run("predict", model, red, "--top", 2)[1]
    only = answer("--among", "green")
    assert (only["label"], only["score"], only["unknown"]) == ("green", 1, True)
    assert answer("--among-file", stock) == only
    assert answer("--among-file", stock, "--among", "red")["label"] == "red"


def test_the_command_refuses_what_it_cannot_choose_from(model, photos, run, tmp_path):
    (tmp_path / "blank").write_text("\n \n")
    for words, message in (
        (["--among", "gren"], "Did you mean 'green'?"),
        (["--among-file", tmp_path / "blank"], "names no class"),
        (["--among-file", tmp_path / "absent"], "absent"),
        (["--among-file", tmp_path], tmp_path.name),
        (["--top", 0], "--top"),
    ):
        status, out, err = run("predict", model, photos / "test", *words)
        assert status in (1, 2)
        assert not out
        assert message in err


def test_eval_reports_the_best_few(model, photos, run):
    result = json.loads(run("eval", model, photos / "test", "--top", 2, "--json")[1])
    assert result["top_accuracy"] == 1
    assert json.loads(run("eval", model, photos / "test", "--json")[1])["top_accuracy"] is None
    assert "among the best 2" in run("eval", model, photos / "test", "--top", 2)[1]


def test_eval_lists_its_mistakes_and_can_fail(model, tmp_path, run):
    data = write_colours(tmp_path / "data", ["red", "green"], count=2)
    wrong = (data / "green" / "0.png").rename(data / "red" / "odd.png")
    status, said, _ = run("eval", model, data, "--min-accuracy", 0.8, "--json")
    mistakes = [{"path": str(wrong), "label": "red", "taken_for": "green"}]
    assert (status, json.loads(said)["mistakes"]) == (1, mistakes)
    status, said, _ = run("eval", model, data, "--min-accuracy", 0.75)
    assert (status, said.splitlines()[1].split()) == (0, [str(wrong), "red", "green"])
    assert run("eval", model, data, "--min-accuracy", 90)[0] == 2
