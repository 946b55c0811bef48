"""Clips, and a camera and a broker on loopback."""

import base64
import io
import re
import shutil
import socket
import struct
import subprocess
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
from conftest import COLOURS
from PIL import Image
from serving import until

PASSWORD = "hunter2x"


def shots(name, count=1, seed=0):
    """Frames like the photos of that colour."""
    frames = np.random.default_rng(seed).normal(COLOURS[name], 20, (count, 40, 48, 3))
    return list(frames.clip(0, 255).astype(np.uint8))


def ffmpeg(*words, given=b""):
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, words)], input=given, check=True)


def film(path, frames, times=None):
    """H.264 without loss, at ten frames a second unless each has its time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream("libx264", 10, options={"qp": "0", "preset": "ultrafast"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.time_base = "yuv444p", Fraction(1, 1000)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(1000 * (times[number] if times else number / 10))
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Camera:
    """Motion JPEG over HTTP, or H.264 over RTSP, behind a password.

    Its `state` is "running", "frozen" (the same frame), "stalled" (silent) or "down" (it hangs up).
    """

    def __init__(self, scheme="http"):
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
        self.clients.add(client)
        with suppress(OSError), client, client.makefile("rb") as lines:
            while self.state != "down" and (request := _request(lines)):
                if base64.b64encode(f"viewer:{PASSWORD}".encode()).decode() not in request:
                    refusal = 'WWW-Authenticate: Basic realm="camera"\r\n'
                    client.sendall(_reply(request, "401 Unauthorized", refusal))
                elif request.startswith("GET"):
                    self._http(client)
                    break
                elif self._rtsp(client, request):
                    break
        self.clients.discard(client)

    def _frames(self):
        while self.state not in ("down", "closed"):
            if self.state != "stalled":
                yield shots(self.colour, seed=self.sent * (self.state != "frozen"))[0]
                self.sent += 1
            time.sleep(0.02)

    def _http(self, client):
        client.sendall(
            b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=a\r\n\r\n"
        )
        for pixels in self._frames():
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0)
            head = b"--a\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
            client.sendall(head + file.getvalue() + b"\r\n")

    def _rtsp(self, client, request):
        """Whether it has played."""
        head = "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
        media = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
        client.sendall(_reply(request, "200 OK", head, media * request.startswith("DESCRIBE")))
        if not request.startswith("PLAY"):
            return False
        coder, count = av.CodecContext.create("libx264", "w"), 0
        coder.width, coder.height, coder.pix_fmt = 48, 40, "yuv444p"
        coder.time_base, coder.options = Fraction(1, 25), {"qp": "0", "tune": "zerolatency"}
        for number, pixels in enumerate(self._frames()):
            [packet] = coder.encode(av.VideoFrame.from_ndarray(pixels))
            for unit in re.split(b"\0?\0\0\1", bytes(packet))[1:]:
                count += 1
                rtp = struct.pack(">BBHII", 0x80, 96, count % 2**16, 3600 * number, 1) + unit
                client.sendall(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)
        return True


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
