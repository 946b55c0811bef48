"""Reading cameras as they really behave, through stand-ins on loopback."""

import io
import json
import os
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers.cameras import PASSWORD, Camera, refused, watched
from helpers.clips import ffmpeg, film
from helpers.commands import COMMAND
from helpers.loopback import free_port, until
from helpers.pictures import shots
from PIL import Image

from everlearn import EverlearnError, Learner
from everlearn.video import cameras, sources
from everlearn.video.frames import frame_pixels


@pytest.mark.usefixtures("quick")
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


@pytest.mark.usefixtures("quick")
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


@pytest.mark.usefixtures("quick")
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


@pytest.mark.usefixtures("quick")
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


@pytest.mark.usefixtures("quick")
def test_a_recording_on_a_web_server_is_watched_whole(model, tmp_path):
    clip = film(tmp_path / "a.mp4", shots("red") * 15 + shots("green") * 15)
    ffmpeg("-i", clip, "-c", "copy", "-movflags", "faststart", tmp_path / "b.mp4")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        events = list(Learner.load(model).watch(f"http://127.0.0.1:{server.server_port}/b.mp4"))
        server.shutdown()
    assert [(at.time, at.label) for at in events] == [(0, "red"), (1.5, "green")]


@pytest.mark.usefixtures("quick")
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


@pytest.mark.usefixtures("quick")
def test_an_unforeseen_failure_is_no_ordinary_end(model, run, monkeypatch):
    def fail(address, **_):
        raise ValueError(address)

    monkeypatch.setattr(sources, "open_container", fail)
    assert "ValueError" in refused(run, model, f"rtsp://a:{PASSWORD}@127.0.0.1:{free_port()}")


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
