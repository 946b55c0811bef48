"""What `Learner` does alike for every method, alone and when threads share it."""

import copy
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest
from helpers.models import same
from helpers.pictures import tinted, write_colours
from PIL import Image

from everlearn import EverlearnError, Learner, SettingError
from everlearn.images.find import find_labelled
from everlearn.images.sources import direct_source
from everlearn.recipes.catalogue import METHODS


@pytest.fixture(params=["model", "cps_model"])
def any_model(request):
    """One on ONNX Runtime, and one on torch."""
    return request.getfixturevalue(request.param)


def test_a_score_does_not_depend_on_the_images_form(any_model, photos):
    learner = Learner.load(any_model)
    together = learner.predict(photos / "test")
    for expected in together[::5]:
        with Image.open(expected.path) as image:
            forms = [expected.path, image, np.asarray(image)]
            for each in learner.predict(forms) + learner.predict(expected.path):
                assert (each.label, each.score) == (
                    expected.label,
                    pytest.approx(expected.score, abs=1e-5),
                )


@contextmanager
def hosts_modes():
    torch = pytest.importorskip("torch")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            yield
            assert torch.is_autocast_enabled("cpu")
            assert (torch.ones(1).dtype, torch.ones(1).is_meta) == (torch.float64, True)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("method", "precision"), [*((name, "float32") for name in METHODS), ("cps", "int8")]
)
def test_the_callers_modes_of_torch_do_not_matter(method, precision, backbone, tmp_path):
    def run(path):
        settings = {"head.width": 50} if method == "ranpac" else {}
        Learner(backbone, method=method, settings=settings).save(path)
        learner = Learner.load(path, memory="60GB", precision=precision)
        for classes in [[0, 1], [2, 3]][: 1 if method == "joint" else 2]:
            learner.learn(tinted(classes, 2), epochs=3, save_to=path)
        return learner.predict(tinted(range(4), 1)[0])

    with hosts_modes():
        inside = run(tmp_path / "inside")
    assert inside == run(tmp_path / "outside")


def test_numpys_whole_numbers_serve_and_booleans_do_not(backbone, photos, tmp_path):
    learner = Learner(backbone, size=np.int64(16))
    with pytest.raises(EverlearnError, match="whole number"):
        learner.learn(photos / "first", seed=True)
    learner.learn(photos / "first", seed=np.int64(1), epochs=np.int64(1))
    learner.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").classes == ["green", "red"]


def test_a_class_may_come_again(cps_model, tmp_path, tensors_of):
    learner = Learner.load(cps_model)
    before = tensors_of(learner)["head.weight"]
    assert learner.learn(write_colours(tmp_path / "again", ["red", "blue"])).new_classes == ["blue"]
    after = tensors_of(learner)["head.weight"]
    assert learner.classes == ["green", "red", "blue"]
    assert np.array_equal(after[0], before[0])
    assert not np.array_equal(after[1], before[1])


def test_unreadable_files_are_skipped_as_if_absent(any_model, tmp_path, tensors_of):
    data = write_colours(tmp_path / "data", ["blue", "yellow"])
    clean = Learner.load(any_model)
    clean.learn(data)
    (data / "blue" / "0.cut.png").write_bytes((data / "blue" / "0.png").read_bytes()[:999])

    learner = Learner.load(any_model)
    report = learner.learn(data)
    assert (report.images, report.new_classes) == (16, ["blue", "yellow"])
    assert [each.path for each in report.skipped] == [str(data / "blue" / "0.cut.png")]
    assert same(tensors_of(learner), tensors_of(clean))
    bad, good = learner.predict([data / "blue" / "0.cut.png", data / "blue" / "0.png"])
    assert (bad.label, "truncated" in bad.error, good.error) == (None, True, None)
    assert learner.evaluate(data).images == 16


def test_an_interrupted_task_changes_nothing(any_model, photos, tensors_of):
    def interrupt(activity, done, total):
        if activity.startswith(("epoch 2", "features")):
            raise KeyboardInterrupt

    learner = Learner.load(any_model)
    before = tensors_of(learner)
    with pytest.raises(KeyboardInterrupt):
        learner.learn(photos / "second", progress=interrupt)
    assert learner.classes == ["green", "red"]
    assert same(tensors_of(learner), before)


def test_too_few_epochs_for_the_prompts_get_a_warning(cps_model, photos, caplog):
    Learner.load(cps_model).learn(photos / "second", epochs=2)
    assert "none is left to train the prompts" in caplog.text


def test_a_model_given_as_the_backbone_is_pointed_to_load(model):
    with pytest.raises(EverlearnError, match=r"Learner\.load"):
        Learner(model)


def test_an_evaluation_says_how_many_are_called_unknown(backbone):
    learner, field = Learner(backbone), tinted(range(3), 10, seed=1, spread=25)
    learner.learn(tinted(range(3), 8))
    unknown = sum(each.unknown for each in learner.predict(field[0]))
    assert 0 < learner.evaluate(field).unknown == unknown / 30


