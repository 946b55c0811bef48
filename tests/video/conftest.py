"""Fixtures that the tests of video share."""

import logging
from contextlib import closing

import pytest
from helpers.cameras import PASSWORD, Camera
from helpers.clips import film
from helpers.pictures import shots

from everlearn.video import cameras


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def quick(monkeypatch, caplog):
    """With short waits, and no password in any log."""
    for name, seconds in {
        "GRACE_SECONDS": 0.3,
        "FIRST_RETRY_SECONDS": 0.05,
        "LONGEST_RETRY_SECONDS": 0.2,
    }.items():
        monkeypatch.setattr(cameras, name, seconds)
    caplog.set_level(logging.DEBUG)
    yield
    assert not any(PASSWORD in each.getMessage() for each in caplog.get_records("call"))


@pytest.fixture(params=["http", "rtsp"])
def camera(request):
    with closing(Camera(request.param)) as camera:
        yield camera


@pytest.fixture
def clips(tmp_path):
    for seed, name in enumerate(["red", "green"]):
        film(tmp_path / "clips" / name / "my clip.mp4", shots(name, 30, seed + 5))
    return tmp_path / "clips"
