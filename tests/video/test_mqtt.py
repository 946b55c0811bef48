"""Publishing events, with a real broker on loopback."""

import json
import re
import socket
import subprocess
import sys
from collections import Counter
from contextlib import closing
from signal import SIGINT

import pytest
from helpers.cameras import PASSWORD, Broker, Camera, Home, refused
from helpers.clips import film
from helpers.commands import COMMAND
from helpers.loopback import free_port, until
from helpers.pictures import shots
from helpers.serving import write_config

from everlearn import EverlearnError
from everlearn.results import Event
from everlearn.video import mqtt
from everlearn.video.mqtt import Device, Entity, Publisher, identifier_of

CONFIG = "homeassistant/sensor/everlearn_door/config"
STATE, EVENT, AVAILABLE = (f"everlearn/door/{at}" for at in ("state", "event", "availability"))
CLASSES = ["green", "red"]
RED = Event(0, "red", 1, False)

pytestmark = pytest.mark.usefixtures("quick")


def publisher(broker, name, on=None):
    return Publisher(broker.url, Entity(name, name, Device.of(None), on), CLASSES)


@pytest.fixture
def broker(tmp_path):
    with closing(Broker(tmp_path)) as broker:
        yield broker


@pytest.fixture
def home(broker):
    with closing(Home(broker)) as home:
        yield home


@pytest.fixture
def sensor(broker):
    with closing(publisher(broker, "door")) as sensor:
        yield sensor


