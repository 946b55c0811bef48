"""Cameras as they really behave, through stand-ins on loopback."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers.cameras import Camera, refused, watched
from helpers.clips import ffmpeg, film
from helpers.commands import COMMAND
from helpers.loopback import free_port, until
from helpers.paths import DATA
from helpers.pictures import shots
from PIL import Image

from everlearn import EverlearnError, Learner

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs V4L2, or GnuTLS in PyAV")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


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


def test_a_stream_sent_by_udp_and_its_end(model, monkeypatch, caplog, tmp_path):
    url, clip = f"udp://127.0.0.1:{free_port()}", film(tmp_path / "a.mp4", shots("green", 5))
    words = ["-re", "-stream_loop", "200", "-i", clip, "-c", "copy", "-f", "mpegts", url]
    with subprocess.Popen(["ffmpeg", "-v", "quiet", "-nostdin", *words]) as sender:
        try:
            with watched(model, url, monkeypatch) as comes:
                comes("green")
                sender.kill()
                until(lambda: "Lost" in caplog.text and comes.events[-1].error)
            assert [at.label for at in comes.events if not at.error] == ["green"]
        finally:
            sender.kill()


@contextmanager
def served(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


VISIT = shots("red", 10) + shots("green", 25) + shots("red", 25)


def test_a_segment_of_live_hls_is_played_and_not_skipped(model, monkeypatch, tmp_path):
    ffmpeg(
        "-i",
        film(tmp_path / "a.mp4", VISIT),
        "-hls_time",
        10,
        "-hls_flags",
        "omit_endlist",
        tmp_path / "a.m3u8",
    )
    with served(tmp_path) as url, watched(model, f"{url}/a.m3u8", monkeypatch) as comes:
        until(lambda: len(comes.events) > 2)
    assert [at.label for at in comes.events[:3]] == ["red", "green", "red"]


def test_a_recording_that_states_no_length_is_watched(model, tmp_path):
    slow = [frame for frame in VISIT for _ in range(2)]
    ffmpeg("-i", film(tmp_path / "a.mp4", slow), "-c:v", "libx264", clip := tmp_path / "a.ts")
    with served(tmp_path) as url:
        events = changes(Learner.load(model).watch(f"{url}/a.ts"))
    assert events == [(0, "red"), (2, "green"), (7, "red")]
    words = [COMMAND, "watch", model, "-", "--json"]
    lines = subprocess.check_output(words, input=clip.read_bytes(), timeout=120).splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["red", "green", "red"]


@pytest.mark.parametrize("whole", [True, False])
def test_a_snapshot_needs_no_stated_size_but_must_be_whole(whole, model, monkeypatch, caplog):
    def snapshot(camera, client):
        Image.fromarray(shots(camera.colour)[0]).resize((480, 400)).save(
            file := io.BytesIO(), "JPEG"
        )
        cut = camera.colour == "green" and not whole
        client.sendall(
            b"HTTP/1.0 200 OK\r\n\r\n" + file.getvalue()[: file.tell() // (3 if cut else 1)]
        )

    monkeypatch.setattr(Camera, "_snapshot", snapshot)
    with (
        closing(Camera("http", "snapshot")) as camera,
        watched(model, camera.url, monkeypatch) as comes,
    ):
        comes("red")
        camera.colour = "green"
        comes("green" if whole else None)
    assert (len(comes.events), "Lost" in caplog.text) == (2, not whole)


def test_video_that_stops_while_the_sound_goes_on_is_rejoined(model, monkeypatch, caplog):
    with (
        closing(Camera("rtsp", "sound")) as camera,
        watched(model, camera.url, monkeypatch) as comes,
    ):
        comes("red")
        logins, camera.state = camera.logins, "stalled"
        until(lambda: camera.logins > logins)
        camera.colour, camera.state = "green", "running"
        comes("green")
    assert "sends no frames" in caplog.text


@pytest.mark.parametrize("path", ["snapshot.jpg", "capture", "a%20d.jpg"])
def test_a_snapshot_is_polled(path, model, monkeypatch, caplog):
    with closing(Camera("http", "snapshot")) as camera:
        url = f"{camera.url.partition('/live')[0]}/{path}"
        with watched(model, url, monkeypatch) as comes:
            comes("red")
            camera.colour = "green"
            comes("green")
            assert caplog.text == ""
            camera.state = "down"
            comes(None)
            camera.state = "running"
            comes("green")


def changes(events):
    return [(round(at.time), at.label) for at in events]


@pytest.mark.parametrize("at_its_end", ["running", "stalled"])
def test_a_recorders_playback_is_watched_whole(at_its_end, model):
    with closing(Camera("rtsp", "playback")) as camera:
        camera.state = at_its_end
        assert changes(Learner.load(model).watch(camera.url)) == [(0, "red"), (1, "green")]


@contextmanager
def chunked(content):
    """The address of a server that does not say how long its answer is."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(content), content))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/video"
        server.shutdown()


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
def test_a_recording_of_no_known_size_is_watched_whole(suffix, model, tmp_path):
    source = film(tmp_path / "a.mov", shots("red") * 20 + shots("green") * 20 + shots("red") * 20)
    ffmpeg("-i", source, "-c", "copy", "-movflags", "faststart", clip := tmp_path / f"b.{suffix}")
    expected = [(0, "red"), (2, "green"), (4, "red")]
    with chunked(clip.read_bytes()) as url:
        assert changes(Learner.load(model).watch(url)) == expected
    words = [COMMAND, "watch", model, "-", "--json"]
    lines = subprocess.check_output(words, input=clip.read_bytes(), timeout=120).splitlines()
    assert [(at["time"], at["label"]) for at in map(json.loads, lines)] == expected


