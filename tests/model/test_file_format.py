"""What a model file holds, and refusing one that is damaged, forged or too new."""

import json
import random
import shutil

import numpy as np
import pytest
from helpers.faults import failing
from helpers.memory import traced_peak_bytes
from helpers.models import write_backbone
from safetensors import safe_open

from everlearn import EverlearnError, Learner
from everlearn.model.arrays import without
from everlearn.model.file_format import read_model
from everlearn.model.tensor_file import read_checked, write_checked
from everlearn.runtime.units import MIB


def rewrite(path, card=None, tensors=None, version="3"):
    """With a checksum to match, as a careful forger would."""
    metadata, arrays = read_checked(path)
    old = json.loads(metadata["everlearn.card"])
    new = {
        name: old[name] | value if isinstance(value, dict) else value
        for name, value in (card or {}).items()
    }
    metadata |= {"everlearn.format": version, "everlearn.card": json.dumps(old | new)}
    write_checked(path, metadata, arrays | (tensors or {}))


def test_the_file_holds_a_card_and_the_learned_tensors_alone(cps_model, backbone):
    with safe_open(cps_model, "np") as file:
        metadata, names = file.metadata(), file.keys()
    card = json.loads(metadata["everlearn.card"])
    assert metadata["everlearn.format"] == "3"
    assert {name.split(".")[0] for name in names} == {"prompts", "head", "undo", "log"}
    assert (card["method"], card["images"]) == ("cps", {"green": 8, "red": 8})
    assert card["settings"]["tokens.drop"] == 0.4
    scaling = {"mean": [0.5] * 3, "std": [0.5] * 3}
    assert card["preprocessing"] == {"size": 32, **scaling, "range": None, "region": None}
    assert card["precision"] == "auto"
    assert (card["backbone"]["name"], len(card["backbone"]["sha256"])) == (str(backbone), 64)
    [task] = json.loads(read_checked(cps_model)[1]["log"].tobytes())["history"]
    assert {task["names"][key]: count for key, count in task["images"].items()} == card["images"]


def test_normalisation_can_be_left_out_as_in_the_papers(backbone, tmp_path):
    Learner(backbone, settings={"images.normalisation": "none"}).save(tmp_path / "model")
    stored = read_model(tmp_path / "model").card.preprocessing
    assert (stored.mean, stored.std) == ((0, 0, 0), (1, 1, 1))


def test_moved_weights_can_be_pointed_to_and_are_then_remembered(model, backbone, photos, tmp_path):
    expected = Learner.load(model).predict(photos / "test")
    copy = shutil.copytree(backbone, tmp_path / "copy")
    Learner.load(model, backbone=copy).save(model)
    moved = copy.rename(tmp_path / "moved")
    with pytest.raises(EverlearnError, match="--backbone"):
        Learner.load(model)
    assert Learner.load(model, backbone=moved).predict(photos / "test") == expected


def test_the_model_says_how_its_weights_are_run_wherever_they_lie(weights, photos, tmp_path):
    folder, path = write_backbone(tmp_path / "vit", weights), tmp_path / "model"
    learner = Learner(folder, size=16)
    learner.learn(photos / "first", epochs=1)
    learner.save(path)
    # By this, the same tensors would have other heads, epsilon and resized positions.
    other = {"model_type": "vit", "num_attention_heads": 4, "num_hidden_layers": 12}
    (folder / "config.json").write_text(json.dumps(other))
    assert Learner.load(path).predict(photos / "test") == learner.predict(photos / "test")


def test_other_weights_under_the_same_name_are_an_error(weights, tmp_path):
    folder, path = write_backbone(tmp_path / "vit", weights), tmp_path / "model"
    Learner(folder).save(path)
    write_backbone(folder, weights | {"norm.bias": weights["norm.bias"] + 1})
    with pytest.raises(EverlearnError, match="not the backbone that this model was taught on"):
        Learner.load(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"version": "4"}, "Upgrade"),
        ({"card": {"method": "future"}}, "newer"),
        ({"card": {"images": 3}}, "damaged"),
        ({"card": {"images": {"third": 1}}}, "damaged"),
        ({"tensors": {"log": np.frombuffer(b"{}", np.uint8)}}, "damaged"),
        ({"card": {"backbone": {"depth": 10**9}}}, "backbone"),
        ({"card": {"preprocessing": {"size": 2**20}}}, "Size"),
        ({"tensors": {"extra": np.zeros(1, np.float32)}}, "extra"),
        ({"tensors": {"head.bias": np.full(2, np.nan, np.float32)}}, "head.bias"),
        ({"tensors": {"head.weight": np.zeros((), np.float32)}}, "head.weight"),
        ({"tensors": {"prompts.current.prompts": np.zeros((5, 9, 256), np.float32)}}, "prompts"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(cps_model, damage, cause):
    rewrite(cps_model, **damage)
    with pytest.raises(EverlearnError, match=cause):
        Learner.load(cps_model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"card": {"images": {"third": 1}}}, "damaged"),
        ({"card": {"pools": [{"after": 99, "statistic": "mean", "length": 2}]}}, "blocks"),
        ({"card": {"pools": [{"after": 1, "statistic": "mean", "length": 0}]}}, "length"),
        ({"tensors": {"parts.hashes": np.zeros((2, 2), np.int64)}}, "hashes"),
        ({"tensors": {"extra": np.zeros(1, np.float32)}}, "extra"),
        ({"tensors": {"fitted.head.counts": np.full(2, np.nan, np.float32)}}, "head.counts"),
        ({"tensors": {"fitted.head.means": np.zeros((), np.float32)}}, "head.means"),
        ({"tensors": {"parts.head.rows": np.zeros((3, 128), np.int8)}}, "head.rows"),
    ],
)
def test_so_is_a_damaged_file_of_the_default_method(model, damage, cause):
    rewrite(model, **damage)
    with pytest.raises(EverlearnError, match=cause):
        Learner.load(model)


