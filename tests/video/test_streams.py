"""Live cameras and MQTT, with real servers on loopback."""

import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from signal import SIGINT

import pytest
from helpers.cameras import PASSWORD, Broker, Camera, refused, watched
from helpers.clips import ffmpeg, film
from helpers.commands import COMMAND
from helpers.loopback import free_port, until
from helpers.pictures import shots
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from everlearn import EverlearnError, Learner
from everlearn.names import without_secrets
from everlearn.results import Event
from everlearn.video import cameras, mqtt, sources, watching
from everlearn.video.frames import frame_pixels
from everlearn.video.mqtt import Sensor, identifier_of

CONFIG = "homeassistant/sensor/everlearn_door/config"
STATE, EVENT, AVAILABLE = (f"everlearn/door/{at}" for at in ("state", "event", "availability"))
RED = Event(0, "red", 1, False)


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    """With short waits, and no password in any log."""
    for name, seconds in {
        "GRACE_SECONDS": 0.3,
        "FIRST_RETRY_SECONDS": 0.05,
        "LONGEST_RETRY_SECONDS": 0.2,
    }.items():
        monkeypatch.setattr(cameras, name, seconds)
    monkeypatch.setenv("no_proxy", "*")
    caplog.set_level(logging.DEBUG)
    yield
    assert not any(PASSWORD in each.getMessage() for each in caplog.get_records("call"))


@pytest.fixture(params=["http", "rtsp"])
def camera(request):
    with closing(Camera(request.param)) as camera:
        yield camera


def test_a_dropped_stream_is_told_and_rejoined(camera, model, monkeypatch, caplog):
    with watched(model, camera.url, monkeypatch) as comes:
        comes("red")
        camera.colour = "green"
        comes("green")
        camera.state = "down"
        assert comes(None).error
        until(lambda: caplog.text.count("in 0.2 s") > 1)
        assert "in 0.05 s" in caplog.text
        camera.state = "running"
        comes("green")
    until(lambda: not camera.clients)  # it hangs up when the watch ends


def test_a_stalled_stream_has_no_answer(camera, model, monkeypatch, caplog):
    monkeypatch.setattr(cameras, "SILENT_SECONDS", 1)
    with watched(model, camera.url, monkeypatch) as comes:
        comes("red")
        camera.state = "stalled"
        comes(None)
        until(lambda: "Lost" in caplog.text)
        camera.colour, camera.state = "green", "running"
        comes("green")
    assert "immediate exit" not in caplog.text


@pytest.mark.parametrize("camera", ["http"], indirect=True)
def test_a_frozen_picture_has_no_answer(camera, model, monkeypatch):
    monkeypatch.setattr(watching, "FROZEN_SECONDS", 0.5)
    with watched(model, camera.url, monkeypatch) as comes:
        comes("red")
        camera.state = "frozen"
        until(lambda: comes(None).error == watching.FROZEN)
        camera.state = "running"
        comes("red")


@pytest.mark.parametrize(("camera", "light"), [("rtsp", 1), ("http", 0)], indirect=["camera"])
def test_a_still_or_dark_scene_is_not_called_frozen(camera, light, model, monkeypatch):
    monkeypatch.setattr(watching, "FROZEN_SECONDS", 0.2)
    monkeypatch.setattr("helpers.cameras.shots", lambda *_, **__: [light * shots("red")[0]])
    with watched(model, camera.url, monkeypatch) as comes:
        until(lambda: comes.events)
        start = camera.sent
        until(lambda: camera.sent > start + 60)
    assert [each.error for each in comes.events] == [None]


def test_the_newest_frame_wins_and_a_dead_cameras_last_is_not_given(camera, caplog):
    with closing(sources.open_source(camera.url)) as frames:
        next(frames)
        [reader] = [at for at in threading.enumerate() if camera.host in repr(vars(at))]
        start = camera.sent
        until(lambda: camera.sent > start + 10)
        camera.colour = "green"
        until(
            lambda: reader._held and frame_pixels(reader._held.image, 56, None)[..., 1].mean() > 150
        )
        assert frame_pixels(next(frames).image, 56, None)[..., 1].mean() > 150
        until(lambda: reader._held)
        camera.state = "down"
        until(lambda: caplog.text.count("in 0.2 s") > 2)
        assert next(frames).fault


