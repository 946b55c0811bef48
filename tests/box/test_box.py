"""Several sensors in one process."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from helpers.cameras import PASSWORD, Camera
from helpers.clips import GREEN, RED, VISIT, film
from helpers.loopback import free_port, until
from helpers.serving import ONE, serving_box, write_config

from everlearn import Learner
from everlearn.box.box import Box
from everlearn.box.config import ConfigFile
from everlearn.cli.watch import _followed
from everlearn.core.load_options import LoadOptions
from everlearn.core.loaded_model import LoadedModel
from everlearn.results import Prediction
from everlearn.runtime.memory import ShortOfMemory
from everlearn.video.debouncing import Debouncer
from everlearn.video.frames import Frame

pytestmark = pytest.mark.usefixtures("quick")


def lines_of(said):
    return list(map(json.loads, said.splitlines()))


def test_each_sensor_has_the_events_that_it_would_have_alone(model, run, tmp_path):
    clip = film(tmp_path / "a.mp4", [np.hstack([GREEN, frame]) for frame in VISIT])
    regions = {"left": "0,0,0.5,1", "right": "0.5,0,1,1"}
    each = {"model": model.name, "source": clip.name}
    config = write_config(tmp_path / "a", **{at: each | {"region": regions[at]} for at in regions})
    status, said, _ = run("watch", "--config", config, "--json")
    assert (status, len(together := lines_of(said))) == (0, 4)
    for name, region in regions.items():
        alone = lines_of(run("watch", model, clip, "--region", region, "--json")[1])
        assert [at for at in together if at["sensor"] == name] == [
            at | {"sensor": name} for at in alone
        ]
    assert "right: green" in run("watch", "--config", config)[1]


def test_an_answer_must_last_as_long_as_is_set(model, run, tmp_path):
    clip = film(tmp_path / "a.mp4", [*VISIT, *[GREEN] * 25])
    learner = Learner.load(model)
    for hold, expected in ((1.4, [0, 1.5, 3, 4.5]), (2, [0, 4.5]), (3, [0])):
        said = run("watch", model, clip, "--hold", hold, "--json")[1]
        assert [at["time"] for at in lines_of(said)] == expected
        assert [event.time for event in learner.watch(clip, hold=hold)] == expected


def test_a_damaged_clip_ends_only_its_own_sensor(model, run, tmp_path):
    film(tmp_path / "a.mp4", [RED] * 5)
    (tmp_path / "b.mp4").write_bytes(b"damaged")
    sensors = {name: {"model": model.name, "source": f"{name}.mp4"} for name in "ab"}
    status, said, noted = run(
        "watch", "--config", write_config(tmp_path / "c", **sensors), "--json"
    )
    assert {at["sensor"]: at["label"] for at in lines_of(said)} == {"a": "red", "b": None}
    assert (status, "b.mp4" in noted) == (1, True)


def test_models_share_a_backbone_whatever_their_regions(model, backbone, photos, tmp_path):
    Learner(backbone, region=(0, 0, 0.5, 1)).learn(photos / "second", save_to=tmp_path / "b")
    Learner(backbone, size=16).learn(photos / "second", save_to=tmp_path / "c")
    models = {"a": model.name, "b": "b", "c": "c", "d": "./b"}
    sensors = {name: {"model": path, "source": 0} for name, path in models.items()}
    options, settings = (
        LoadOptions(),
        ConfigFile(write_config(tmp_path / "box", **sensors)).settings(),
    )
    a, b, c, d = Box(settings, lambda path: _followed(path, options)).sensors
    assert a.model.method.classifier.encoder is b.model.method.classifier.encoder
    assert (c.model.backbone is a.model.backbone, d.file is b.file) == (False, True)


def test_a_dead_camera_and_a_long_task_hold_up_no_other_sensor(model, backbone, gate, tmp_path):
    for name in ("busy", "free", "dead"):
        shutil.copy(model, tmp_path / f"{name}.safetensors")
    with closing(Camera("rtsp")) as camera, closing(Camera()) as late:
        late.state = "down"
        shared, never = {"source": camera.url}, f"http://a:{PASSWORD}@127.0.0.1:{free_port()}/"
        sensors = {"dead": {"source": never}, "busy": shared, "free": shared}
        sensors["late"] = {"source": late.url, "model": "free.safetensors"}
        with serving_box(write_config(tmp_path / "box.toml", **sensors), backbone) as client:
            started = client.post(
                "/learn?sensor=busy", files=[("images", ONE[0])], data={"label": "one"}
            )
            until(lambda: client.get("/health").json()["learning"])
            for camera.colour in ("green", "red"):
                client.says(camera.colour, "busy")
                client.says(camera.colour, "free")
            assert len(camera.clients) == 1
            assert "refused" in until(lambda: client.sensor("dead")["answer"])["error"]
            late.state = "running"
            client.says("red", "late")
            gate.set()
            assert client.ended(started, sensor="busy")["state"] == "done"
            routes = client.get("/openapi.json").json()["paths"]
            for route in [*routes, "/openapi.json"]:
                for params in ({}, {"sensor": "dead"}):
                    assert PASSWORD not in client.get(route, params=params).text
    assert Learner.load(tmp_path / "busy.safetensors").classes == ["green", "red", "one"]
    assert Learner.load(tmp_path / "free.safetensors").classes == ["green", "red"]


def test_a_served_clip_plays_again_and_again_on_one_clock(model, backbone, tmp_path):
    film(tmp_path / "a.mp4", [RED] * 8 + [GREEN] * 8)
    config = write_config(tmp_path / "box.toml", a={"model": model.name, "source": "a.mp4"})
    with serving_box(config, backbone) as client:
        sights = []
        client.box.sensors[0].observers.append(sights.append)
        until(lambda: sum(bool(each.event) for each in list(sights)) >= 4)
    times = [each.frame.time for each in sights]
    assert times == sorted(times)


def test_a_fault_in_answering_is_told_and_passes(model, backbone, monkeypatch, tmp_path):
    film(tmp_path / "a.mp4", [RED] * 8)
    config = write_config(tmp_path / "box.toml", a={"model": model.name, "source": "a.mp4"})
    with serving_box(config, backbone) as client:
        client.says("red")
        with monkeypatch.context() as faulty:
            faulty.setattr("everlearn.video.classifying.thumbnail", None)
            assert "TypeError" in until(lambda: client.sensor()["answer"]["error"])
        client.says("red")


@pytest.mark.parametrize("error", [ShortOfMemory("No room."), ValueError(PASSWORD)])
def test_no_fault_in_the_backbone_ends_a_cameras_thread(model, backbone, monkeypatch, error):
    def fail(*_):
        raise error

    with closing(Camera()) as camera:
        each = {"model": model.name, "source": camera.url}
        with serving_box(write_config(model.with_name("box"), a=each, b=each), backbone) as client:
            until(lambda: client.sensor("a")["to_review"])
            with monkeypatch.context() as faulty:
                faulty.setattr(LoadedModel, "tokens", fail)
                client.box.sensors[0].observers[0].__self__._seen[0].features = None
                camera.colour = "green"
                until(lambda: all(client.sensor(name)["answer"]["error"] for name in "ab"))
            for name in "ab":
                client.says("green", name)


def test_a_rename_is_not_held_back_and_leaves_among_with_the_model_that_it_had(model, backbone):
    film(model.with_name("a.mp4"), [RED] * 8)
    each = {"model": model.name, "source": "a.mp4"}
    sensors = {"held": each | {"hold": 600}, "among": each | {"among": ["red"]}}
    with serving_box(write_config(model.with_name("box"), **sensors), backbone) as client:
        client.says("red", "held")
        client.says("red", "among")
        client.post("/rename?sensor=held", json={"old": "red", "new": "rose"})
        client.says("rose", "held")
        assert "no class 'red'" in until(lambda: client.sensor("among")["problem"])
        client.says("red", "among")


def test_a_held_answer_that_is_gone_does_not_stand_while_others_take_turns():
    debouncer, labels = Debouncer(hold=10), ["a", *(["b"] * 30 + ["c"] * 20) * 3]
    events = [
        debouncer.update(Frame(at / 10, None), Prediction(None, label, 1))
        for at, label in enumerate(labels)
    ]
    assert [(at, each.label) for at, each in enumerate(events) if each] == [(0, "a"), (101, "b")]
