"""A running service. A file that needs another defines its own `client`."""

import pytest
from helpers.serving import ONE, TWO, serving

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
