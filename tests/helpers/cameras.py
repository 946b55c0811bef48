"""A network camera and an MQTT broker on loopback, and watching through them."""

import base64
import io
import re
import shutil
import socket
import ssl
import struct
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from fractions import Fraction

import av
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from PIL import Image

from everlearn import Learner
from everlearn.video import watching
from helpers.loopback import free_port, listens, until
from helpers.pictures import shots

PASSWORD = "hunter2x"


class Camera:
    """Motion JPEG over HTTP, or H.264 over RTSP, behind a password.

    Its `state` is "running", "frozen" (the same frame), "stalled" (silent) or "down" (it hangs up).
    Over RTSP it may have a `quirk`: "udp" (it offers nothing else), "sound" (which goes on while it
    is stalled) or "playback" (a second of red and one of green). Over HTTP, the quirk "snapshot"
    gives one JPEG for each request. With the file of a `certificate` and its key, it speaks TLS.
    """

    def __init__(self, scheme="http", quirk=None, certificate=None):
        self.quirk, self.logins, self._tls = quirk, 0, None
        if certificate:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(certificate)
        self.colour, self.state, self.sent, self.clients = "red", "running", 0, set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.05)
        self.host = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"{scheme}://viewer:{PASSWORD}@{self.host}/live?key={PASSWORD}"
        self._thread = threading.Thread(target=self._accept)
        self._thread.start()

    def close(self):
        self.state = "closed"
        self._thread.join()
        self._listener.close()

    def _accept(self):
        while self.state != "closed":
            with suppress(TimeoutError):
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        if self._tls:
            try:
                client = self._tls.wrap_socket(client, server_side=True)
            except OSError:
                return
        self.clients.add(client)
        with suppress(OSError), client, client.makefile("rb") as lines:
            while self.state != "down" and (request := _request(lines)):
                if base64.b64encode(f"viewer:{PASSWORD}".encode()).decode() not in request:
                    refusal = 'WWW-Authenticate: Basic realm="camera"\r\n'
                    client.sendall(_reply(request, "401 Unauthorized", refusal))
                    continue
                self.logins += 1
                if request.startswith("GET"):
                    (self._snapshot if self.quirk == "snapshot" else self._http)(client)
                    break
                if self._rtsp(client, request):
                    break
        self.clients.discard(client)

    def _frames(self):
        while self.state not in ("down", "closed"):
            if self.state != "stalled":
                yield shots(self.colour, seed=self.sent * (self.state != "frozen"))[0]
                self.sent += 1
            elif self.quirk == "sound":
                yield None
            time.sleep(0.02)

    def _http(self, client):
        client.sendall(
            b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=a\r\n\r\n"
        )
        for pixels in self._frames():
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0)
            head = b"--a\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
            client.sendall(head + file.getvalue() + b"\r\n")

    def _snapshot(self, client):
        """In chunks, as an ESP32 sends it, and larger than what FFmpeg reads to tell a format."""
        image = Image.fromarray(next(self._frames())).resize((960, 800), Image.Resampling.NEAREST)
        image.save(file := io.BytesIO(), "JPEG", quality=95)
        head = b"HTTP/1.1 200 OK\r\nContent-Type: image/jpeg\r\nTransfer-Encoding: chunked\r\n\r\n"
        client.sendall(head + b"%x\r\n%s\r\n0\r\n\r\n" % (file.tell(), file.getvalue()))

    def _rtsp(self, client, request):
        """Whether it has played."""
        head, status = "Session: 1\r\n", "200 OK"
        if request.startswith("SETUP"):
            transport = re.search(r"Transport: (.*)\r\n", request)[1]
            if port := re.search(r"client_port=(\d+)", transport):
                self._udp_port = int(port[1])
            if bool(port) != (self.quirk == "udp"):
                status = "461 Unsupported Transport"
            head += f"Transport: {transport}\r\n"
        media = "v=0\r\n" + "a=range:npt=0-2\r\n" * (self.quirk == "playback")
        media += "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
        media += "m=audio 0 RTP/AVP 0\r\n" * (self.quirk == "sound")
        client.sendall(_reply(request, status, head, media * request.startswith("DESCRIBE")))
        if request.startswith("PLAY"):
            self._play(client)
        return request.startswith("PLAY")

    def _play(self, client):
        coder, counts = av.CodecContext.create("libx264", "w"), Counter()
        coder.width, coder.height, coder.pix_fmt = 48, 40, "yuv444p"
        coder.time_base, coder.options = Fraction(1, 25), {"qp": "0", "tune": "zerolatency"}

        def send(channel, kind, stamp, payload):
            counts[channel] += 1
            rtp = struct.pack(">BBHII", 0x80, kind, counts[channel] % 2**16, stamp, 1 + channel)
            if self.quirk == "udp":
                with socket.socket(type=socket.SOCK_DGRAM) as sender:
                    sender.sendto(rtp + payload, ("127.0.0.1", self._udp_port))
            else:
                client.sendall(
                    struct.pack(">cBH", b"$", channel, 12 + len(payload)) + rtp + payload
                )

        recorded = shots("red", 25) + shots("green", 25)
        for number, pixels in enumerate(recorded if self.quirk == "playback" else self._frames()):
            if self.quirk == "sound":
                send(2, 0, 320 * number, bytes(320))
            if pixels is not None:
                [packet] = coder.encode(av.VideoFrame.from_ndarray(pixels))
                for unit in re.split(b"\0?\0\0\1", bytes(packet))[1:]:
                    send(0, 96, 3600 * number, unit)
        while self.state == "stalled":
            time.sleep(0.02)


