"""The service on loopback, in a thread of the test's own process."""

import io
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import tomlkit
from PIL import Image

from everlearn.box.box import Box
from everlearn.box.config import ConfigFile
from everlearn.core.loaded_model import LoadedModel
from everlearn.runtime.runtime import Runtime
from everlearn.serve.app import service
from everlearn.serve.connections import server_of
from everlearn.serve.served import ServedModel
from helpers.loopback import until
from helpers.pictures import tinted


def png_files(number, count=3, seed=0):
    """PNG files' bytes, all of one colour."""
    files = []
    for pixels in tinted([number], count, seed)[0]:
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    return files


def form(files):
    """The files as httpx sends them in a form."""
    return [("images", (f"{at}.png", data)) for at, data in enumerate(files)]


class Client(httpx.Client):
    def predict(self, files, **params):
        return self.post("/predict", files=form(files), params=params)

    def labels(self, files):
        return [each["label"] for each in self.predict(files).json()["predictions"]]

    def start(self, files, label, **fields):
        return self.post("/learn", files=form(files), data={"label": label, **fields})

    def ended(self, started, **params):
        assert started.status_code == 202, started.text

        def job():
            found = self.get(f"/jobs/{started.json()['id']}", params=params).json()
            return found["state"] not in ("waiting", "running") and found

        return until(job)

    def teach(self, files, label):
        return self.ended(self.start(files, label))

    def classes(self):
        return self.get("/classes").json()["classes"]

    def sensor(self, name=None):
        return next(each for each in self.get("/sensors").json() if name in (None, each["name"]))

    def says(self, label, sensor=None):
        """Waits for that answer, or with None for "unknown"."""

        def is_given():
            answer = self.sensor(sensor)["answer"] or {"label": "", "unknown": False}
            return answer["unknown"] if label is None else answer["label"] == label

        until(is_given)


@contextmanager
def serving(path, backbone, token=None, method="auto", settings=None, port=0, memory=None):
    """A client of a service for the model at `path`, which stops when the block ends."""
    new = LoadedModel.new(
        Runtime.of(memory=memory), backbone=str(backbone), method=method, settings=settings
    )
    with _running(service(ServedModel(path, new, None), token), port) as client:
        yield client


@contextmanager
def serving_box(settings, backbone, token=None):
    """Likewise for a box, given its settings or the path of its config."""
    if isinstance(settings, Path):
        settings = ConfigFile(settings).settings()
    runtime = Runtime.of()

    def open_model(path):
        served = ServedModel(path, LoadedModel.new(runtime, backbone=str(backbone)), None)
        served.refresh()
        return served

    box = Box(settings, open_model, endless=True)
    with _running(service(box, token), port=0) as client, box.watching():
        client.box = box
        yield client


def write_config(path, **sensors):
    """Each sensor is given as its keys. Its model is named after it, unless they say otherwise."""
    tables = [{"name": name, "model": f"{name}.safetensors"} | at for name, at in sensors.items()]
    path.write_text(tomlkit.dumps({"sensor": tables}), "utf-8")
    return path


@contextmanager
def _running(app, port):
    server = server_of(app)
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            until(lambda: server.started)
            with Client(base_url=address, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def uploads(path):
    """The contents of the files that wait to be learned, beside the model at `path`."""
    return sorted(file.read_bytes() for file in path.parent.glob(".*.uploads/*/[0-9]*"))


ONE, TWO, THREE = png_files(1), png_files(2), png_files(4)
