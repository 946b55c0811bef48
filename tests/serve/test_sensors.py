"""A box's sensors in the service: their pictures, regions and inboxes."""

import io
import json
import subprocess
from contextlib import closing

import numpy as np
import pytest
from helpers.cameras import PASSWORD, Broker, Camera, Home
from helpers.commands import COMMAND
from helpers.loopback import until
from helpers.serving import ONE, Client, serving, serving_box, write_config
from PIL import Image

from everlearn import Learner
from everlearn.box.config import BoxSettings, ConfigFile, SensorSettings
from everlearn.serve import inbox
from everlearn.video import debouncing

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def camera():
    with closing(Camera()) as camera:
        yield camera


@pytest.fixture
def client(model, backbone, camera, monkeypatch):
    """Of a box whose one sensor knows green and red, and sees red."""
    monkeypatch.setattr(inbox, "MOST_CANDIDATES", 1)
    monkeypatch.setattr(debouncing, "UNKNOWN_SLOWDOWN", 1)
    with serving_box(BoxSettings([SensorSettings("door", model, camera.url)]), backbone) as client:
        until(lambda: client.sensor()["to_review"])
        yield client


def show(client, camera, *colours):
    """Each for long enough to be an event, with its picture in the inbox."""
    for colour in colours:
        before = set(ids_in(client.get("/review").json()))
        camera.colour = colour
        until(lambda before=before: set(ids_in(client.get("/review").json())) - before)


def ids_in(groups):
    return [picture["id"] for group in groups for picture in group["pictures"]]


def teach(client, pictures, label, **more):
    return client.post("/teach", json={"pictures": pictures, "label": label, **more})