def _request(lines):
    return b"".join(iter(lambda: lines.readline().removeprefix(b"\r\n"), b"")).decode()


def _reply(request, status, head, body=""):
    number = re.search(r"CSeq: \d+\r\n", request)
    start = f"RTSP/1.0 {status}\r\n{number[0]}" if number else f"HTTP/1.1 {status}\r\n"
    return f"{start}{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


class Broker:
    """Mosquitto, which forgets everything when it stops."""

    def __init__(self, folder):
        self.port, self._config, users = free_port(), folder / "broker.conf", folder / "users"
        self.url = f"mqtt://home:{PASSWORD}%2F@127.0.0.1:{self.port}"
        subprocess.run(["mosquitto_passwd", "-c", "-b", users, "home", f"{PASSWORD}/"], check=True)
        # Started as root, it would become a user who cannot read the test's folder.
        self._config.write_text(
            f"listener {self.port} 127.0.0.1\npassword_file {users}\nuser root\nlog_dest none\n"
        )
        self.start()

    def start(self):
        program = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
        self._process = subprocess.Popen([program, "-c", self._config])
        until(lambda: listens(self.port))

    def close(self):
        self._process.kill()
        self._process.wait()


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


@contextmanager
def watched(model, source, monkeypatch, **options):
    """Gives what waits for the latest event to have a label, or None for an error."""
    events, done, open_source = [], threading.Event(), watching.open_source

    def until_done(*given):
        with closing(open_source(*given)) as feed:
            while not done.is_set() and (frame := next(feed, None)):
                yield frame

    def comes(label):
        return until(lambda: events and events[-1].label == label and events[-1])

    with monkeypatch.context() as patch:
        patch.setattr(watching, "open_source", until_done)
        feed = Learner.load(model).watch(source, **options)
    (thread := threading.Thread(target=events.extend, args=[feed], daemon=True)).start()
    comes.events = events
    try:
        yield comes
    finally:
        done.set()
        thread.join(60)
    assert PASSWORD not in repr(events)


def refused(run, *words):
    """The one line of a `watch` that fails."""
    status, said, noted = run("watch", *words)
    assert (status > 0, said, noted.count("\n"), PASSWORD in noted) == (True, "", 1, False), noted
    return noted