def test_a_cut_or_foreign_file_is_refused(model, backbone):
    with pytest.raises(EverlearnError, match="not an everlearn model"):
        Learner.load(backbone / "model.safetensors")
    whole = model.read_bytes()
    for length in (0, 5, 300, len(whole) - 1):
        model.write_bytes(whole[:length])
        with pytest.raises(EverlearnError, match="damaged"):
            Learner.load(model)


def test_the_fitted_head_is_only_a_cache(model, photos, run):
    expected = run("predict", model, photos / "test", "--json")
    metadata, arrays = read_checked(model)
    write_checked(model, metadata, without(arrays, "fitted."))
    assert run("predict", model, photos / "test", "--json")[:2] == expected[:2]


def test_a_damaged_undo_copy_spoils_only_undo(cps_model):
    rewrite(cps_model, tensors={"undo.head.bias": np.zeros(7, np.float32)})
    learner = Learner.load(cps_model)
    with pytest.raises(EverlearnError, match="undo copy is damaged"):
        learner.undo()
    assert learner.classes == ["green", "red"]


@pytest.mark.parametrize("rest", [np.zeros(7, np.float32), np.full(2, np.nan, np.float32)])
def test_the_command_does_not_save_what_a_damaged_undo_copy_gives(rest, cps_model, run):
    run("forget", cps_model, "green")
    rewrite(cps_model, tensors={"undo.head.bias": rest})
    before = cps_model.read_bytes()
    status, _, noted = run("undo", cps_model)
    assert (status, "undo copy is damaged" in noted, cps_model.read_bytes()) == (1, True, before)


def test_any_flipped_bit_cut_or_addition_is_refused(model):
    whole, rng = model.read_bytes(), random.Random(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    for trial in range(600):
        data, place = bytearray(whole), rng.randrange(header if trial % 2 else len(whole))
        if trial % 10:
            data[place] ^= 1 << rng.randrange(8)
        else:
            data[place:] = rng.choice([b"", bytes(len(whole) - place), whole[place:] + b"\0"])
        if data == whole:  # zeros written over zeros
            continue
        model.write_bytes(data)
        with pytest.raises(EverlearnError, match="damaged"):
            read_model(model)


@pytest.mark.parametrize(
    ("method", "card"),
    [
        ("l2p", {"settings": {"prompts.size": 1000, "prompts.length": 256, "prompts.blocks": 12}}),
        ("ft", {"backbone": {"depth": 10**9}}),
        ("ft", {"backbone": {"heads": 0}}),
        ("ft", {"preprocessing": {"size": 2048}}),
    ],
)
def test_a_card_cannot_ask_for_more_memory_than_its_tensors_take(method, card, backbone, tmp_path):
    live_peak_bytes = pytest.importorskip("everlearn.train.planning").live_peak_bytes

    def refused():
        with pytest.raises(EverlearnError, match="damaged"):
            Learner.load(tmp_path / "model")

    Learner(backbone, method=method).save(tmp_path / "model")
    rewrite(tmp_path / "model", card)
    assert live_peak_bytes(refused, "cpu") < 2 * MIB
    assert traced_peak_bytes(refused) < 2 * MIB


def test_a_loaded_model_no_longer_depends_on_its_file(model, photos):
    learner = Learner.load(model)
    expected = learner.predict(photos / "test")
    model.write_bytes(bytes(model.stat().st_size))
    assert learner.predict(photos / "test") == expected


def test_a_solver_that_fails_does_not_make_a_sound_model_damaged(backbone, tmp_path, monkeypatch):
    Learner(backbone, method="slda", device="cpu").save(tmp_path / "model")
    monkeypatch.setattr(np.linalg, "cholesky", failing(RuntimeError("Error in dlopen")))
    with pytest.raises(RuntimeError, match="dlopen"):
        Learner.load(tmp_path / "model", device="cpu")