def test_ffmpegs_stream_is_stopped_and_restarted(model, monkeypatch, tmp_path):
    url = f"http://127.0.0.1:{free_port()}/live"
    with ExitStack() as stack:

        def serve(name):
            clip = film(tmp_path / f"{name}.mp4", shots(name, 20))
            words = ["-re", "-stream_loop", "-1", "-i", clip, "-c", "copy", "-f", "mpegts"]
            server = subprocess.Popen(
                ["ffmpeg", "-v", "quiet", "-nostdin", *words, "-listen", "1", url]
            )
            stack.enter_context(server)
            stack.callback(server.kill)
            return server

        # It serves one client only, so a probe would use it up. The watch itself tries again.
        opened = sources.open_container

        def once_it_listens(*given, **options):
            with ExitStack() as inner:

                def attempt():
                    try:
                        return [inner.enter_context(opened(*given, **options))]
                    except cameras.VideoFault:
                        return None

                [container] = until(attempt)
                monkeypatch.setattr(sources, "open_container", opened)
                yield container

        monkeypatch.setattr(sources, "open_container", contextmanager(once_it_listens))
        first = serve("red")
        with watched(model, url, monkeypatch) as comes:
            comes("red")
            first.kill()
            comes(None)
            serve("green")
            comes("green")


def test_a_recording_on_a_web_server_is_watched_whole(model, tmp_path):
    clip = film(tmp_path / "a.mp4", shots("red") * 15 + shots("green") * 15)
    ffmpeg("-i", clip, "-c", "copy", "-movflags", "faststart", tmp_path / "b.mp4")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        events = list(Learner.load(model).watch(f"http://127.0.0.1:{server.server_port}/b.mp4"))
        server.shutdown()
    assert [(at.time, at.label) for at in events] == [(0, "red"), (1.5, "green")]


def test_standard_input(model, tmp_path):
    clip = film(tmp_path / "a.h264", shots("green", 30))
    words = [COMMAND, "watch", model, "-", "--json"]
    done = subprocess.run(words, input=clip.read_bytes(), capture_output=True, timeout=120)
    assert (done.returncode, json.loads(done.stdout.splitlines()[-1])["label"]) == (0, "green")
    done = subprocess.run(words, input=b"no video", capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)


def test_a_source_that_never_gives_a_frame_is_told(monkeypatch):
    monkeypatch.setattr(cameras, "OPEN_SECONDS", 0)
    monkeypatch.setattr(cameras, "SILENT_SECONDS", 0.1)
    read, write = os.pipe()
    frames = cameras.camera_frames(
        cameras.Camera("the pipe", partial(sources.open_container, f"pipe:{read}"), piped=True)
    )
    assert next(frames).fault == "the camera sends no frames"
    os.close(write)
    with pytest.raises(EverlearnError, match="Cannot watch the pipe"):
        list(frames)
    os.close(read)


