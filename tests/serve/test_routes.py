"""The service, called over loopback as a camera process would."""

import io
import platform

import pytest
from helpers.models import contents
from helpers.pictures import shots
from helpers.serving import ONE, THREE, form, png_files, serving
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from everlearn import Learner


def test_renaming_forgetting_and_undoing_reach_the_file(client, path):
    known = client.post("/rename", json={"old": "one", "new": "../é"}).json()
    assert (known["images"], known["undo"]) == ({"../é": 3, "two": 3}, "renaming one to ../é")
    assert client.post("/forget", json={"classes": ["two"]}).json()["classes"] == ["../é"]
    assert client.post("/undo").json()["classes"] == Learner.load(path).classes == ["../é", "two"]
    assert client.post("/forget", json={"classes": ["tow"]}).json()["detail"].endswith("'two'?")
    assert [client.post("/undo").status_code for _ in range(3)] == [200, 200, 409]


def test_a_change_for_a_stale_version_is_refused(client):
    seen = client.get("/classes").json()["version"]
    client.teach(THREE + ONE[:1] + png_files(1, 1, seed=4), ["three"] * 3 + ["one"] * 2)
    changes = {"/undo": {}, "/rename": {"old": "one", "new": "1"}, "/forget": {"classes": ["one"]}}
    for route, change in changes.items():
        assert client.post(route, json=change | {"version": seen}).status_code == 409
    known = client.get("/classes").json()
    assert known["undo_images"] == {"one": 1, "three": 3}
    assert client.predict(ONE).json()["version"] == known["version"] != seen
    assert client.post("/undo", json={"version": known["version"]}).json()["version"] == seen


def test_every_route_names_a_key_or_parameter_that_it_does_not_know(client, path):
    before, described = path.read_bytes(), client.get("/openapi.json").json()["paths"]
    answers = [
        client.request(method, route, params={"prge": 1})
        for route, methods in described.items()
        for method in methods
    ]
    answers += [
        client.post("/forget", json={"prge": ["one"], "purge": True}),
        client.post("/forget", json={"classes": ["one"], "prge": True}),
        client.post("/rename", json={"old": "one", "new": "1", "prge": True}),
        client.post("/undo", json={"prge": 1}),
        client.start(THREE, "three", prge=1),
        client.post("/predict", files=form(ONE), data={"prge": 1}),
    ]
    for answer in answers:
        assert (answer.status_code, "prge" in answer.json()["detail"]) == (422, True), answer.url
    assert client.post("/undo", data={"version": "old"}).status_code == 422
    assert path.read_bytes() == before


def test_names_that_are_known_near_new_or_invisible(client):
    client.teach(THREE + png_files(1, seed=1), ["Screw 1-12"] * 3 + ["Cucumber"] * 3)

    def spelling(name):
        found = client.get("/spelling", params={"name": name}).json()
        return found["same"], found["near"]

    assert spelling("cucumber ") == ("Cucumber", [])
    assert spelling("Cucumbr") == (None, ["Cucumber"])
    assert [spelling(slip)[1] for slip in ("Cucmuber", "tow", "onw", "on")] == [
        ["Cucumber"],
        ["two"],
        ["one"],
        [],
    ]
    assert spelling("Screw 11-2")[0] is None
    assert spelling("Leek") == (None, [])
    for unseen in ("\u200b", "\u3164\ufe0f", "\u2800 \u00ad"):
        assert client.start(ONE, unseen).status_code == 422
        assert client.post("/rename", json={"old": "one", "new": unseen}).status_code == 422
    assert client.get("/lookalikes").json()["lookalikes"]["Cucumber"] == "one"
    joined = client.post("/rename", json={"old": "Cucumber", "new": "one", "merge": True})
    assert joined.json()["images"]["one"] == 6
    assert "one" not in client.get("/lookalikes").json()["lookalikes"]


def test_prometheus_gets_counts_and_latency(client):
    unknowns = sum(at["unknown"] for at in client.predict([*THREE, b""]).json()["predictions"])
    client.predict(ONE * 6)
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = {(at.name, *at.labels.values()): at.value for each in families for at in each.samples}
    assert found[("everlearn_answers_total",)] == 3
    assert found[("everlearn_unknowns_total",)] == unknowns > 0
    assert found[("everlearn_failures_total",)] == 3  # with the fixture's, before any class
    assert (
        found[("everlearn_latency_seconds_count",)] == found["everlearn_tasks_total", "done"] == 1
    )
    assert found["everlearn_model_info", client.get("/health").json()["version"]] == 1