@pytest.mark.parametrize("method", ["auto", "cps"])
def test_a_data_set_is_read_lazily_and_learned_as_its_images_are(
    method, backbone, tensors_of, monkeypatch
):
    torch = pytest.importorskip("torch")
    images, labels = tinted([1, 2], 60)
    alive, counts = weakref.WeakValueDictionary(), []

    def counted(source):
        image = direct_source(source)
        alive[id(image)] = image
        counts.append(len(alive))
        return image

    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, place):
            tensor = torch.tensor(images[place]).permute(2, 0, 1) / 255
            return tensor, torch.tensor(int(labels[place]))

    lazy, held = (Learner(backbone, method=method) for _ in range(2))
    given = find_labelled(Pairs())
    assert not any(isinstance(image, np.ndarray) for image in given.images)
    monkeypatch.setattr("everlearn.images.reader.direct_source", counted)
    lazy.learn(Pairs(), epochs=3)
    assert max(counts) < 20
    held.learn(images, labels, epochs=3)
    assert same(tensors_of(lazy), tensors_of(held))
    assert lazy.evaluate(Pairs()) == held.evaluate(images, labels)


def test_a_data_set_that_can_only_be_iterated_may_have_a_length():
    torch = pytest.importorskip("torch")
    images, labels = tinted([1, 2], 2)

    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return len(images)

        def __iter__(self):
            return zip(images, labels, strict=True)

    assert find_labelled(Stream()).labels == list(labels)


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_a_data_loader_is_pointed_to_its_data_set(batch):
    torch = pytest.importorskip("torch")
    pairs = torch.utils.data.TensorDataset(torch.zeros(6, 3, 8, 8), torch.arange(6) // 3)
    loader = torch.utils.data.DataLoader(pairs, batch_size=batch)
    with pytest.raises(SettingError, match="DataLoader's `dataset`"):
        find_labelled(loader)
    assert find_labelled(loader.dataset).labels == list("000111")


def test_a_data_sets_own_error_reaches_its_author():
    torch = pytest.importorskip("torch")

    class Holed(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, place):
            return {0: (np.zeros((8, 8, 3), np.uint8), "black")}[place]

    with pytest.raises(KeyError, match="1"):
        find_labelled(Holed())


@pytest.fixture
def learner(backbone):
    learner = Learner(backbone, method="slda")
    learner.learn(tinted(range(3), 4))
    return learner


def during(first, second):
    """Start `second` while `first` is in its `progress`, and give it time to overtake."""
    with ThreadPoolExecutor(1) as pool:
        started = []

        def progress(*_):
            if not started:
                started.append(pool.submit(second))
                wait(started, timeout=0.5)

        return first(progress=progress), started[0].result()


def test_two_tasks_take_turns(learner):
    reports = during(
        lambda progress: learner.learn(tinted([3], 4), progress=progress),
        lambda: learner.learn(tinted([4], 4)),
    )
    assert [report.task for report in reports] == [2, 3]
    assert learner.classes == list("01234")


@pytest.mark.parametrize(
    ("change", "classes"),
    [
        (lambda learner: learner.learn(tinted([3], 4)), [0, 1, 2, 3]),
        (lambda learner: learner.forget("0"), [1, 2]),
        (lambda learner: (learner.forget("0"), learner.learn(tinted([3], 4))), [1, 2, 3]),
    ],
)
def test_a_change_during_calibrating_leaves_a_whole_model(change, classes, learner, tmp_path):
    field = tinted(range(3), 4, seed=1)
    during(
        lambda progress: learner.calibrate(field, rate=0.1, progress=progress),
        lambda: change(learner),
    )
    learner.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").evaluate(tinted(classes, 2, spread=1)).accuracy == 1


def test_predictions_go_on_from_the_last_whole_model(learner):
    images, labels = tinted([2], 1)
    answered = threading.Event()

    def progress(*_):
        threading.Thread(target=lambda: learner.predict(images) and answered.set()).start()
        assert answered.wait(60)

    learner.learn(tinted([3], 1), progress=progress)

    def frames():  # the model changes between the call's start and its first image
        learner.forget("0")
        yield from images

    assert [each.label for each in learner.predict(frames())] == labels


def test_a_change_from_inside_another_is_refused_and_not_lost(learner):
    with pytest.raises(SettingError, match="progress"):
        learner.learn(tinted([3], 1), progress=lambda *_: learner.forget("0"))
    assert learner.classes == ["0", "1", "2"]


@pytest.mark.parametrize("method", ["auto", "cps", "ft"])
@pytest.mark.parametrize(
    "copied",
    [copy.copy, copy.deepcopy, lambda learner: pickle.loads(pickle.dumps(learner))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_copy_answers_alike_and_its_changes_are_its_own(copied, method, backbone, tmp_path):
    learner, path = Learner(backbone, method=method, memory="60GB"), tmp_path / "model"
    learner.learn(task := tinted(range(3), 2), epochs=2, save_to=path)
    before, other = learner.predict(task[0]), copied(learner)
    assert other.predict(task[0]) == before
    assert other.undo() == "learning task 1"
    other.learn(tinted([3, 4], 2), epochs=2, save_to=path)
    assert (other.classes, learner.predict(task[0])) == (["3", "4"], before)
    with pytest.raises(EverlearnError, match="Another writer"):
        learner.save(path)
