"""Fixtures that the tests of video share."""

from contextlib import closing

import pytest
from helpers.cameras import Camera
from helpers.clips import film
from helpers.pictures import shots


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(params=["http", "rtsp"])
def camera(request):
    with closing(Camera(request.param)) as camera:
        yield camera


@pytest.fixture
def clips(tmp_path):
    for seed, name in enumerate(["red", "green"]):
        film(tmp_path / "clips" / name / "my clip.mp4", shots(name, 30, seed + 5))
    return tmp_path / "clips"