def test_a_live_mp4_is_rejoined_though_it_states_a_length(model, monkeypatch, caplog, tmp_path):
    source, clip = film(tmp_path / "a.mp4", shots("red", 20)), tmp_path / "b.mp4"
    ffmpeg("-i", source, "-c", "copy", "-movflags", "frag_every_frame+empty_moov", clip)
    with chunked(clip.read_bytes()) as url, watched(model, url, monkeypatch) as comes:
        until(lambda: caplog.text.count("Lost") > 1)
    assert comes.events[0].label == "red"


def test_an_address_given_to_learn_must_be_recorded_first(model, run):
    for address in ("rtsp://camera.invalid/live", "udp://127.0.0.1:1"):
        assert "record a stream" in run("learn", model, address, "--label", "car")[2]


def test_an_unknown_kind_of_address_names_the_known(model, run):
    assert "rtsp, rtsps" in refused(run, model, "file:///clips/a.mp4")


def self_signed(path, name):
    """A file of the key and the certificate, and one of the certificate alone."""
    public, kind = path.with_suffix(".crt"), "IP" if name[0].isdigit() else "DNS"
    words = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", path, "-out", public]
    words += ["-subj", f"/CN={name}", "-addext", f"subjectAltName={kind}:{name}"]
    subprocess.run(["openssl", *words], check=True, capture_output=True)
    path.write_text(path.read_text() + public.read_text())
    return path, public


ENCRYPTED = [("https", None), ("https", "snapshot"), ("rtsps", None)]


@on_linux
@pytest.mark.parametrize(("scheme", "quirk"), ENCRYPTED)
def test_no_password_goes_to_a_server_that_is_not_trusted(scheme, quirk, model, run, tmp_path):
    own, _ = self_signed(tmp_path / "own.pem", "127.0.0.1")
    _, other = self_signed(tmp_path / "other.pem", "127.0.0.1")
    with closing(Camera(scheme, quirk, own)) as camera:
        with pytest.raises(EverlearnError, match="not trusted"):
            next(Learner.load(model).watch(camera.url))
        assert "--trust" in refused(run, model, camera.url)
        assert "not trusted" in refused(run, model, camera.url, "--trust", other)
        assert camera.logins == 0
    assert "PEM" in refused(run, model, camera.url, "--trust", model)


@on_linux
@pytest.mark.parametrize(("scheme", "quirk"), ENCRYPTED)
def test_a_cameras_own_certificate_is_trusted_and_no_later_one(
    scheme, quirk, model, monkeypatch, caplog, tmp_path
):
    own, public = self_signed(tmp_path / "own.pem", "IPCamera")
    other, _ = self_signed(tmp_path / "other.pem", "IPCamera")
    with closing(Camera(scheme, quirk, own)) as camera:
        url = camera.url.replace("live?", "live.jpg?") if quirk else camera.url
        with watched(model, url, monkeypatch, trust=public) as comes:
            comes("red")
            camera.state = "down"
            comes(None)
            camera._tls.load_cert_chain(other)
            until(lambda: not camera.clients)
            logins, tries, camera.state = camera.logins, caplog.text.count("Lost"), "running"
            until(lambda: caplog.text.count("Lost") > tries + 1)
        assert camera.logins == logins


@on_linux
def test_the_systems_authorities_are_trusted_for_their_own_names(model, run, monkeypatch, tmp_path):
    right, wrong = (self_signed(tmp_path / f"{at}.pem", at) for at in ("127.0.0.1", "IPCamera"))
    (tmp_path / "system").write_text(right[1].read_text() + wrong[1].read_text())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system"))
    with closing(Camera("https", None, right[0])) as camera:
        assert next(Learner.load(model).watch(camera.url)).label == "red"
    with closing(Camera("https", None, wrong[0])) as camera:
        assert "mismatch" in refused(run, model, camera.url)