def test_the_service_answers_and_takes_a_repeat_for_no_task(backbone, tmp_path):
    files, labels = png_files(1) + png_files(2), ["one"] * 3 + ["two"] * 3
    with serving(path := tmp_path / "model", backbone) as client:
        client.teach(files, labels)
        before, job = contents(path), client.teach(files, labels)
        assert (job["state"], job["report"]["repeats"], contents(path)) == ("done", 6, before)
        for attention in (False, True):
            found = client.predict(files, attention=attention).json()["predictions"]
            assert [each["label"] for each in found] == labels


def test_the_history_lists_what_was_done_and_any_task_can_be_mended(client, path):
    job = client.ended(client.start(THREE, "three", by="Mia"))
    id = job["report"]["id"]

    def images(route, **change):
        return client.post(route, json=change).json()["images"]

    def entries(**params):
        return client.get("/history", params=params).json()["entries"]

    task, first = entries()
    assert (task["id"], task["by"], task["classes"]) == (id, "Mia", {"three": 3})
    assert (task["device"], task["time"]) == (
        platform.node(),
        Learner.load(path).info().history[1].time,
    )
    assert images("/relabel", id=id, new="two", by="Noor") == {"one": 3, "two": 6}
    assert images("/unlearn", ids=[first["id"]], label="two") == {"one": 3, "two": 3}
    assert images("/restore", ids=[first["id"]]) == {"one": 3, "two": 6}
    assert [(at["kind"], at["by"]) for at in entries(count=3)] == [
        ("restore", None),
        ("unlearn", None),
        ("relabel", "Noor"),
    ]
    assert [at["id"] for at in entries(name="ON")] == [first["id"]]
    assert client.get("/history", params={"count": 4}).json()["more"]
    assert client.post("/restore", json={}).status_code == 422


def test_one_forget_is_brought_back_alone_whatever_came_after_it(client):
    wrong = client.teach(THREE, "one")["report"]["id"]
    client.post("/unlearn", json={"ids": [wrong]})
    client.post("/forget", json={"classes": ["two"]})
    made = client.post("/forget", json={"classes": ["one"]}).json()["version"]
    client.teach(THREE, "three")
    assert client.get("/history").json()["entries"][1]["forgotten"] == ["one"]
    assert client.post("/restore", json={"change": made}).json()["images"] == {"one": 3, "three": 3}
    assert client.post("/restore", json={"change": made}).status_code == 409


def test_an_undone_task_stays_in_the_history_under_its_author(client):
    client.ended(client.start(THREE, "three", by="Mia"))
    client.post("/undo", json={"by": "Noor"})
    undone, first = client.get("/history").json()["entries"]
    assert (undone["undone"], undone["forgotten"], undone["by"]) == (True, ["three"], "Mia")
    assert (first["undone"], first["by"]) == (False, None)


def test_the_accuracy_is_that_of_info(client, path):
    client.teach(png_files(1, 6, seed=1), "twin")
    found = client.get("/accuracy").json()["classes"]
    expected = Learner.load(path).info().class_accuracy
    assert {name: each["accuracy"] for name, each in found.items()} == pytest.approx(expected)
    assert found["twin"]["taken_for"] == "one"


def test_every_unreadable_file_is_named_in_plain_words(client):
    Image.fromarray(shots("red")[0]).resize((300, 300)).save(jpeg := io.BytesIO(), "JPEG")
    scrambled = ONE[0][:60] + bytes(40) + ONE[0][100:]
    files = [jpeg.getvalue()[:900], jpeg.getvalue()[:100], scrambled, b"text", b""]
    reasons = ["cut short", "cut short", "is damaged", "known format", "is empty"]
    for readable, state in (([], "failed"), (THREE, "done")):
        job = client.teach(files + readable, "three")
        assert (job["state"], len(job["skipped"])) == (state, len(files))
        assert all(map(str.endswith, (each["reason"] for each in job["skipped"]), reasons))
