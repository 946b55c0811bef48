"""Decoding many images, in order and in bounded memory."""

from functools import partial

from helpers.pictures import picture
from PIL import Image

from everlearn.images import reader
from everlearn.images.views import Views


def test_opened_images_are_counted_without_being_decoded(tmp_path):
    picture(400, 300).save(tmp_path / "photo.png")
    memory = partial(reader.Reader(Views(), 8, threads=1).memory, training=True)
    with Image.open(tmp_path / "photo.png") as opened:
        assert memory([opened]) == memory([tmp_path / "photo.png"]) + 4 * 400 * 300
        assert opened.fp is not None


def test_the_reader_keeps_order_and_stays_only_a_little_ahead():
    taken = []

    def sources():
        for level in range(100):
            taken.append(level)
            yield Image.new("L", (8, 8), level)

    for level, view in enumerate(reader.Reader(Views(), 8, threads=3).test_views(sources(), {})):
        assert (view == level).all()
        assert len(taken) <= level + 1 + reader.AHEAD
    assert len(taken) == 100
