"""What programs may rely on: the names that the user docs show, listed in `surface.txt`.

A line may be added, and never changed or removed. The code may have other names, and may drop them.
"""

import inspect
import json
import re
from dataclasses import fields

import pytest

pytest.importorskip("torch")

import msgspec
import typer
from helpers.paths import DATA, ROOT

import everlearn
from everlearn import Learner, Predictor, extend, results
from everlearn.bench.experiment import OPTION_NAMES, FileKeys
from everlearn.bench.metrics import MEASURES
from everlearn.bench.profile import Profile
from everlearn.bench.records import RunResult
from everlearn.cli.app import app
from everlearn.export.writing import ExportReport
from everlearn.model.export_metadata import INPUT, Metadata
from everlearn.recipes.catalogue import METHODS
from everlearn.recipes.settings import CHOSEN, configured, kinds_of, settings_of
from everlearn.results import TaskRecord
from everlearn.serve.app import service
from everlearn.serve.served import ServedModel

PROMISED = (DATA / "surface.txt").read_text().splitlines()
REPORTS = (results.TaskReport, results.Prediction, results.Evaluation, results.CalibrationReport)
# The docs show these by where they turn up, and not by their classes' names.
RECORDS = {
    "skipped": results.Skipped,
    "confusions": results.Confusion,
    "history": TaskRecord,
    "everlearn export --json": ExportReport,
    "everlearn profile --json": Profile,
}


def arguments(name, function):
    """By place and by name apart, as the docs may show one and not the other."""
    yield name
    given = [at for at in inspect.signature(function).parameters.values() if at.name != "self"]
    for place, each in enumerate(given, 1):
        needed = " needed" * (each.default is each.empty)
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name} at {place}{needed}"
        yield f"{name} {each.name}{needed}"


def library():
    for module in (everlearn, extend):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    yield from arguments("add_method", extend.add_method)
    for kind in (Learner, Predictor):
        yield from arguments(kind.__name__, kind)
        for name, member in inspect.getmembers(kind):
            if name[0] != "_":
                label = f"{kind.__name__}.{name}"
                yield from arguments(label, member) if callable(member) else [label]
    yield from (f"{kind.__name__}.{field.name}" for kind in REPORTS for field in fields(kind))


def command_line():
    for name, command in typer.main.get_command(app).commands.items():
        for place, each in enumerate(command.params, 1):
            flags = [flag for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"]
            yield from (f"everlearn {name} {at}" for at in flags or [f"{each.metavar} at {place}"])


def routes(served):
    described = service(served, None).openapi()

    def keys(part):
        """Of the schema that it refers to, whose name is not promised."""
        for name in re.findall(r"#/components/schemas/(\w+)", json.dumps(part)):
            yield from described["components"]["schemas"][name]["properties"]
        yield from re.findall(r'"properties": {"(\w+)"', json.dumps(part))  # or of its own

    for path, verbs in described["paths"].items():
        for verb, route in verbs.items():
            yield (name := f"{verb.upper()} {path.replace('{id}', 'ID')}")
            query = [at["name"] for at in route.get("parameters", []) if at["in"] == "query"]
            yield from (f"{name} takes {key}" for key in (*query, *keys(route.get("requestBody"))))
            answer = route["responses"][min(route["responses"])]
            yield from (f"{name} gives {key}" for key in keys(answer))
    yield from (
        f"predictions {key}" for key in keys(described["components"]["schemas"]["Predictions"])
    )


def other_formats(info):
    yield from (f"everlearn info --json {key}" for key in info)
    yield from (f"{place} {at.name}" for place, kind in RECORDS.items() for at in fields(kind))
    yield from (f"onnx {name}" for name in (INPUT, *results.Answers._fields))
    yield from (f"onnx everlearn.{field.name}" for field in fields(Metadata))
    yield from (f"experiment {key}" for key in (*OPTION_NAMES, *FileKeys.__struct_fields__))
    yield from (f"measure {name}" for name in MEASURES)
    yield from (f"results.json runs {name}" for name in RunResult.__struct_fields__)


def names():
    yield from (f"method {name}" for name in METHODS)
    recipes = [at.recipe for at in METHODS.values()]
    recipes.append(configured(METHODS["auto"].recipe, {"prompts": "shared"}))
    yield from (f"setting {name}" for recipe in recipes for name in settings_of(recipe))
    yield from (f"setting {slot}={kind}" for slot in CHOSEN for kind in kinds_of(slot))
    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])


def test_all_that_was_promised_is_there(model, run):
    served = ServedModel(model, Learner.load(model)._loaded, None)
    info = json.loads(run("info", model, "--json")[1])
    found = {*library(), *command_line(), *routes(served), *other_formats(info), *names()}
    assert [line for line in PROMISED if line not in found] == []


def test_only_what_the_user_docs_show_is_promised():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text("utf-8") for page in pages if page.stem != "architecture")
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    shown = set(re.findall(r"[\w+-]+", code))
    # An experiment takes the command's options as keys.
    shown |= {flag[2:].replace("-", "_") for flag in shown if flag.startswith("--")}

    def name_in(line):
        return re.findall(r"[\w+-]+", re.sub(r"( at \d+)?( needed)?$", "", line))[-1]

    assert [line for line in PROMISED if name_in(line) not in shown] == []
