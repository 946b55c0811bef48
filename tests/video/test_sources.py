"""Choosing a source of frames by what the user names, and refusing a wrong one."""

import json
import os
import signal
import socket
import subprocess
import threading
import traceback
from contextlib import closing
from itertools import count

import numpy as np
import pytest
from helpers.cameras import PASSWORD, Camera, refused, watched
from helpers.clips import RED, VISIT, film, labels
from helpers.commands import COMMAND
from helpers.loopback import free_port
from helpers.marks import on_linux
from helpers.paths import DATA
from helpers.pictures import shots
from PIL import Image

from everlearn import EverlearnError, Learner
from everlearn.video import cameras, watching
from everlearn.video.frames import Frame


@pytest.mark.parametrize("form", [list, iter, np.stack, lambda each: map(Image.fromarray, each)])
def test_any_iterable_of_frames(form, model):
    assert labels(Learner.load(model).watch(form(VISIT))) == ["red", "green", "red"]


def test_a_buffer_that_is_filled_again_is_seen_anew(model):
    buffer = RED.copy()
    frames = (np.copyto(buffer, frame) or buffer for frame in VISIT)
    assert labels(Learner.load(model).watch(frames)) == ["red", "green", "red"]


def test_an_endless_iterable_is_asked_only_for_what_is_needed(model):
    asked = count()
    next(Learner.load(model).watch(RED for _ in asked))
    assert next(asked) == 1


@pytest.mark.usefixtures("quick")
def test_standard_input(model, tmp_path):
    clip = film(tmp_path / "a.h264", shots("green", 30))
    words = [COMMAND, "watch", model, "-", "--json"]
    done = subprocess.run(words, input=clip.read_bytes(), capture_output=True, timeout=120)
    assert (done.returncode, json.loads(done.stdout.splitlines()[-1])["label"]) == (0, "green")
    done = subprocess.run(words, input=b"no video", capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)


@pytest.fixture(scope="module")
def usb_camera(tmp_path_factory):
    """The environment of a process that has it."""
    library, source = tmp_path_factory.mktemp("usb") / "camera.so", DATA
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source / "usb_camera.c"], check=True)
    return lambda kind: os.environ | {"LD_PRELOAD": str(library), "CAMERA": kind}


@on_linux
@pytest.mark.parametrize("kind", ["unplugged", "short"])
def test_a_usb_camera_goes_on_after_a_fault(kind, usb_camera, model):
    words = [COMMAND, "watch", model, "9", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, env=usb_camera(kind), text=True, **pipes) as watch:
        (timer := threading.Timer(60, watch.kill)).start()
        assert any(json.loads(line)["label"] == "green" for line in watch.stdout)
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(), watch.stderr.read().count("Lost")) == (0, kind == "unplugged")
        timer.cancel()


@on_linux
def test_a_ribbon_camera_is_pointed_to_its_pipe(usb_camera, model):
    words = [COMMAND, "watch", model, "9"]
    done = subprocess.run(words, env=usb_camera("ribbon"), capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert "rpicam-vid -t 0 -n --codec mjpeg" in line
    assert "nvarguscamerasrc" in line


def test_a_server_that_offers_only_udp(model, monkeypatch):
    with closing(Camera("rtsp", "udp")) as camera, watched(model, camera.url, monkeypatch) as comes:
        assert comes("red").error is None


def test_an_unknown_kind_of_address_names_the_known(model, run):
    assert "rtsp, rtsps" in refused(run, model, "file:///clips/a.mp4")


@pytest.mark.usefixtures("quick")
def test_a_wrong_password_is_told_and_not_shown(camera, model, run):
    wrong = camera.url.replace("viewer", "nobody")
    assert "401" in refused(run, model, wrong)
    with pytest.raises(EverlearnError, match=camera.host) as raised:
        next(Learner.load(model).watch(wrong))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_an_unreachable_or_mute_camera_gets_one_line(scheme, model, run, monkeypatch):
    start = f"{scheme}://viewer:{PASSWORD}@127.0.0.1"
    assert "refused" in refused(run, model, f"{start}:{free_port()}/live")
    monkeypatch.setattr(cameras, "OPEN_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert "does not answer" in refused(run, model, f"{start}:{mute.getsockname()[1]}/live")


@pytest.mark.usefixtures("quick")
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


def test_a_live_source_needs_no_ffmpeg(model, monkeypatch):
    """Any generator of frames will do as a new kind of source, with plain arrays and faults."""

    def new_source(*_):
        for number, pixels in enumerate(VISIT):
            yield Frame(number / 10, pixels, live=True)
        yield Frame(5, None, fault="it is unplugged", live=True)

    monkeypatch.setattr(watching, "open_source", new_source)
    assert labels(Learner.load(model).watch("new")) == ["red", "green", "red", None]
