"""A region is remembered, may be overridden for one call, and gives what a crop would."""

import json
import subprocess

import numpy as np
import pytest
from helpers.clips import film
from helpers.commands import COMMAND
from helpers.loopback import free_port, listens, until
from helpers.pictures import picture, seen, shots
from helpers.serving import Client
from PIL import ExifTags, Image

from everlearn import Learner, Predictor, SettingError
from everlearn.images.reader import Reader
from everlearn.images.views import Views
from everlearn.video.clips import varied_frames

LEFT, RIGHT = (0, 0, 0.5, 1), (0.5, 0, 1, 1)
ON_LEFT, ON_RIGHT = ("--region", "0,0,0.5,1"), ("--region", "0.5,0,1,1")
OTHER = {"red": "green", "green": "red"}


def halves(name, count=1, seed=0):
    """That colour on the left, and the other on the right."""
    pairs = zip(shots(name, count, seed), shots(OTHER[name], count, seed + 1), strict=True)
    return list(map(np.hstack, pairs))


def write_halves(folder, count, seed):
    for name in OTHER:
        (folder / name).mkdir(parents=True)
        for number, pixels in enumerate(halves(name, count, seed)):
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def view_of(source, region):
    [view] = Reader(Views(), 56, 1, region=region).plain_views([source])
    return view.astype(int)


@pytest.fixture
def data(tmp_path):
    return write_halves(tmp_path / "data", 8, 0)


@pytest.fixture
def left(data, backbone, tmp_path, run):
    """A model that was made with the left half."""
    path = tmp_path / "left.st"
    assert run("learn", path, data, "--backbone", backbone, *ON_LEFT)[0] == 0
    return path


@pytest.fixture
def answer(run):
    def answer(*words):
        status, said, noted = run(*words, "--json")
        assert status == 0, noted
        return json.loads(said)

    return answer


@pytest.mark.parametrize("exported", [False, True])
def test_it_is_remembered_and_a_call_may_override_it(exported, left, data, answer, tmp_path):
    if exported:
        answer("export", left, left := tmp_path / "left.onnx")
    clip = film(tmp_path / "a.mp4", halves("red", 3))
    for option, label, accuracy in (((), "red", 1), (ON_RIGHT, "green", 0)):
        assert answer("predict", left, data / "red" / "0.png", *option)["label"] == label
        assert answer("watch", left, clip, *option)["label"] == label
        assert answer("eval", left, data, *option)["accuracy"] == accuracy
    model, frames = (Predictor if exported else Learner.load)(left), halves("red")
    assert model.predict(frames, region=RIGHT)[0].label == "green"
    assert next(model.watch(frames, region=RIGHT)).label == "green"
    assert model.evaluate(data, region=RIGHT).accuracy == 0
    assert model.scores(frames, region=RIGHT).argmax() != model.scores(frames).argmax()
    assert np.allclose(
        model.embed(frames, region=RIGHT),
        model.embed(frames[0][:, 48:], region=(0, 0, 1, 1)),
        atol=0.2,
    )
    assert model.predict(frames)[0].label == "red"


def test_an_export_may_be_given_another(left, data, answer, tmp_path):
    answer("export", left, out := tmp_path / "right.onnx", "--check", data, *ON_RIGHT)
    assert Predictor(out).predict(halves("red"))[0].label == "green"


def test_later_commands_leave_the_models_own(left, answer, tmp_path):
    field = write_halves(tmp_path / "field", 25, 7)
    (field / "red").rename(field / "was red")
    (field / "green").rename(field / "red")
    (field / "was red").rename(field / "green")
    answer("calibrate", left, field, *ON_RIGHT)
    answer("learn", left, field, *ON_RIGHT)
    assert answer("info", left)["region"] == list(LEFT)
    assert answer("eval", left, field, *ON_RIGHT)["accuracy"] == 1