def test_a_wrong_password_is_told_and_not_shown(camera, model, run):
    wrong = camera.url.replace("viewer", "nobody")
    assert "401" in refused(run, model, wrong)
    with pytest.raises(EverlearnError, match=camera.host) as raised:
        next(Learner.load(model).watch(wrong))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_an_unreachable_or_mute_camera_gets_one_line(scheme, model, run, monkeypatch):
    start = f"{scheme}://viewer:{PASSWORD}@127.0.0.1"
    assert "refused" in refused(run, model, f"{start}:{free_port()}/live")
    monkeypatch.setattr(cameras, "OPEN_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert "does not answer" in refused(run, model, f"{start}:{mute.getsockname()[1]}/live")


def test_a_mistyped_command_does_not_show_the_password(model, run):
    url = f"viewer:{PASSWORD}@127.0.0.1:{free_port()}/live"
    assert "model first" in refused(run, f"rtsp://{url}", model)
    assert "--mqtt" in refused(run, model, "a.mp4", f"mqtt://{url}")
    for source in (
        url,
        f"rstp://{url}",
        f"rtsp:/{url}",
        f"camera/live?pwd={PASSWORD}",
        f"rtsp//{url}",
        f"//{url}",
        f"camera/user=admin_password={PASSWORD}",
        f"127.0.0.1/admin/{PASSWORD}/live",
    ):
        refused(run, model, source)
        refused(run, source, model)
        for words in (
            ["learn", model, source, "--label", "a"],
            ["predict", model, source, source],
            ["info", source],
        ):
            status, said, noted = run(*words)
            assert (status, PASSWORD in said + noted) == (1, False)


def test_an_unforeseen_failure_is_no_ordinary_end(model, run, monkeypatch):
    def fail(address, **_):
        raise ValueError(address)

    monkeypatch.setattr(sources, "open_container", fail)
    assert "ValueError" in refused(run, model, f"rtsp://a:{PASSWORD}@127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:secret@camera:554/live", "rtsp://camera:554"),
        ("rtsp://me:sec@ret@camera/live", "rtsp://camera"),
        ("rtsp://me:sec/ret@camera/live", "rtsp://..."),
        ("rtsp://camera/user=me&password=secret", "rtsp://camera"),
        ("http://camera?pwd=secret", "http://camera"),
        ("rtsp://me:secret", "rtsp://me"),
        ("rtsp://camera;pwd=secret", "rtsp://camera"),
        ("rtsp://[::1]:554/secret", "rtsp://[::1]:554"),
        ("/clips/me@home/a.mp4", "/clips/me@home/a.mp4"),
        ("gone/clips/12:30.mp4", "gone/clips/12:30.mp4"),
        ("/user=me&password=secret", "/user..."),
    ],
)
def test_an_address_is_shown_without_secrets(address, shown):
    assert without_secrets(address) == shown


@pytest.fixture
def broker(tmp_path):
    with closing(Broker(tmp_path)) as broker:
        yield broker


class Home:
    """A subscriber, as Home Assistant is."""

    def __init__(self, broker):
        self.heard, self.client = {}, Client(CallbackAPIVersion.VERSION2)
        self.client.username_pw_set("home", f"{PASSWORD}/")
        self.client.on_connect = lambda client, *_: client.subscribe("#")
        self.client.on_message = lambda *given: self._hear(given[-1])
        self.client.connect("127.0.0.1", broker.port)
        self.client.loop_start()

    def _hear(self, message):
        self.heard[message.topic] = message.payload.decode()

    def hears(self, topic, text=None):
        until(lambda: topic in self.heard and text in (None, self.heard[topic]))
        return self.heard[topic]

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


@pytest.fixture
def home(broker):
    with closing(Home(broker)) as home:
        yield home


@pytest.fixture
def sensor(broker):
    with closing(Sensor(broker.url, "door")) as sensor:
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


def test_the_will_of_a_dead_connection_cannot_come_later(sensor, broker, home):
    sensor._client.loop_stop()  # as after a power cut, which the broker has yet to notice
    with closing(Sensor(broker.url, "door")) as again:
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


def test_odd_names_are_safe_in_topics_and_stay_apart(broker, home):
    names = ["a b", "a/b", "a_b", "#", "+", "门", "窗", "", "x" * 99, "x" * 100, "\udcff"]
    assert len(set(map(identifier_of, names))) == len(names)
    assert all(re.fullmatch(r"[\w-]+", identifier_of(name), re.A) for name in names)
    with closing(Sensor(broker.url, name := "Tür/#+")):
        topic = f"homeassistant/sensor/everlearn_{identifier_of(name)}/config"
        assert json.loads(home.hears(topic))["name"] == name
