"""Tasks that are learned in the background, and that outlive the server."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers.commands import COMMAND
from helpers.loopback import until
from helpers.marks import (
    needs_torch,
    on_posix,
)
from helpers.paths import ROOT
from helpers.pictures import tinted
from helpers.serving import ONE, THREE, TWO, Client, serving, uploads
from PIL import Image

from everlearn import Learner
from everlearn.core import learn as learning
from everlearn.runtime.files import locked
from everlearn.serve import jobs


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


def test_a_second_server_predicts_and_leaves_the_firsts_uploads(client, gate, path, backbone):
    client.start(THREE, "three")
    with serving(path, backbone) as second:
        assert (second.labels(ONE[:1]), second.start(ONE, "x").status_code) == (["one"], 409)
    assert len(uploads(path)) == 3


@on_posix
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
        crash.setattr(learning, "learn_task", killed)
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


def test_a_server_learns_once_the_one_before_it_has_gone(path, backbone):
    with ExitStack() as first:
        first.enter_context(serving(path, backbone))
        with serving(path, backbone) as second:
            first.close()
            assert second.teach(ONE, "one")["state"] == "done"
