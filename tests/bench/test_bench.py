"""`everlearn bench`: its measures, its sweeps and its report."""

import csv
import json
import os
import re
import shutil
import sys
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

from everlearn import EverlearnError, Learner
from everlearn.bench import launchers, metrics, probes, report
from everlearn.bench import run as one_run
from everlearn.bench.experiment import load_experiment
from everlearn.core.loaded_model import LoadedModel
from everlearn.core.model_file import ModelFile
from everlearn.model.epoch_file import EpochFile
from everlearn.recipes.catalogue import recipe_of

MATRIX = [[0.6], [0.9, 0.8], [0.5, 0.7, 0.9]]
# Starts each job of an array at once, as Slurm would on other machines. Like Slurm, it runs a copy
# of the script, because submitit moves the original as soon as sbatch returns.
SBATCH = """#!/bin/sh
here=$(dirname "$0")
cp "$1" "$here/script"
echo "JobID|State|NodeList" >"$here/states"
for task in 0 1; do
  export SLURM_JOB_ID=$$$task SLURM_ARRAY_JOB_ID=$$ SLURM_ARRAY_TASK_ID=$task
  (/bin/sh "$here/script" || echo "$$_$task|FAILED|node" >>"$here/states") >/dev/null 2>&1 &
done
echo Submitted batch job $$
"""
SACCT = '#!/bin/sh\ncat "$(dirname "$0")/states"\n'
SRUN = '#!/bin/sh\nwhile [ "${1#/*python}" = "$1" ]; do shift; done\nexec "$@"\n'


@pytest.fixture
def bench(run, backbone, data_set, tmp_path):
    """Its status, results.json, and what it printed."""

    def bench(*words, data=data_set, out=tmp_path / "out"):
        status, said, noted = run("bench", data, "--backbone", backbone, "--out", out, *words)
        file = out / "results.json"
        return status, json.loads(file.read_text()) if file.exists() else None, said + noted

    return bench


@pytest.fixture
def quick(light_runs, monkeypatch):
    """With no figures either."""
    monkeypatch.setattr(report, "_figures", lambda *_: [])


@pytest.fixture
def runs_do(tmp_path, monkeypatch):
    """Puts a shell script in the place of each run's process."""
    if os.name != "posix":
        pytest.skip("needs a shell")

    def runs_do(script):
        (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(python))

    return runs_do


def test_the_scores_by_hand():
    assert metrics.average_accuracy(MATRIX) == pytest.approx(0.7)
    assert metrics.forgetting(MATRIX) == pytest.approx((0.4 + 0.1) / 2)
    assert metrics.stepwise_forgetting(MATRIX) == pytest.approx((-0.3 + (0.4 + 0.1) / 2) / 2)
    assert metrics.forgetting([[0.5], [0.7, 1]]) == pytest.approx(-0.2)
    assert metrics.forgetting([[1, 1]]) is metrics.stepwise_forgetting([[1]]) is None


def test_a_run_is_what_a_user_of_learner_gets(bench, backbone, data_set, tmp_path, light_runs):
    status, results, said = bench("--method", "cps,joint", "--seeds", "3,4", "--epochs", 3)
    learner, matrix, tasks = Learner(backbone, method="cps"), [], [range(3), range(3, 5)]

    def files(split, task):
        found = [file for at in task for file in sorted((data_set / split / f"c{at}").iterdir())]
        return found, [file.parent.name for file in found]

    for done, task in enumerate(tasks, 1):
        learner.learn(files("train", task), epochs=3, seed=3)
        matrix.append([learner.evaluate(files("test", old)).accuracy for old in tasks[:done]])
    first, second, joint, _ = results["runs"]
    assert (status, first["matrix"], list(map(len, joint["matrix"]))) == (0, matrix, [2])
    both = [first["acc"], second["acc"]]
    assert results["summary"][0]["acc"] == {"mean": fmean(both), "deviation": stdev(both)}
    assert f"{100 * fmean(both):.2f} ± {100 * stdev(both):.2f}" in said
    assert first["environment"]["backbone_sha256"] == learner._loaded.card.backbone.sha256
    assert first["settings"]["training.epochs"] == 3
    html = (tmp_path / "out" / "report.html").read_text()
    links = re.findall(r'(?:src|href)="([^;,]*)', html)
    assert links == ["data:", *["data:image/svg+xml"] * 4, "data:image/png"]