def test_from_no_model_to_a_sensor_in_home_assistant(backbone, camera, path, tmp_path):
    with closing(Broker(tmp_path)) as broker, closing(Home(broker)) as home:
        words = [COMMAND, "serve", path, "--backbone", backbone, "--port", "0", "--name", "door"]
        words += ["--camera", camera.url, "--mqtt", broker.url, "--on", "open"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(words, **pipes) as server:
            try:
                address = server.stdout.readline().split()[-1]
                with Client(base_url=address, trust_env=False, timeout=60) as client:
                    until(lambda: client.sensor()["has_picture"])
                    home.hears("everlearn/door/availability", "offline")
                    client.post("/region", json={"region": [0, 0, 0.5, 1]})
                    for camera.colour, label in (("red", "shut"), ("green", "open")):
                        sent = camera.sent
                        until(lambda sent=sent: camera.sent > sent + 25)
                        taken = {}
                        while len(taken) < 6:
                            id = client.post("/pictures").json()["id"]
                            # Repeats would push the first ones out of the inbox.
                            if taken.setdefault(client.get(f"/pictures/{id}").content, id) != id:
                                client.post("/dismiss", json={"pictures": [id]})
                        client.ended(teach(client, list(taken.values()), label))
                    home.hears("everlearn/door/state", "ON")
                    camera.colour = "red"
                    home.hears("everlearn/door/state", "OFF")
                    client.post("/rename", json={"old": "open", "new": "ajar"})
                    home.hears("everlearn/door/state", "None")
                    assert "'open'" in client.sensor()["problem"]
            finally:
                server.terminate()
            assert PASSWORD not in "".join(server.communicate())
    info = Learner.load(path).info()
    assert (info.region, info.images) == ((0, 0, 0.5, 1), {"shut": 6, "ajar": 6})


def test_the_inbox_groups_events_with_the_unknown_first_and_one_call_names_a_group(
    client, camera, gate, model
):
    show(client, camera, "blue", "green", "blue", "red", "blue")
    groups = client.get("/review").json()
    assert (groups[0]["unknown"], groups[0]["recurring"], len(groups[0]["pictures"])) == (1, 1, 3)
    assert {at["top"][0]["label"] for at in groups[1:]} == {"green", "red"}
    assert (scores := [at["top"][0]["score"] for at in groups[1:]]) == sorted(scores)
    assert (client.sensor()["to_review"], client.sensor()["recurring"]) == (6, 3)

    stray, *rest = ids_in(groups[:1])
    cancelled = teach(client, rest, "blue")
    assert not set(rest) & set(ids_in(client.get("/review").json()))
    assert teach(client, rest, "navy").status_code == 409
    assert all(at == model or not at.stat().st_size for at in model.parent.rglob("*"))
    client.delete(f"/jobs/{cancelled.json()['id']}")
    gate.set()
    assert client.ended(cancelled)["state"] == "cancelled"

    job = client.ended(teach(client, rest, "blue", id="mine"))
    assert (job["report"]["images"], teach(client, rest, "blue", id="mine").json()) == (2, job)
    assert teach(client, [stray], "blue", id="mine").status_code == 409
    assert client.get(f"/pictures/{rest[0]}").status_code == 404
    [group] = [at for at in client.get("/review").json() if stray in ids_in([at])]
    assert group["top"][0]["label"] == "blue"
    client.post("/dismiss", json={"pictures": [stray]})
    assert stray not in ids_in(client.get("/review").json())


def test_a_full_inbox_keeps_what_is_rare(client, camera):
    show(client, camera, "blue")
    [rare] = ids_in(client.get("/review").json()[:1])
    box = client.box.sensors[0].observers[0].__self__
    box._most_bytes = most = 4.5 * box._seen[0].nbytes
    show(client, camera, *["green", "red"] * 3)
    assert rare in (ids := ids_in(client.get("/review").json()))
    assert (len(ids), sum(each.nbytes for each in box._seen) <= most) == (4, True)


def test_a_dead_camera_has_no_picture(client, camera):
    live = Image.open(io.BytesIO(client.get("/picture").content))
    assert (live.size, np.mean(live, axis=(0, 1)).argmax()) == ((48, 40), 0)
    camera.state = "down"
    until(lambda: not client.sensor()["has_picture"])
    assert (client.get("/picture").status_code, client.post("/pictures").status_code) == (409, 409)


def test_without_a_config_the_region_is_the_models_own(client, model, run, tmp_path):
    old = ids_in(client.get("/review").json())
    for _ in range(2):
        assert client.post("/region", json={"region": [0, 0, 0.5, 0.5]}).status_code == 200
    assert client.get(f"/pictures/{old[0]}").status_code == 404
    taken = client.get(f"/pictures/{client.post('/pictures').json()['id']}")
    assert Image.open(io.BytesIO(taken.content)).size == (24, 20)
    info = json.loads(run("info", model, "--json")[1])
    assert (info["region"], info["history"][0]["changes"][0]["kind"]) == (
        [0, 0, 0.5, 0.5],
        "region",
    )
    run("merge", tmp_path / "merged", model)
    assert "moved the region" not in run("info", tmp_path / "merged", "--json")[1]
    assert client.post("/region", json={"region": [0, 0, 2, 2]}).status_code == 422
    client.post("/undo")
    assert client.sensor()["region"] is None


def test_a_region_from_the_command_line_is_not_moved_in_vain(model, backbone, camera):
    sensor = SensorSettings("door", model, camera.url, region=(0, 0, 0.5, 1))
    with serving_box(BoxSettings([sensor]), backbone) as client:
        assert "--region" in client.post("/region", json={"region": [0, 0, 1, 1]}).text


def test_each_sensor_of_a_config_keeps_its_region_there(model, backbone, camera, tmp_path):
    each = {"model": model.name, "source": camera.url}
    config, before = write_config(tmp_path / "box.toml", a=each, b=each), model.read_bytes()
    with serving_box(config, backbone) as client:
        client.post("/region?sensor=b", json={"region": [0.5, 0, 1, 1 / 3]})
        assert [client.sensor(name)["region"] for name in "ab"] == [None, [0.5, 0, 1, 0.3333]]
        found = client.predict(ONE, sensor="b", attention=True).json()["predictions"][0]
        assert found["attention"]["box"][0] == 0.5
        assert (client.post("/undo").status_code, client.post("/undo?sensor=c").status_code) == (
            422,
            404,
        )
    assert [at.region for at in ConfigFile(config).settings().sensors] == [
        None,
        (0.5, 0, 1, 0.3333),
    ]
    assert model.read_bytes() == before


def test_a_server_without_a_camera_says_so(path, backbone):
    with serving(path, backbone) as client:
        assert (client.get("/sensors").json(), client.get("/review").status_code) == ([], 404)
