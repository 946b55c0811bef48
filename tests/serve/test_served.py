"""The served model follows its file, whoever changes that."""

from concurrent.futures import ThreadPoolExecutor

from helpers.loopback import until
from helpers.serving import ONE, THREE

from everlearn import EverlearnError, Learner
from everlearn.core.loaded_model import LoadedModel
from everlearn.runtime.files import locked
from everlearn.serve import served


def test_the_command_lines_changes_are_picked_up_and_built_on(client, run, path, cps_model):
    with locked(path):
        started = client.start(THREE, "three")
        assert run("rename", path, "one", "uno")[0] == 0
        assert client.labels(ONE[:1]) == ["uno"]
    assert client.ended(started)["state"] == "done"
    assert client.classes() == ["uno", "two", "three"]
    path.write_bytes(damaged := path.read_bytes()[:-1])
    assert "damaged" in client.get("/health").json()["problem"]
    assert (client.labels(ONE[:1]), client.post("/undo").status_code) == (["uno"], 409)
    assert path.read_bytes() == damaged
    cps_model.replace(path)  # of another method
    assert (client.classes(), client.get("/health").json()["problem"]) == (["green", "red"], None)


def test_a_job_does_not_write_over_a_model_that_was_copied_in_meanwhile(client, gate, path, model):
    started = client.start(THREE, "three")
    until(lambda: client.get("/jobs").json()[-1]["activity"] == "checking images")
    model.replace(path)  # with no lock, as `mv` does
    assert client.classes() == ["green", "red"]  # so another thread has read the new file
    gate.set()
    assert "Another writer" in str(client.ended(started)["error"])
    assert client.classes() == Learner.load(path).classes == ["green", "red"]


def test_changes_from_several_threads_are_all_kept_while_others_read(model, monkeypatch):
    monkeypatch.setattr(served, "PATIENCE", 60)
    shared = served.ServedModel(model, Learner.load(model)._loaded, None)

    def lengthen(draft):
        name = draft.model.card.classes[0]
        draft.rename(name, f"{name}+", merge=False)

    with ThreadPoolExecutor(4) as pool:
        changes = [pool.submit(shared.change, lengthen) for _ in range(20)]
        lengths = []
        while not all(each.done() for each in changes):
            lengths.append(len(shared.current().classes[0]))
    assert [each.exception() for each in changes] == [None] * 20
    assert lengths == sorted(lengths)
    assert shared.current().classes == Learner.load(model).classes == ["green" + "+" * 20, "red"]


def test_a_reload_that_failed_is_tried_again(client, path, run, monkeypatch):
    def fail(*_, **__):
        raise EverlearnError("Out of memory.")

    with monkeypatch.context() as faulty:
        faulty.setattr(LoadedModel, "reopened", fail)
        run("forget", path, "one")
        assert client.classes() == ["one", "two"]
    monkeypatch.setattr(served, "RETRY_SECONDS", 0)
    assert client.classes() == ["two"]