def test_each_run_has_a_process_and_one_that_fails_ends_no_other(bench, tmp_path):
    status, results, said = bench("--method", "cps,slda", "--tasks", 5, "--jobs", 2)
    assert (status, [run["status"] for run in results["runs"]]) == (1, ["failed", "finished"])
    assert "one class" in results["runs"][0]["error"]
    assert "one class" in (tmp_path / "out" / "report.html").read_text()
    assert "shared a machine" in said
    assert results["runs"][1]["tasks"][0]["energy_joules"] is None


def test_a_run_that_is_killed_is_reported(bench, runs_do):
    runs_do("kill -9 $$")
    status, results, _ = bench("--seeds", "0,1")
    assert (status, ["memory runs out" in run["error"] for run in results["runs"]]) == (1, [1, 1])


def test_killing_a_sweep_stops_its_run(bench, runs_do, tmp_path):
    runs_do(f"echo $$ > {tmp_path / 'pid'}; sleep 0.2; kill $PPID; exec sleep 60")
    status, _, said = bench()
    assert (status, "Interrupted" in said) == (130, True)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("stopped_in", ["learn_task", "write"])
def test_a_stopped_sweep_repeats_nothing_and_ends_the_same(
    bench, quick, tmp_path, monkeypatch, stopped_in
):
    words, calls = ("--method", "slda,cps", "--epochs", 3), {"learn_task": 0, "write": 0}
    _, unbroken, _ = bench(*words, out=tmp_path / "unbroken")

    def count(owner, name):
        method = getattr(owner, name)

        def counted(*given, **options):
            calls[name] += 1
            if (name, calls[name]) == (stopped_in, 4):
                raise KeyboardInterrupt
            return method(*given, **options)

        monkeypatch.setattr(owner, name, counted)

    count(one_run, "learn_task")
    count(ModelFile, "write")
    status, results, _ = bench(*words)
    assert (status, [run["status"] for run in results["runs"]]) == (130, ["finished", "waiting"])
    for _ in range(2):
        status, results, _ = bench(*words)
        assert (status, calls["learn_task"]) == (0, 5)
    for ours, theirs in zip(results["runs"], unbroken["runs"], strict=True):
        assert ours["matrix"] == theirs["matrix"]
        assert [task["flops"] for task in ours["tasks"]] == [t["flops"] for t in theirs["tasks"]]
    assert not list(tmp_path.rglob("model.safetensors"))


def test_testing_at_the_end_alone_gives_the_same_last_row(bench, quick, monkeypatch):
    [whole] = bench("--method", "slda")[1]["runs"]
    with monkeypatch.context() as faulty:  # so that it is resumed with nothing left to learn
        faulty.setattr(probes, "inference_cost", None)
        assert bench("--method", "slda", "--final-only")[0] == 1
    [final] = bench("--method", "slda", "--final-only")[1]["runs"]
    assert (final["matrix"], final["fgt"], len(final["tasks"])) == (whole["matrix"][-1:], None, 2)


def test_a_run_on_data_that_has_changed_is_done_again(bench, quick, data_set, tmp_path):
    data = shutil.copytree(data_set, tmp_path / "data")
    for images in (15, 14):
        _, results, _ = bench("--method", "ncm", data=data)
        assert results["runs"][0]["tasks"][0]["images"] == images
        (data / "train" / "c0" / "000.png").write_text("broken")


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    if os.name != "posix":
        pytest.skip("needs a shell")
    for name, script in {"sbatch": SBATCH, "srun": SRUN, "sacct": SACCT}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(launchers, "SLURM_POLL_SECONDS", 0.1)


def test_a_sweep_goes_to_slurm_as_an_array(bench, quick, slurm, tmp_path):
    status, results, _ = bench("--method", "ncm,slda", "--slurm", "gres=gpu:1", "--slurm", "time=9")
    assert (status, [run["status"] for run in results["runs"]]) == (0, ["finished"] * 2)
    asked = re.findall(r"#SBATCH (\S+)", (tmp_path / "script").read_text())
    assert {"--gres=gpu:1", "--time=9", "--array=0-1%2"} <= set(asked)


