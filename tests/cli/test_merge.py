"""`everlearn merge`"""

import copy
import json
import shutil
from functools import partial

from helpers.memory import traced_peak_bytes
from helpers.models import contents, saved, taught
from helpers.pictures import scenes, tinted

from everlearn import Learner


def test_the_command_needs_no_backbone_and_changes_no_input(backbone, tmp_path, run):
    own = shutil.copytree(backbone, tmp_path / "weights")
    paths = [saved(taught(own, [at, 9], at), tmp_path / f"m{at}") for at in range(2)]
    before = [path.read_bytes() for path in paths]
    shutil.rmtree(own)
    status, said, _ = run("merge", out := tmp_path / "out", *paths, "--json")
    assert (status, [path.read_bytes() for path in paths]) == (0, before)
    assert json.loads(said) == json.loads(run("info", out, "--json")[1]) | {"check": None}
    assert json.loads(said)["images"] == {"0": 6, "9": 12, "1": 6}
    metadata, arrays = contents(out)
    assert [name for name in (*metadata, *arrays) if "undo" in name] == []
    assert "never changes" in run("merge", paths[0], *paths)[2]


def test_out_is_replaced_only_if_it_loses_nothing(backbone, tmp_path, run):
    left = (0, 0, 0.5, 1)
    own = saved(taught(backbone, [0], region=left), tmp_path / "own")
    other, fleet = saved(taught(backbone, [1]), tmp_path / "other"), tmp_path / "fleet"
    before = own.read_bytes()
    status, _, noted = run("merge", own, other)
    assert (status, "would be lost" in noted, own.read_bytes()) == (1, True, before)
    assert "different regions" in run("merge", fleet, own, other)[2]
    assert run("merge", fleet, other, own)[0] == run("merge", own, fleet)[0] == 0
    device, hub = Learner.load(own).info(), Learner.load(fleet).info()
    assert (device.version, device.region, hub.region) == (hub.version, left, None)
    (notes := tmp_path / "notes").write_text("mine")
    assert (run("merge", notes, own)[0], notes.read_text()) == (1, "mine")


def test_forty_models_take_the_memory_of_three(backbone, tmp_path, run):
    task = tinted(range(200), 1)
    paths = [saved(taught(backbone, [at], count=1), tmp_path / f"m{at}") for at in range(40)]
    (big := Learner(backbone)).learn(*task)
    big.merge(paths[0])
    for at, path in enumerate(paths):
        (own := copy.copy(big)).learn(*scenes([at], 2, seed=1))
        own.save(path, overwrite=True)

    def merge(count):
        assert run("merge", tmp_path / "out", *paths[:count])[0] == 0
        (tmp_path / "out").unlink()

    three, forty = (traced_peak_bytes(partial(merge, count)) for count in (3, 40))
    assert forty < three + 4 * paths[0].stat().st_size
