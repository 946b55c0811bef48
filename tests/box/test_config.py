"""A box's config: what it means, how a mistake in it is told, and saving a region in it."""

from pathlib import Path

import pytest
from helpers.cameras import PASSWORD, refused

from everlearn import EverlearnError
from everlearn.box.config import ConfigFile, SensorSettings

CAMERA = f"rtsp://viewer:{PASSWORD}@127.0.0.1:9/stream"
CONFIG = f"""\
# The yard.
[[sensor]]
name = "gate"
model = "model.safetensors"
source = "{CAMERA}"
region = [0.25, 0, 1, 0.5]  # optional

[[sensor]]
name = "Tür"
model = "model.safetensors"
source = 0
"""


@pytest.fixture
def config(model):
    (path := model.with_name("box.toml")).write_text(CONFIG, "utf-8")
    return path


def test_paths_start_at_the_file(config, tmp_path):
    (tmp_path / "a.mp4").touch()
    more = 'source = "a.mp4"\non = 1\nhold = 2\namong = [1, "b"]\nsave_unsure = "~/unsure"'
    config.write_text(CONFIG.replace("source = 0", more), "utf-8")
    model, clip = tmp_path / "model.safetensors", str(tmp_path / "a.mp4")
    assert ConfigFile(config).settings().sensors == [
        SensorSettings("gate", model, CAMERA, (0.25, 0, 1, 0.5)),
        SensorSettings("Tür", model, clip, None, "1", 2, ["1", "b"], Path.home() / "unsure"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("region =", "regoin =", 6, "Did you mean 'region'?"),
        ("source = 0", "Source = 0", 11, "Did you mean 'source'?"),
        ("source = 0", "", 8, "needs a source"),
        ("source = 0", "source = 0\nsource = 1", 12, "already exists"),
        ("source = 0", "source = 0\nsource = 1\nhold = 1", 12, "already exists"),
        ("source = 0", "source = true", 11, "source must be"),
        ("source = 0", 'source = " "', 11, "source is empty"),
        ("source = 0", 'source = "none.mp4"', 11, "no clip at 'none.mp4'"),
        ("source = 0", "source = 0\nhold = -1", 12, "from 0 to 600"),
        ("source = 0", 'source = 0\nhold = "2s"', 12, "a number of seconds"),
        ("source = 0", "source = 0\nkeep = 0", 12, "from 1 to"),
        ("source = 0", 'source = 0\non = "rde"', 12, "Did you mean 'red'?"),
        ("source = 0", 'source = 0\namong = ["blue"]', 12, "no class 'blue'"),
        ("source = 0", 'source = 0\nmqtt = "x"', 12, "at the top of the file"),
        ("source = 0", "source = 0\n[sensor.mqtt]\nhost = 1", 12, "at the top of the file"),
        ("source = 0", 'source = 0\ntrust = "none.pem"', 12, "none.pem"),
        ("# The yard.", f'mqtt = "ftp://a:{PASSWORD}@b"', 1, "Give the broker as"),
        ("0, 1, 0.5]", "0, 640, 360]", 6, "no box within the frame"),
        ("0, 1, 0.5]", "0, 1]", 6, "no box within the frame"),
        ('"Tür"', '"GATE"', 9, "Another sensor has this name"),
        ('"Tür"', "“Tür”", 9, "not TOML"),
        ('"Tür"', f'"{CAMERA}"', 9, "is a source"),
        (f'"{CAMERA}"', CAMERA, 5, "not TOML"),
        (f'"{CAMERA}"', f'"{CAMERA}', 5, "not TOML"),
        ("rtsp://", "rtps://", 5, "Start an address with"),
        ("rtsp://", "", 5, "no clip at"),
        ("region =", f"password {PASSWORD} =", 6, "not TOML"),
        ("source = 0", f'source = 0\ntrust = "a:{PASSWORD}@b"', 12, "must be a path"),
        ("region =", f'"{CAMERA}" =', 6, "There is no key"),
        ('Tür"\nmodel = "model', f'Tür"\nmodel = "{CAMERA}', 10, "must be a path"),
        ('Tür"\nmodel = "model', 'Tür"\nmodel = "other', 10, "no model file"),
        ('Tür"\nmodel = "', 'Tür"\nmodel = "C:\\Users\\', 10, "Windows path"),
        ('Tür"\nmodel = "', 'Tür"\nmodel = "models\\new\\b', 10, "Windows path"),
        ("# The yard.\n[[sensor]]", "\n", 4, "under a line that says [[sensor]]"),
        ("[[sensor]]", "[[sensors]]", 2, "Did you mean 'sensor'?"),
        (CONFIG, '\n[sensor]\nname = "a"', 2, "double brackets"),
        (CONFIG, CONFIG + "\n[[sensor]]\n", 13, "needs a name"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_mistake_gets_one_line_with_its_place_and_no_password(config, run, old, new, line, cause):
    config.write_text(CONFIG.replace(old, new), "utf-8")
    noted = refused(run, "--config", config)
    assert (f"box.toml, line {line}: " in noted, cause in noted) == (True, True), noted


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "[[sensor]]"), (CONFIG.encode("utf-16"), "UTF-8"), (CONFIG.encode("cp1252"), "UTF-8")],
    ids=["empty", "utf-16", "cp1252"],
)
def test_a_file_that_is_no_config_is_told_so(config, run, content, cause):
    config.write_bytes(content)
    assert cause in refused(run, "--config", config)


def test_a_config_stands_alone(config, model, run, monkeypatch):
    assert "Give --config alone" in refused(run, model, CAMERA, "--config", config)
    assert "Move --region, --on there" in refused(run, "--config", config, "--region", 1, "--on", 1)
    assert "Put --config before it" in refused(run, config)
    assert "Cannot read" in refused(run, "--config", CAMERA)
    for words in ([CAMERA], [model, CAMERA], ["--config", config, "--camera", CAMERA]):
        status, _, noted = run("serve", *words)
        assert (status, noted.count("\n"), PASSWORD in noted) == (2, 1, False)
    assert "Give --camera too" in run("serve", model, "--mqtt", "mqtt://127.0.0.1:9")[2]


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_saving_a_region_changes_nothing_else(config, mark, newline):
    def saved_as(text):
        return (mark + text.replace("\n", newline)).encode()

    config.write_bytes(saved_as(CONFIG))
    config.chmod(0o600)
    file = ConfigFile(config)
    config.write_bytes(saved_as(edited := CONFIG.replace("The yard", "Edited since")))
    file.save_region("gate", (0.5, 0.5, 1.0, 1.0))
    file.save_region("Tür", (0.0, 0.1, 0.2, 0.3))
    expected = edited.replace("0.25, 0, 1, 0.5", "0.5, 0.5, 1.0, 1.0")
    assert config.read_bytes() == saved_as(expected + "region = [0.0, 0.1, 0.2, 0.3]\n")
    assert config.stat().st_mode & 0o777 == 0o600
    with pytest.raises(EverlearnError, match="no longer has this sensor"):
        file.save_region("gone", (0, 0, 1, 1))


def test_a_region_is_saved_in_a_file_whose_last_line_has_no_end(config):
    config.write_text(CONFIG.rstrip().replace("Tür", " Tür "), "utf-8")
    ConfigFile(config).save_region("Tür", (0.0, 0.1, 0.2, 0.3))
    assert ConfigFile(config).settings().sensors[1].region == (0, 0.1, 0.2, 0.3)