@pytest.mark.parametrize("at_first_task", [False, True])
def test_an_override_does_not_outlast_its_call(at_first_task, backbone, data):
    learner = Learner(backbone, region=None if at_first_task else LEFT)
    learner.learn(data, region=LEFT if at_first_task else None)
    field = halves("green", 25, 3) + halves("red", 25, 5), ["red"] * 25 + ["green"] * 25
    for call in (learner.calibrate, learner.learn, learner.learn):  # the last finds nothing new
        call(*field, region=RIGHT)
        assert learner._loaded.reader.region == LEFT
    assert learner.evaluate(data).accuracy == 1


def test_a_model_made_without_one_does_not_gain_one(model):
    (learner := Learner.load(model)).learn(shots("blue", 4), "blue", region=LEFT)
    assert learner._loaded.reader.region is None


@pytest.mark.parametrize("orientation", range(1, 9))
def test_it_is_of_the_upright_photo(orientation, tmp_path):
    turn = Image.Transpose
    stores = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
    stores += [turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    upright, exif = picture(800, 400), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright.transpose(stores[orientation - 2]) if orientation > 1 else upright
    stored.save(path := tmp_path / "a.jpg", exif=exif, quality=95)
    expected = seen(upright.crop((400, 0, 720, 300)))
    assert abs(view_of(path, (0.5, 0, 0.9, 0.75)) - expected).mean() < 2


def test_a_small_region_of_a_large_frame_keeps_its_detail(tmp_path):
    pixels, region = np.zeros((1280, 1920, 3), np.uint8), (0.5, 0.5, 0.5 + 1 / 30, 0.55)
    pixels[:, np.arange(1920) % 6 < 3] = 255
    Image.fromarray(pixels).save(photo := tmp_path / "a.jpg", quality=95)
    [frame] = varied_frames(
        film(tmp_path / "a.mp4", [pixels]), Reader(Views(), 56, 1, None, region)
    )
    for source in (photo, frame):
        assert abs(view_of(source, region) - seen(pixels[640:704, 960:1024])).mean() < 5


def test_a_region_of_less_than_a_pixel_is_still_read():
    assert view_of(shots("red")[0], (0.99, 0.99, 1, 1)).shape == (56, 56, 3)


def test_a_bad_region_gets_one_line(model, photos, backbone, run, tmp_path):
    before, data, new = model.read_bytes(), photos / "first", tmp_path / "new.onnx"
    commands = [[name, model, data] for name in ("learn", "predict", "eval", "calibrate", "watch")]
    commands += [
        ["export", model, new],
        ["learn", new.with_suffix(""), data, "--backbone", backbone],
    ]
    for words in commands:
        status, _, noted = run(*words, "--region", "0,0,640,480")
        assert (status, noted.count("\n"), "no box within" in noted) == (2, 1, True), words
    assert (model.read_bytes(), list(tmp_path.glob("new*"))) == (before, [])


@pytest.mark.parametrize(
    "region",
    ["", "0,0,1,1,1", "a,b,c,d", "-0.1,0,1,1", "1,0,0,1", "0,0,nan,1", (0.5, 0, 0.5, 1), 1],
)
def test_a_bad_region_in_python(region, model):
    with pytest.raises(SettingError, match="no box within"):
        Learner.load(model).predict(shots("red"), region=region)


def test_the_service_looks_where_it_is_told(left, data, answer):
    words = [COMMAND, "serve", left, "--port", str(port := free_port()), *ON_RIGHT]
    red = [(data / "red" / "0.png").read_bytes()]
    with (
        subprocess.Popen(words) as server,
        Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            until(lambda: listens(port))
            assert client.labels(red) == ["green"]
            [found] = client.predict(red, attention=True).json()["predictions"]
            assert (found["label"], found["attention"]["box"][0] >= 0.5) == ("green", True)
            Image.fromarray(halves("red", seed=9)[0]).save(new := data / "new.png")
            assert client.teach([new.read_bytes()], "green")["state"] == "done"
            assert client.labels(red) == ["green"]
        finally:
            server.kill()
    assert answer("info", left)["region"] == list(LEFT)