def test_a_slurm_job_that_dies_without_a_result_fails_its_run_alone(bench, quick, slurm, tmp_path):
    dying = SRUN.replace("exec", '[ "$SLURM_ARRAY_TASK_ID" = 0 ] && exec')
    (tmp_path / "srun").write_text(dying)
    status, results, said = bench("--method", "ncm,slda", "--slurm", "time=9")
    assert (status, [run["status"] for run in results["runs"]]) == (1, ["finished", "failed"])
    assert "Its job failed" in said


def test_settings_go_to_the_methods_that_have_them(bench, quick):
    words = ("--set", "prompts.length=4", "--set", "slda:training.rate=0.5", "--epochs", 1)
    _, results, _ = bench("--method", "coda,slda", *words, "--sweep", "prompts.blocks=1,2")
    names = ("prompts.length", "prompts.blocks", "training.rate")
    found = [[run["settings"].get(name) for name in names] for run in results["runs"]]
    assert found == [[4, 1, 0.001], [4, 2, 0.001], [None, None, 0.5]]
    assert [len(line["sweep"]) for line in results["summary"]] == [1, 1, 0]


def test_what_puts_a_table_in_doubt_is_said_with_it(bench, quick, tmp_path):
    rows = "[[rows]]\nname = 'A'\n[[rows]]\nname = 'B'\nset = ['tokens=uniform']"
    (file := tmp_path / "own.toml").write_text(f"method = 'cps'\n{rows}")
    _, results, _ = bench("--experiment", file, "--set", "tokens=top-k", "--epochs", 1)
    assert results["caveats"][1:3] == [
        "A and B are the same run.",
        "cps: With 1 epoch(s), none is left to train the prompts.",
    ]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--method", "cps,nope"], "known methods are"),
        (["--set", "tokens.drip=1"], "takes tokens.drip=1"),
        (["--set", "csp:tokens.drop=0.1"], "no method 'csp'"),
        (["--sweep", "tokens.drop"], "A sweep is"),
        (["--seeds", "0-3"], "such as 0,1,2"),
        (["--by", "colour"], "colour"),
        (["--precision", "int4"], "Choose from"),
        (["--memory", "lots"], "900MB"),
        (["--jobs", 2, "--slurm", "time=1"], "Choose one"),
        (["--experiment", "table-99"], "--list"),
    ],
)
def test_a_wrong_call_starts_nothing(bench, words, advice):
    status, results, said = bench(*words)
    assert (status, results, advice in said) == (2, None, True)


def test_names_are_inert_in_every_form_of_table(bench, light_runs, tmp_path):
    name = r"=1|<b>$\x_&%"
    (file := tmp_path / "own.toml").write_text(f"[[rows]]\nname = '{name}'\nmethod = 'ncm'")
    assert bench("--experiment", file)[0] == 0
    read = {end: (tmp_path / "out" / f"results.{end}").read_text() for end in ("csv", "md", "tex")}
    assert list(csv.reader(read["csv"].splitlines()))[1][0] == f"'{name}"
    assert r"| =1\|\<b>\$\\x\_\&% |" in read["md"]
    assert r"=1\textbar{}\textless{}b\textgreater{}\$\textbackslash{}x\_\&\% & 1 &" in read["tex"]
    assert "<b>$" not in (tmp_path / "out" / "report.html").read_text()


def test_a_passing_fault_on_resuming_costs_no_task(bench, quick, monkeypatch):
    def fail(*_, **__):
        raise EverlearnError("Out of memory.")

    for owner, name in ((probes, "inference_cost"), (LoadedModel, "of")):
        with monkeypatch.context() as faulty:
            faulty.setattr(owner, name, fail)
            assert bench("--method", "ncm")[0] == 1
    monkeypatch.setattr(one_run, "learn_task", fail)
    assert bench("--method", "ncm", "--strict")[0] == 0


def test_results_are_never_put_among_the_classes(bench, data_set, tmp_path):
    copy = shutil.copytree(data_set, tmp_path / "data")
    for data in (copy, copy / "train"):
        assert bench(data=data, out=copy / "train" / "out")[:2] == (2, None)


def test_two_sweeps_make_a_heat_map_and_a_third_is_averaged(bench, light_runs, tmp_path):
    axes = ("head.score=linear,cosine", "head.features=class", "head.shrinkage=0.01,1")
    _, results, _ = bench("--method", "slda", *(word for at in axes for word in ("--sweep", at)))
    first, second = (run["acc"] for run in results["runs"][:2])
    assert results["summary"][0]["acc"] == {"mean": fmean([first, second]), "deviation": None}
    assert (len(results["summary"]), len(list(tmp_path.rglob("*-sweep.svg")))) == (2, 1)


