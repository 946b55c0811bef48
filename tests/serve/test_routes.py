"""The service, called over loopback as a camera process would."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from helpers.commands import COMMAND
from helpers.loopback import until
from helpers.marks import needs_torch
from helpers.paths import ROOT
from helpers.pictures import tinted
from helpers.serving import Client, form, pictures, serving
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from everlearn import EverlearnError, Learner
from everlearn.core.loaded_model import LoadedModel
from everlearn.runtime.files import locked
from everlearn.serve import connections, guard, jobs, served
from everlearn.serve.predicting import PredictionBatcher, Question

ONE, TWO, THREE = pictures(1), pictures(2), pictures(4)
TOKEN = "0123456789abcdef"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shop.safetensors"


@pytest.fixture
def client(path, backbone, monkeypatch):
    """Of a server that began with no model, and was taught "one" and "two"."""
    monkeypatch.setattr(served, "PATIENCE", 0.05)
    with serving(path, backbone) as client:
        assert (client.predict(ONE).status_code, client.classes()) == (409, [])
        assert client.teach(ONE + TWO, ["one"] * 3 + ["two"] * 3)["state"] == "done"
        yield client


@pytest.fixture
def gate(client, monkeypatch):
    """Holds each task at its first step until it is set."""
    gate, learn = threading.Event(), jobs.learn_task

    def held(*given, progress, **options):
        return learn(*given, progress=lambda *step: (progress(*step), gate.wait()), **options)

    monkeypatch.setattr(jobs, "learn_task", held)
    yield gate
    gate.set()


def uploads(path):
    return [file for file in path.parent.glob(".*.uploads/*/*") if file.name.isdigit()]


def test_it_answers_as_the_saved_model_does(client, path):
    files = [*pictures(2, 2, seed=5), b"broken", *THREE]
    expected = [vars(each) for each in Learner.load(path).predict(files)]
    for attention in (False, True):
        found = client.predict(files, attention=attention).json()["predictions"]
        looks = [each.pop("attention") for each in found]
        assert found == [
            each | {"path": f"{at}.png", "score": pytest.approx(each["score"], abs=1e-4)}
            for at, each in enumerate(expected)
        ]
    assert (np.shape(looks[0]["patches"]), np.max(looks[0]["patches"])) == ((4, 4), 1)
    assert looks[0]["box"] == [0, 0, 1, 1]


def test_renaming_forgetting_and_undoing_reach_the_file(client, path):
    known = client.post("/rename", json={"old": "one", "new": "../é"}).json()
    assert (known["images"], known["undo"]) == ({"../é": 3, "two": 3}, "renaming one to ../é")
    assert client.post("/forget", json={"classes": ["two"]}).json()["classes"] == ["../é"]
    assert client.post("/undo").json()["classes"] == Learner.load(path).classes == ["../é", "two"]
    assert client.post("/undo").status_code == 409
    assert client.post("/forget", json={"classes": ["tow"]}).json()["detail"].endswith("'two'?")


def test_the_old_model_answers_until_the_new_one_is_saved(client, gate, path):
    started = client.start([*THREE, b"broken"], "three")
    until(lambda: client.get("/jobs").json()[-1]["activity"] == "checking images")
    assert (started.status_code, len(uploads(path))) == (202, 4)
    health = {"class_count": 2, "learning": True, "problem": None}
    assert client.get("/health").json() == health | {"version": Learner.load(path).version}
    assert "three" not in client.labels(THREE)
    assert client.post("/undo").status_code == 409
    gate.set()
    assert client.ended(started)["report"]["skipped"][0]["path"] == "3.png"
    assert (client.labels(THREE), uploads(path)) == (["three"] * 3, [])


def test_jobs_are_bounded_and_can_be_cancelled(client, gate, path, monkeypatch):
    before = path.read_bytes()
    *started, refused = (client.start(THREE, "three") for _ in range(jobs.MOST_WAITING + 1))
    assert refused.status_code == 429
    for each in reversed(started):
        client.delete(f"/jobs/{each.json()['id']}")
    gate.set()
    assert {client.ended(each)["state"] for each in started} == {"cancelled"}
    assert (path.read_bytes(), uploads(path)) == (before, [])
    monkeypatch.setattr(jobs, "MOST_REMEMBERED", 3)
    failed = client.teach([b"broken"], "none")
    assert (failed["state"], "; 0.png: not an image" in failed["error"]) == ("failed", True)
    assert (len(client.get("/jobs").json()), uploads(path)) == (3, [])


def test_the_command_lines_changes_are_picked_up_and_built_on(client, run, path, cps_model):
    with locked(path):
        started = client.start(THREE, "three")
        assert run("rename", path, "one", "uno")[0] == 0
        assert client.labels(ONE[:1]) == ["uno"]
    assert client.ended(started)["state"] == "done"
    assert client.classes() == ["uno", "two", "three"]
    path.write_bytes(damaged := path.read_bytes()[:-1])
    assert "damaged" in client.get("/health").json()["problem"]
    assert (client.labels(ONE[:1]), client.post("/undo").status_code) == (["uno"], 409)
    assert path.read_bytes() == damaged
    cps_model.replace(path)  # of another method
    assert (client.classes(), client.get("/health").json()["problem"]) == (["green", "red"], None)


def test_a_job_does_not_write_over_a_model_that_was_copied_in_meanwhile(client, gate, path, model):
    started = client.start(THREE, "three")
    until(lambda: client.get("/jobs").json()[-1]["activity"] == "checking images")
    model.replace(path)  # with no lock, as `mv` does
    assert client.classes() == ["green", "red"]  # so another thread has read the new file
    gate.set()
    assert "Another writer" in str(client.ended(started)["error"])
    assert client.classes() == Learner.load(path).classes == ["green", "red"]


def test_changes_from_several_threads_are_all_kept_while_others_read(model, monkeypatch):
    monkeypatch.setattr(served, "PATIENCE", 60)
    shared = served.Served(model, Learner.load(model)._loaded, None)

    def lengthen(loaded):
        return loaded.changed_to(loaded.model.renamed(name := loaded.classes[0], f"{name}+"))

    with ThreadPoolExecutor(4) as pool:
        changes = [pool.submit(shared.change, lengthen) for _ in range(20)]
        lengths = []
        while not all(each.done() for each in changes):
            lengths.append(len(shared.current().classes[0]))
    assert [each.exception() for each in changes] == [None] * 20
    assert lengths == sorted(lengths)
    assert shared.current().classes == Learner.load(model).classes == ["green" + "+" * 20, "red"]


def test_a_second_server_predicts_and_leaves_the_firsts_uploads(client, gate, path, backbone):
    client.start(THREE, "three")
    with serving(path, backbone) as second:
        assert (second.labels(ONE[:1]), second.start(ONE, "x").status_code) == (["one"], 409)
    assert len(uploads(path)) == 3


def test_merged_patches_have_no_attention_to_show(path, backbone):
    with serving(path, backbone, method="coda-tome", settings={"training.epochs": 1}) as client:
        client.teach(ONE + TWO, list("aaabbb"))
        [found] = client.predict(ONE[:1], attention=True).json()["predictions"]
    [expected] = Learner.load(path).predict(ONE[:1])
    assert (found["label"], found["attention"]) == (expected.label, None)
    assert found["score"] == pytest.approx(expected.score, abs=1e-4)


def test_other_sites_cannot_drive_it(client):
    port = client.base_url.port
    for header, value, status in [
        ("Host", f"localhost:{port}", 200),
        ("Host", f"[::1]:{port}", 200),
        ("Origin", f"http://127.0.0.1:{port}", 200),
        ("Host", f"shop.example:{port}", 403),
        ("Host", "127.0.0.1.shop.example", 403),
        ("Host", "shop.example@127.0.0.1", 403),
        ("Origin", "http://shop.example", 403),
        ("Origin", f"http://127.0.0.1:{port + 1}", 403),
        ("Origin", "null", 403),
    ]:
        answer = client.post("/predict", files=form(ONE[:1]), headers={header: value})
        assert (value, answer.status_code) == (value, status)
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]


def test_with_a_token_only_the_page_itself_is_open(path, backbone):
    with serving(path, backbone, TOKEN) as client:
        right = {"Authorization": f"Bearer {TOKEN}", "Host": "camera.example"}
        described = client.get("/openapi.json", headers=right).json()["paths"]
        assert len(described) == 12
        for route, methods in described.items():
            for method in methods:
                for wrong in (b"", b"Bearer", b"Bearer \xe9", f"Basic {TOKEN}".encode()):
                    headers = {"Authorization": wrong}
                    assert client.request(method, route, headers=headers).status_code == 401
        assert client.get("/").status_code == client.get("/main.js").status_code == 200


def test_wrong_and_oversized_requests_get_a_reason(client, monkeypatch):
    Image.new("1", (15000, 15000)).save(vast := io.BytesIO(), "PNG")
    monkeypatch.setitem(guard.LIMITS, "/learn", guard.Limit(10**6, 2))
    multipart = {"Content-Type": "multipart/form-data; boundary=b"}
    start = b'--b\r\nContent-Disposition: form-data; name="images"; filename="a"\r\n\r\n'
    for status, answer in [
        (422, client.predict([b"broken"])),
        (422, client.post("/predict", data={"images": "/etc/hostname"})),
        (422, client.start(ONE, ["a", "b"])),
        (422, client.start(ONE, " ")),
        (422, client.post("/rename", content=b"{")),
        (422, client.post("/forget", json={"classes": []})),
        (400, client.post("/predict", content=b"nonsense", headers=multipart)),
        (404, client.get("/jobs/none")),
        (404, client.get("/%2e%2e/routes.py")),
        (413, client.predict(ONE * 6)),
        (413, client.predict([vast.getvalue()])),
        (413, client.start([vast.getvalue()], "vast")),
        (413, client.start([bytes(10**6)], "large")),
        (413, client.post("/learn", content=iter([start, bytes(10**6)]), headers=multipart)),
    ]:
        assert (answer.status_code, type(answer.json()["detail"])) == (status, str), answer.text
    assert client.classes() == ["one", "two"]


def test_a_stalled_upload_holds_its_place_only_so_long(client, monkeypatch):
    monkeypatch.setitem(guard.LIMITS, "/predict", guard.Limit(10**6, 1))
    monkeypatch.setattr(guard, "SILENCE_SECONDS", 2)
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled:
        stalled.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            b"Expect: 100-continue\r\nContent-Type: multipart/form-data; boundary=b\r\n\r\n"
        )
        assert b" 100 " in stalled.recv(999)
        assert client.predict(ONE).status_code == 429
        assert b" 408 " in stalled.recv(999)
    assert until(lambda: client.predict(ONE).status_code == 200)


@pytest.mark.parametrize(
    ("words", "advice"), [(["--host", "0.0.0.0"], "EVERLEARN_TOKEN"), (["--token", "short"], "16")]
)
def test_it_is_never_open_to_others_without_a_good_token(run, path, words, advice, monkeypatch):
    monkeypatch.delenv("EVERLEARN_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", None)
    status, _, noted = run("serve", path, *words)
    assert (status, advice in noted) == (2, True)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_accepted_tasks_are_finished_in_order_after_a_restart(path, backbone, ending):
    words = [COMMAND, "serve", path, "--backbone", backbone, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with locked(path), subprocess.Popen(words, **pipes) as server:
        try:
            address = server.stdout.readline().split()[-1]
            with Client(base_url=address, trust_env=False, timeout=60) as client:
                lessons = {"unwanted": ONE, "one": ONE, "two": TWO, "three": THREE}
                started = [client.start(files, name, id=name) for name, files in lessons.items()]
                client.delete("/jobs/unwanted")
        finally:
            server.send_signal(getattr(signal, ending))
        noted = server.communicate()[1]
    assert ("3 task(s) will be finished" in noted) == (ending == "SIGTERM")
    with serving(path, backbone) as client:
        assert [client.ended(each)["state"] for each in started[1:]] == ["done"] * 3
        assert (client.classes(), uploads(path)) == (["one", "two", "three"], [])


@needs_torch
def test_a_task_that_was_saved_just_before_a_crash_is_not_learned_again(
    path, backbone, monkeypatch
):
    options = {"method": "ranpac", "settings": {"head.width": 50}}  # which counts a photo each time
    with monkeypatch.context() as crash, serving(path, backbone, **options) as client:
        crash.setattr(jobs.SpooledTask, "remove", lambda _: None)
        job = client.ended(started := client.start(ONE + TWO, list("aaabbb")))
    with serving(path, backbone) as client:
        assert client.ended(started)["report"] == job["report"]
        assert (client.get("/classes").json()["images"], uploads(path)) == ({"a": 3, "b": 3}, [])


def test_a_task_that_keeps_killing_the_server_is_given_up(path, backbone, monkeypatch):
    def killed(*_, **__):
        raise SystemExit

    with monkeypatch.context() as crash:
        crash.setattr(jobs, "learn_task", killed)
        for attempt in range(jobs.MOST_CRASHES):
            with serving(path, backbone) as client:
                started = started if attempt else client.start(ONE, "one")  # noqa: F821
                until(lambda client=client: client.get("/jobs").json()[0]["activity"])
    with serving(path, backbone) as client:
        assert "cut off 3 times" in client.ended(started)["error"]
        assert uploads(path) == []


def test_a_task_sent_twice_is_one_and_a_cancel_may_overtake_its_upload(client):
    first = client.ended(client.start(THREE, "three", id="mine"))
    assert (first["id"], first["labels"]) == ("mine", {"three": 3})
    assert client.start(THREE, "three", id="mine").json() == first
    assert client.start(ONE, "three", id="mine").status_code == 409
    assert client.delete("/jobs/late").status_code == 404
    assert client.ended(client.start(ONE, "late", id="late"))["state"] == "cancelled"
    assert client.classes() == ["one", "two", "three"]


def test_a_task_follows_a_rename_and_a_twin_is_refused_at_once(client):
    seen = client.get("/health").json()["version"]
    client.post("/rename", json={"old": "one", "new": "uno"})
    job = client.ended(client.start(THREE, "one", version=seen))
    known = client.get("/classes").json()
    assert (known["images"], known["version"]) == ({"uno": 6, "two": 3}, job["version"])
    assert client.start(THREE, "UNO").status_code == 409


def test_a_second_server_takes_up_the_tasks_of_the_first_when_that_stops(path, backbone):
    with ExitStack() as first, ExitStack() as held:
        held.enter_context(locked(path))
        first.enter_context(serving(path, backbone)).start(ONE, "one")
        with serving(path, backbone) as second:
            first.close()
            held.close()
            until(lambda: second.classes() == ["one"])


def test_a_change_for_a_stale_version_is_refused(client):
    seen = client.get("/classes").json()["version"]
    client.teach(THREE + ONE[:1] + pictures(1, 1, seed=4), ["three"] * 3 + ["one"] * 2)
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


def test_a_raw_body_is_predicted_with_top_among_and_region(client, path):
    wide = Image.new("RGB", (64, 32))
    for left, file in ((0, ONE[0]), (32, TWO[0])):
        wide.paste(Image.open(io.BytesIO(file)), (left, 0))
    wide.save(body := io.BytesIO(), "PNG")
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}

    def top(**params):
        answer = client.post("/predict", content=body.getvalue(), params=params, headers=as_curl)
        return [each["label"] for each in answer.json()["predictions"][0]["top"]]

    for attention in (False, True):
        assert top(top=2, region="0,0,0.5,1", attention=attention) == ["one", "two"]
        assert top(top=2, region="0.5,0,1,1", attention=attention) == ["two", "one"]
        assert top(top=2, region="0.5,0,1,1", among=["one"], attention=attention) == ["one"]
    for wrong in ({"top": 0}, {"region": "1,2"}):
        assert client.post("/predict", content=ONE[0], params=wrong).status_code == 422
    assert client.post("/predict").status_code == 422


def test_requests_that_wait_together_each_get_their_own_answer_or_refusal(model):
    shared = served.Served(model, Learner.load(model)._loaded, None)
    batcher, question, busy = (
        PredictionBatcher(shared),
        Question(None, None, None, False),
        threading.Event(),
    )
    Image.new("1", (15000, 15000)).save(vast := io.BytesIO(), "PNG")
    batcher._worker.submit(busy.wait)
    files = [ONE[0], vast.getvalue(), b"broken", TWO[0]]
    futures = [batcher.submit([(f"{at}", data)], question) for at, data in enumerate(files)]
    busy.set()
    assert futures.pop(1).exception().status_code == 413
    found = [each.result().predictions[0] for each in futures]
    expected = Learner.load(model).predict([ONE[0], b"broken", TWO[0]])
    assert [(at.path, at.score) for at in found] == list(
        zip("023", [at.score for at in expected], strict=True)
    )


def test_names_that_are_known_near_new_or_invisible(client):
    client.teach(THREE + pictures(1, seed=1), ["Screw 1-12"] * 3 + ["Cucumber"] * 3)

    def spelling(name):
        found = client.get("/spelling", params={"name": name}).json()
        return found["same"], found["near"]

    assert spelling("cucumber ") == ("Cucumber", [])
    assert spelling("Cucumbr") == (None, ["Cucumber"])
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


def test_connections_that_say_nothing_keep_nobody_out_and_are_closed(client, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 3)
    with ExitStack() as stack:
        place = ("127.0.0.1", client.base_url.port)
        silent = [stack.enter_context(socket.create_connection(place, 30)) for _ in range(300)]
        silent[-1].sendall(b"GET /health HTTP/1.1\r\n")
        with Client(base_url=client.base_url, trust_env=False) as another:
            assert another.get("/health").status_code == 200
        assert {each.recv(1) for each in silent} == {b""}


def test_sixteen_clients_get_their_own_answers_throughout_a_job(backbone, tmp_path):
    for number in range(4):
        (tmp_path / f"{number}").mkdir()
        for at, pixels in enumerate(tinted([number], 8, spread=45)[0]):
            Image.fromarray(pixels).save(tmp_path / f"{number}" / f"{at}.png")
    script = ROOT / "benchmarks" / "load.py"
    options = ["--rounds", "1", "--idle", "0.2", "--backbone", backbone]
    idle, learning = map(
        json.loads,
        subprocess.check_output([sys.executable, script, tmp_path, *options]).splitlines(),
    )
    assert (idle["wrong"], learning["wrong"], learning["job"]) == (0, 0, "done")
    assert min(learning["old"], learning["new"]) >= 16


def test_a_reload_that_failed_is_tried_again(client, path, run, monkeypatch):
    def fail(*_, **__):
        raise EverlearnError("Out of memory.")

    with monkeypatch.context() as faulty:
        faulty.setattr(LoadedModel, "reread", fail)
        run("forget", path, "one")
        assert client.classes() == ["one", "two"]
    monkeypatch.setattr(served, "RETRY_SECONDS", 0)
    assert client.classes() == ["two"]


def test_a_server_learns_once_the_one_before_it_has_gone(path, backbone):
    with ExitStack() as first:
        first.enter_context(serving(path, backbone))
        with serving(path, backbone) as second:
            first.close()
            assert second.teach(ONE, "one")["state"] == "done"