@pytest.mark.parametrize("killed", [False, True])
def test_from_a_camera_to_a_sensor(killed, model, broker, home, monkeypatch):
    with closing(Camera()) as camera:
        monkeypatch.setenv("EVERLEARN_SOURCE", camera.url)
        monkeypatch.setenv("EVERLEARN_MQTT", broker.url)
        words = [COMMAND, "watch", model, "--name", "door"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as watch:
            try:
                config = json.loads(home.hears(CONFIG))
                home.hears(config["state_topic"], "red")
                home.hears(config["availability_topic"], "online")
                assert json.loads(home.hears(config["json_attributes_topic"]))["label"] == "red"
                if not killed:
                    camera.state = "down"
                    home.hears(AVAILABLE, "offline")
                    camera.state = "running"
                    home.hears(AVAILABLE, "online")
                    watch.send_signal(SIGINT)
                    assert watch.wait(60) == 0
            finally:
                watch.kill()
            home.hears(AVAILABLE, "offline")
            assert PASSWORD not in watch.stdout.read().decode() + repr(home.heard)


def test_states_keep_clear_of_home_assistants_own(sensor, home):
    for label, unknown, state in (
        ("red", True, "not recognised"),
        ("unknown", False, "unknown (class)"),
        ("é" * 300, False, "é" * 255),
    ):
        sensor.publish(Event(0, label, 1, unknown))
        home.hears(STATE, state)


def test_all_is_sent_again_when_home_assistant_starts(sensor, home):
    sensor.publish(RED)
    home.hears(AVAILABLE, "online")
    for topic in (CONFIG, STATE, EVENT):
        home.hears(topic)
    home.heard.clear()
    home.client.publish("homeassistant/status", "online")
    home.hears(CONFIG)
    home.hears(STATE, "red")


def test_a_restarted_broker_gets_the_latest(sensor, broker, caplog):
    sensor.publish(RED)
    broker.close()
    until(lambda: "Lost the MQTT broker" in caplog.text)
    for number in range(100):
        sensor.publish(Event(number, str(number), 1, False))
    broker.start()
    with closing(Home(broker)) as home:
        home.hears(CONFIG)
        home.hears(STATE, "99")
        home.hears(AVAILABLE, "online")


def test_a_box_that_starts_before_its_broker_answers_and_publishes_later(
    model, broker, tmp_path, monkeypatch
):
    broker.close()
    monkeypatch.setenv("EVERLEARN_MQTT", broker.url)
    with closing(Camera()) as camera:
        sensor = {"model": str(model), "source": camera.url}
        words = [COMMAND, "watch", "--config", write_config(tmp_path / "box.toml", door=sensor)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(words, text=True, **pipes) as watch:
            try:
                assert "door" in watch.stdout.readline()
                broker.start()
                with closing(Home(broker)) as home:
                    until(lambda: "online" in list(home.heard.values()))
            finally:
                watch.kill()
            noted = watch.stderr.read()
    assert "refused. Trying again" in noted
    assert "Connected to the MQTT broker" in noted
    assert PASSWORD not in noted


def test_a_wrong_password_is_told_even_if_the_broker_comes_later(broker, caplog):
    door, url = Entity("door", "door", Device.of(None)), broker.url.replace("%2F", "")
    with pytest.raises(EverlearnError, match="Not authorized"):
        Publisher(url, door, CLASSES, patient=True)
    broker.close()
    with closing(Publisher(url, door, CLASSES, patient=True)):
        broker.start()
        until(lambda: "Not authorized. Trying again" in caplog.text)


def test_a_fault_of_encryption_is_told_even_if_the_broker_comes_later(broker, caplog):
    door, url = Entity("door", "door", Device.of(None)), broker.url.replace("mqtt", "mqtts")
    broker.close()
    with closing(Publisher(url, door, CLASSES, patient=True)):
        broker.start()
        until(lambda: caplog.text.count("Cannot use") > 1)
    assert caplog.text.count("refused") == 1


def test_a_box_waits_for_a_broker_whose_port_opens_before_it_answers(broker, caplog, monkeypatch):
    monkeypatch.setattr(mqtt, "WAIT_SECONDS", 0.2)
    broker.close()
    with socket.create_server(("127.0.0.1", broker.port)):
        sensor = Publisher(broker.url, Entity("door", "door", Device.of(None)), [], patient=True)
    with closing(sensor):
        assert "did not answer. Trying again" in caplog.text
        sensor.publish(RED)
        broker.start()
        with closing(Home(broker)) as home:
            home.hears(STATE, "red")


def test_the_will_of_a_dead_connection_cannot_come_later(sensor, broker, home):
    sensor._client.loop_stop()  # as after a power cut, which the broker has yet to notice
    with closing(publisher(broker, "door")) as again:
        again.publish(RED)
        home.hears(AVAILABLE, "online")
        sensor._client.socket().close()
        for label in "abc":
            again._client.publish("marker", label)
            home.hears("marker", label)
        assert home.heard[AVAILABLE] == "online"
    sensor._client = again._client


def test_a_broker_that_cannot_be_used_gets_one_line(broker, model, run, monkeypatch, tmp_path):
    words = model, film(tmp_path / "a.mp4", shots("red")), "--mqtt"
    start = f"mqtt://home:{PASSWORD}@127.0.0.1"
    assert "Not authorized" in refused(run, *words, f"{start}:{broker.port}")
    assert "refused" in refused(run, *words, f"{start}:{free_port()}")
    refused(run, *words, broker.url.replace("mqtt", "mqtts"))
    for url in (f"{start}:port", broker.url.replace("%2F", "/"), broker.url.replace("mqtt", "ftp")):
        assert "Give the broker as" in refused(run, *words, url)
    monkeypatch.setattr(mqtt, "WAIT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert "did not answer" in refused(run, *words, f"{start}:{mute.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "paho.mqtt.client", None)
    assert "everlearn[video]" in refused(run, *words, broker.url)


def test_each_device_is_a_sensor_of_its_own(model, broker, home, run, monkeypatch, tmp_path):
    """Their cards are copies of one, so only the boards differ."""
    clip, serial = film(tmp_path / "a.mp4", shots("red")), tmp_path / "serial"
    monkeypatch.setattr(mqtt, "DEVICE_IDS", [serial], raising=False)
    for board in ("1", "2", "1"):
        serial.write_text(board)
        assert (
            "Publishing to everlearn/model-" in run("watch", model, clip, "--mqtt", broker.url)[2]
        )
    run("watch", model, clip, "--mqtt", broker.url, "--name", "model")
    home.hears("everlearn/model/state", "red")
    assert sum(topic.endswith("/state") for topic in list(home.heard)) == 3


def test_a_second_process_cannot_take_over_a_sensor(model, broker, home, tmp_path):
    """One model on two cameras would have one default name."""
    clip = film(tmp_path / "a.mp4", shots("red"))

    def watch(name):
        words = [COMMAND, "watch", model, clip, "--mqtt", broker.url, "--name", name]
        return subprocess.run(words, capture_output=True, text=True)

    other_spelling = f"127.0.0.1:{broker.port}/"
    with mqtt.reserved(other_spelling, Entity("door", "door", Device.of(None))):
        second = watch("door")
        assert watch("gate").returncode == 0
    assert second.returncode == 1
    assert "already publishes as door" in second.stderr
    home.hears("everlearn/gate/state", "red")
    assert STATE not in home.heard
    assert watch("door").returncode == 0


def test_a_device_with_no_writable_cache_publishes(model, broker, home, run, monkeypatch, tmp_path):
    clip = film(tmp_path / "a.mp4", shots("red"))
    monkeypatch.setenv("EVERLEARN_CACHE", str(clip / "cache"))
    assert run("watch", model, clip, "--mqtt", broker.url, "--name", "door")[0] == 0
    home.hears(STATE, "red")


def test_odd_names_are_safe_in_topics_and_stay_apart(broker, home):
    names = ["a b", "a/b", "a_b", "#", "+", "门", "窗", "", "x" * 99, "x" * 100, "\udcff"]
    assert len(set(map(identifier_of, names))) == len(names)
    assert all(re.fullmatch(r"[\w-]+", identifier_of(name), re.A) for name in names)
    with closing(publisher(broker, name := "Tür/#+")):
        topic = f"homeassistant/sensor/everlearn_{identifier_of(name)}/config"
        assert json.loads(home.hears(topic))["name"] == name


def test_a_binary_sensor_has_no_state_without_its_class_and_replaces_a_plain_one(broker, home):
    with closing(publisher(broker, "door")):
        plain = home.hears(CONFIG)
    with closing(publisher(broker, "door", on="Red")) as sensor:
        home.hears(CONFIG.replace("sensor", "binary_sensor"), plain)
        home.hears(CONFIG, "")
        for label, unknown, classes, state in (
            ("red", False, CLASSES, "ON"),
            ("red", True, CLASSES, "None"),
            ("green", False, CLASSES, "OFF"),
            ("crimson", False, ["green", "crimson"], "None"),
        ):
            sensor.set_classes(classes)
            sensor.publish(Event(0, label, 1, unknown))
            home.hears(STATE, state)


def test_a_box_is_one_device_and_no_two_boxes_share_a_topic(
    model, broker, home, run, monkeypatch, tmp_path
):
    film(tmp_path / "a.mp4", shots("red"))
    each = {"model": model.name, "source": "a.mp4"}
    config = write_config(tmp_path / "box.toml", gate=each | {"on": "red"}, lamp=each)
    monkeypatch.setattr(mqtt, "DEVICE_IDS", [serial := tmp_path / "serial"])
    for board in "12":
        serial.write_text(board)
        assert run("watch", "--config", config, "--mqtt", broker.url)[0] == 0
    config.write_text(f'name = "yard"\nmqtt = "{broker.url}"\n{config.read_text()}')
    assert run("watch", "--config", config)[0] == 0
    home.hears("everlearn/gate-yard/state", "ON")
    home.hears("everlearn/lamp-yard/state", "red")
    found = [json.loads(text) for at, text in list(home.heard.items()) if "config" in at and text]
    devices = Counter(each["device"]["identifiers"][0] for each in found)
    assert (list(devices.values()), devices["everlearn_yard"]) == ([2, 2, 2], 2)
    assert len({each["state_topic"] for each in found}) == 6
    assert {each["name"] for each in found} == {"gate", "lamp"}