def test_a_sweep_touches_only_the_files_that_it_wrote(bench, light_runs, tmp_path):
    out = tmp_path / "out"
    (out / "report-figures").mkdir(parents=True)
    (mine := out / "report-figures" / "mine.png").write_text("mine")
    for name in ("results.csv", "results.md"):  # the user's own, and then ours with their edits
        (out / name).write_text("mine")
        status, _, said = bench("--method", "ncm", out=out)
        assert (status, name in said, (out / name).read_text()) == (1, True, "mine")
        (out / name).unlink()
        assert bench("--method", "ncm", out=out)[0] == 0
    kept = shutil.copy(next(mine.parent.glob("*.svg")), mine.with_suffix(".svg"))
    assert bench("--method", "slda", "--final-only", out=out)[0] == 0
    assert kept.exists()
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_experiment_that_is_not_utf_8_is_told_so(encoding, run, tmp_path):
    (file := tmp_path / "mine.toml").write_text('title = "Café"', encoding)
    status, _, noted = run("bench", "--experiment", file, "--dry-run")
    assert (status, "not UTF-8, as TOML must be" in noted) == (2, True)


def test_a_table_is_headed_by_its_data_and_a_published_figure_needs_its_own(bench, quick, tmp_path):
    words = ("--experiment", "cps-comparison", "--method", "cps", "--epochs", 1, "--seeds", 0)
    _, results, said = bench(*words, "--size", 32, "--tasks", 2, "--images", 3)
    name = Path(results["runs"][0]["protocol"]["data"]).name
    heading = f"{name}, up to 3 training images a class, 2 tasks, with the settings of"
    assert [line.startswith(heading) for line in said.splitlines() if "CUB" in line[-9:]] == [True]
    assert [cell["published"] for cell in results["summary"]] == [{}] * 3
    for file in ("results.csv", "results.md", "results.tex", "report.html"):
        text = (tmp_path / "out" / file).read_text("utf-8")
        assert (heading in text, "66.89" in text) == (True, False)


def test_naming_a_columns_data_runs_that_column_alone():
    def cells(name, **given):
        found = load_experiment(name, ["cps"], given).cells
        return [(cell.heading, cell.published.get("acc")) for cell in found]

    assert cells("cps-comparison", data="cifar100") == [("CIFAR-100, 10 tasks", 66.89)]
    assert cells("cps-comparison", data="cifar100", classes=20)[0][1] is None
    assert cells("cps-ablation")[-1] == ("ImageNet-R, 10 tasks", 49.28)
    assert cells("cps-ablation", data="cifar100")[-1] == ("CIFAR-100, 10 tasks", None)


def test_the_papers_experiments_keep_the_papers_settings():
    for cell in load_experiment("os-table-1", ["ft", "er", "lwf", "joint"], {}).cells:
        training, images = cell.runs[0].recipe.training, cell.runs[0].recipe.images
        assert (training.rate, training.head_rate) == (5e-5, 0)
        assert images.training_filter == images.test_filter == "bilinear"
    images = load_experiment("cps-comparison", ["cps"], {}).cells[0].runs[0].recipe.images
    assert (images.training_filter, images.test_filter) == ("bilinear", "bicubic")
    for name in ("cps-comparison", "cps-cost"):
        cells = load_experiment(name, ["c-prompt"], {}).cells
        assert {cell.runs[0].recipe.prompts.length for cell in cells} == {50}


