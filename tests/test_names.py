"""Telling two spellings of one class name from two names."""

import pytest
from helpers.pictures import tinted

from everlearn import EverlearnError, Learner
from everlearn.names import spelling_key, without_secrets


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("banana", "Banana"),
        ("Red apple", "red_apple"),
        ("tea bag", "teabag "),
        ("kiwi", "ki\u200bwi\u200e"),
        ("1", "1.0"),
        ("7", "007"),
        ("1.5 l", "1,5 l"),
        ("Bob's", "Bob\u2019s"),
        ("Screw 1-12", "screw_1\u201312"),
    ],
)
def test_two_spellings_of_one_name_are_refused_wherever_they_meet(first, second, backbone):
    learner, images = Learner(backbone, method="slda"), tinted(range(2), 1)[0]
    both = f"(?s)(?=.*{first!r}).*add a word"
    with pytest.raises(EverlearnError, match=both):
        learner.learn(images, [first, second])
    learner.learn(images, [first, "other"])
    for call in (learner.learn, learner.evaluate, learner.calibrate):
        with pytest.raises(EverlearnError, match=both):
            call(images, [second, "other"])
    with pytest.raises(EverlearnError, match=both):
        learner.rename("other", second)
    learner.rename(first, second)
    assert learner.classes == [second, "other"]


def test_names_that_differ_are_no_twins():
    names = ["Screw 1-12", "Screw 11-2", "Screw 112", "1", "-1", "10", "1.1", "1.10", "1,000"]
    names += ["A", "A-", "A+", "at 5", "at -5", "pâte", "pâté", "a (other)"]
    assert len(set(map(spelling_key, names))) == len(names)


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:secret@camera:554/live", "rtsp://camera:554"),
        ("rtsp://me:sec@ret@camera/live", "rtsp://camera"),
        ("rtsp://me:sec/ret@camera/live", "rtsp://..."),
        ("rtsp://camera/user=me&password=secret", "rtsp://camera"),
        ("http://camera?pwd=secret", "http://camera"),
        ("rtsp://me:secret", "rtsp://me"),
        ("rtsp://camera;pwd=secret", "rtsp://camera"),
        ("rtsp://[::1]:554/secret", "rtsp://[::1]:554"),
        ("/clips/me@home/a.mp4", "/clips/me@home/a.mp4"),
        ("gone/clips/12:30.mp4", "gone/clips/12:30.mp4"),
        ("/user=me&password=secret", "/user..."),
    ],
)
def test_an_address_is_shown_without_secrets(address, shown):
    assert without_secrets(address) == shown
