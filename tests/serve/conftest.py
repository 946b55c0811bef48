"""A running service. A file that needs another defines its own `client`."""

import threading

import pytest
from helpers.serving import ONE, TWO, serving

from everlearn.core import learn as learning
from everlearn.serve import served


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shop.safetensors"


@pytest.fixture
def client(path, backbone, monkeypatch):
    """Of a server that began with no model, and was taught "one" and "two"."""
    monkeypatch.setattr(served, "PATIENCE", 0.05)
    with serving(path, backbone) as client:
        assert (client.predict(ONE).status_code, client.classes()) == (409, [])
        assert client.teach(ONE + TWO, ["one"] * 3 + ["two"] * 3)["state"] == "done"
        yield client


@pytest.fixture
def gate(client, monkeypatch):
    """Holds each task at its first step until it is set."""
    gate, learn = threading.Event(), learning.learn_task

    def held(*given, progress, **options):
        return learn(*given, progress=lambda *step: (progress(*step), gate.wait()), **options)

    monkeypatch.setattr(learning, "learn_task", held)
    yield gate
    gate.set()