def test_another_image_of_the_same_size_repeats_a_run(bench, quick, data_set, tmp_path):
    data = shutil.copytree(data_set, tmp_path / "data")
    Image.new("RGB", (32, 32), "red").save(file := data / "train" / "c0" / "odd.bmp")
    assert "finished before" not in bench(data=data)[2]
    assert "finished before" in bench(data=data)[2]
    stat = file.stat()
    Image.new("RGB", (32, 32), "blue").save(file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "finished before" not in bench(data=data)[2]


def test_a_final_model_is_kept_if_asked_for(bench, quick, data_set, tmp_path):
    assert bench()[0] == 0
    assert not list(tmp_path.glob("out/runs/*/model.safetensors"))
    [run] = bench("--keep-models")[1]["runs"]
    learner = Learner.load(tmp_path / "out" / "runs" / run["id"] / "model.safetensors")
    assert (len(learner.classes), learner.info().tasks) == (5, 2)
    assert "finished before" in bench("--keep-models")[2]


def test_a_kept_model_that_was_taught_since_is_never_replaced(bench, quick, data_set, tmp_path):
    shutil.copytree(data_set, data := tmp_path / "data")
    image = min(file for file in (data / "test").rglob("*.*"))
    for colour in ("red", "blue"):  # each repeats the run, and the second replaces a kept model
        Image.new("RGB", (32, 32), colour).save(image)
        status, results, said = bench("--keep-models", data=data)
        model = tmp_path / "out" / "runs" / results["runs"][0]["id"] / "model.safetensors"
        assert (status, f"the model is {model}" in said) == (0, True)
    learner = Learner.load(model)
    learner.learn(Image.new("RGB", (32, 32), "green"), "mine")
    learner.save(model)
    Image.new("RGB", (32, 32), "white").save(image)
    for words in ((), ("--keep-models",)):
        status, _, said = bench(*words, data=data)
        assert (status, "would be lost" in said) == (1, True)
        assert "mine" in Learner.load(model).classes


def test_the_use_of_a_pool_is_reported(bench, quick):
    methods = "l2p,dual-prompt,os-prompt,c-prompt,slda"
    _, results, said = bench("--method", methods, "--epochs", 1, "--set", "prompts.second_block=2")
    shapes = [{len(block) for block in run["pool_use"]} for run in results["runs"]]
    assert shapes == [{30}, {2}, {20}, {2}, set()]
    assert all(sum(at) == pytest.approx(1) for run in results["runs"] for at in run["pool_use"])
    assert "Pool in use (%)" in said
    use, recipe = [[0.172] * 5 + [0.0056] * 25], recipe_of("l2p")
    assert probes.collapse_warning(use, recipe) == "5 of 30 prompts take 86% of the choices."
    assert probes.collapse_warning([[1 / 30] * 30], recipe) is None


def test_a_task_that_is_cut_short_goes_on_from_its_last_epoch(bench, quick, tmp_path, monkeypatch):
    words, write, epochs = ("--method", "cps", "--epochs", 4), EpochFile.write, []
    [unbroken] = bench(*words, out=tmp_path / "unbroken")[1]["runs"]

    def counted(file, arrays):
        write(file, arrays)
        epochs.append(int(arrays["epochs"]))
        if len(epochs) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(EpochFile, "write", counted)
    monkeypatch.setattr(one_run, "SECONDS_BETWEEN_SAVES", 0)
    assert bench(*words)[0] == 130
    _, results, said = bench(*words)
    [run] = results["runs"]
    assert (epochs, run["matrix"]) == ([1, 2, 3, 4] * 2, unbroken["matrix"])
    assert "Task 1 was resumed" in said
    assert results["summary"][0]["seconds"]["mean"] == run["tasks"][1]["seconds"]


def test_slurms_forms_of_time_and_a_suspended_job(tmp_path):
    forms = {"90": 90, "1:30": 2, "2:00:00": 120, "1-2": 1560, "1-0:30": 1470, "0-0:0:1": 1}
    assert {form: launchers.slurm_minutes(form) for form in forms} == forms
    with pytest.raises(EverlearnError, match="cannot be '2h'"):
        launchers.slurm_minutes("2h")
    paths = SimpleNamespace(result_pickle=tmp_path / "none")
    for state, ended in (("SUSPENDED", False), ("FAILED", True)):
        assert (
            launchers._has_ended(SimpleNamespace(done=lambda: True, paths=paths, state=state))
            == ended
        )


def test_a_copy_of_a_public_set_may_be_a_folder_of_its_name(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cifar100").mkdir()
    asked = []
    monkeypatch.setattr(
        "everlearn.cli.bench._list_runs", lambda experiment, *_: asked.append(experiment)
    )
    words = ("--experiment", "cps-comparison", "--method", "cps", "--seeds", 0, "--dry-run")
    assert run("bench", "cifar100", "--copy", "cifar100", *words)[0] == 0
    [only] = asked[0].runs.values()
    assert (only.protocol.data, only.settings["training.epochs"]) == ("cifar100", 20)
