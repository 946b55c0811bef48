"""Compare everlearn on emulated Arm boards with everlearn on this machine. Run `scripts/arm`.

Each *step* is a function that this file runs on one machine, and whose result comes back as JSON.
A step calls all its commands in one process, as Python takes seconds to start under emulation.
"""

import argparse
import io
import json
import math
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from everlearn import EverlearnError, Learner, Predictor
from everlearn.cli import app
from everlearn.encoders.precision import LEAST_COSINE

ROOT = Path(__file__).resolve().parent.parent
CACHE, DATA = ROOT / ".arm_cache", ROOT / "tests" / "data"
# In int8, a value on the edge of a level may round the other way on another processor.
TOLERANCES = {"float32": 1e-3, "int8": 0.05}
COLOURS = {
    "red": (190, 70, 70),
    "green": (70, 170, 70),
    "blue": (70, 70, 190),
    "yellow": (190, 180, 70),
    "grey": (120, 120, 120),
    "pink": (220, 140, 190),
}
# The fields of `--json` that are compared. Others, such as times, differ from run to run.
COMPARED = {
    *("label", "score", "unknown", "error", "classes", "new_classes", "images", "tasks"),
    *("accuracy", "held_out_accuracy", "per_class", "unknown_after", "agreement", "precision"),
}
CORES = "sys/devices/system/cpu"
PHOTOS_FOR_INT8 = 6


# The steps


def everlearn(*words: object) -> list[dict[str, Any]]:
    """The lines that a command prints with `--json`. It must succeed."""
    sys.argv = ["everlearn", *map(str, words), "--json"]
    with redirect_stdout(io.StringIO()) as printed:
        if status := app.run():
            sys.exit(f"{shlex.join(sys.argv)} ended with status {status}.")
    lines = map(json.loads, printed.getvalue().splitlines())
    return [{name: line[name] for name in COMPARED & line.keys()} for line in lines]


def describe() -> str:
    python, runtime = platform.python_version(), version("onnxruntime")
    return f"{platform.machine()}, Python {python}, ONNX Runtime {runtime}"


def live(inputs: str, outputs: str, precision: str) -> dict[str, Any]:
    """A model's whole life. It leaves `model`, `model.onnx` and `south`, which learned on."""
    given, made, running = Path(inputs), Path(outputs), ("--precision", precision)
    model, export, test = made / "model", made / "model.onnx", given / "test"
    new = ("--backbone", DATA / "dinov2", *running)
    said: dict[str, Any] = {}

    def change(name: str, *words: object) -> None:
        said[name] = everlearn(*words)
        said[f"predict after {name}"] = everlearn("predict", words[1], test, *running)

    change("learn", "learn", model, given / "first", *new)
    change("learn again", "learn", model, given / "second", *running)
    said["eval"] = everlearn("eval", model, test, *running)
    if said["eval"][0]["accuracy"] < 0.9:
        sys.exit(f"The model has not learned its colours: {said['eval']}")
    change("calibrate", "calibrate", model, given / "field", "--rate", 0.2, *running)
    change("rename", "rename", model, "green", "lime")
    change("forget", "forget", model, "red")
    change("undo", "undo", model)
    said["info"] = everlearn("info", model)

    north, south = shutil.copy(model, made / "north"), shutil.copy(model, made / "south")
    change("learn in the north", "learn", north, given / "north", *running)
    change("learn in the south", "learn", south, given / "south", *running)
    change("merge", "merge", made / "merged", north, south)

    said["export"] = everlearn("export", model, export, "--check", test, *running)
    said["predict from the export"] = everlearn("predict", export, test)

    filmed = made / "filmed"
    said["learn a clip"] = everlearn("learn", filmed, given / "red.mp4", "--label", "red", *new)
    change("learn another", "learn", filmed, given / "blue.mp4", "--label", "blue", *running)
    said["watch"] = everlearn("watch", filmed, given / "red-blue.mp4", *running)
    if [event["label"] for event in said["watch"]] != ["red", "blue"]:
        sys.exit(f"`watch` did not see red and then blue: {said['watch']}")

    said["serve"] = serve(shutil.copy(model, made / "served"), given / "north" / "grey", precision)
    return said


def serve(model: Path, photos: Path, precision: str) -> list[Any]:
    """Teach the service some photos, and ask it about them."""
    command = [sys.executable, "-m", "everlearn", "serve", str(model), "--port", "0"]
    files = [("images", photo.read_bytes()) for photo in sorted(photos.iterdir())]
    with subprocess.Popen([*command, "--precision", precision], stdout=subprocess.PIPE) as server:
        try:
            address = server.stdout.readline().decode().split()[-1]
            with httpx.Client(base_url=address, timeout=300, trust_env=False) as web:
                job = web.post("/learn", data={"label": photos.name}, files=files).json()
                while job["state"] in ("waiting", "running"):
                    time.sleep(0.5)
                    job = web.get(f"/jobs/{job['id']}").json()
                if job["state"] != "done":
                    sys.exit(f"The service did not learn: {job}")
                answers = web.post("/predict", files=files).json()["predictions"]
        finally:
            server.terminate()
    return [[each["label"], each["score"], each["unknown"]] for each in answers]


def take_over(inputs: str, outputs: str, precision: str) -> dict[str, Any]:
    """Use what `live` left on some machine: predict, learn on, and merge with its `south`."""
    given, made, running = Path(inputs), Path(outputs), ("--precision", precision)
    with tempfile.TemporaryDirectory() as folder:
        north, merged = shutil.copy(made / "model", folder), Path(folder) / "merged"
        return {
            "predict": everlearn("predict", north, given / "test", *running),
            "predict from the export": everlearn("predict", made / "model.onnx", given / "test"),
            "learn on": everlearn("learn", north, given / "north", *running),
            "merge": everlearn("merge", merged, north, made / "south"),
            "predict after merge": everlearn("predict", merged, given / "test", *running),
        }


def open_stored(inputs: str) -> dict[str, Any]:
    """What the files of released formats answer, and what their `lives.json` recorded."""
    images = np.load(DATA / "format-1" / "images.npy")
    backbones = {"dinov2": DATA / "dinov2", "vit": Path(inputs) / "vit"}
    cases = {}

    def note(case: str, model: Learner | Predictor, recorded: Any, int8: bool = False) -> None:
        found = [[at.label, at.score, at.unknown] for at in model.predict(images)]
        cases[case] = {"found": found, "recorded": recorded, "int8": int8}

    for lives in sorted(DATA.glob("format-*/lives.json")):
        for name, life in json.loads(lives.read_text()).items():
            case, path = f"{lives.parent.name}/{name}", lives.with_name(name)
            if path.suffix == ".onnx":
                note(case, Predictor(path), life["opened"], int8="int8" in name)
                continue
            path, backbone = path.with_suffix(".safetensors"), backbones[life["backbone"]]
            try:
                learner = Learner.load(path, backbone=backbone)
            except EverlearnError as error:
                if "everlearn[train]" in str(error):  # neither machine has torch
                    continue
                raise
            note(case, learner, life["opened"])
            if life["change"] and life["undone"]:
                learner.undo()
                note(f"{case} after undo", learner, life["undone"])
            if "opened in int8" in life:
                learner = Learner.load(path, backbone=backbone, precision="int8")
                note(f"{case} in int8", learner, life["opened in int8"], int8=True)
    return cases


def embed(precision: str, *photos: str) -> list[list[float]]:
    """With the default backbone."""
    return Learner(precision=precision).embed(photos).tolist()


STEPS = {step.__name__: step for step in (describe, live, take_over, open_stored, embed)}


# The machines


@dataclass(frozen=True)
class Machine:
    name: str
    python: Path
    folder: Path

    def run(self, *words: object) -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"EVERLEARN_CACHE": str(self.folder / "cache")}
        # Compiling the libraries at each start would take longer than the step.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment.pop("PYTHONPATH", None)
        command = [self.python, *map(str, words)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def step(self, function: Callable[..., Any], *arguments: object) -> Any:
        done = self.run(__file__, "--step", function.__name__, *arguments)
        if done.returncode:
            sys.exit(f"{done.stderr}{self.name}: {function.__name__} ended with {done.returncode}.")
        return json.loads(done.stdout)


def board(
    name: str,
    folder: Path,
    *,
    cpu: str,
    part: str,
    cores: int = 4,
    online: int = 4,
    packages: tuple[str, ...] = ("packages",),
) -> Machine:
    """QEMU looks for each file under `root` first, so the files there describe the processor."""
    root, debian = folder / "root", CACHE / "debian"
    core = "processor\t: {}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    core += f"CPU part\t: {part}\nCPU revision\t: 1\n\n"
    files = {
        "proc/cpuinfo": "".join(core.format(number) for number in range(online)),
        f"{CORES}/possible": f"0-{cores - 1}\n",
        f"{CORES}/present": f"0-{cores - 1}\n",
        f"{CORES}/online": f"0-{online - 1}\n",
    }
    for number in range(cores):
        files[f"{CORES}/cpu{number}/cpufreq/cpuinfo_max_freq"] = "1500000\n"
    for number in range(online):
        files[f"{CORES}/cpu{number}/topology/physical_package_id"] = "0\n"
        files[f"{CORES}/cpu{number}/topology/cluster_cpus_list"] = f"0-{online - 1}\n"
    for file, text in files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(text)
    (root / "usr").symlink_to(debian / "usr")
    (root / "lib").symlink_to(debian / "lib" if (debian / "lib").exists() else debian / "usr/lib")

    # -0 makes this script Python's `sys.executable`, so that its children are emulated too.
    python, path = folder / "python", ":".join(str(CACHE / each) for each in packages)
    command = ["env", f"PYTHONHOME={debian / 'usr'}", f"PYTHONPATH={path}", "qemu-aarch64-static"]
    command += ["-cpu", cpu, "-L", str(root), "-0", str(python), str(debian / "usr/bin/python3")]
    python.write_text(f'#!/bin/sh\nulimit -c 0\nexec {shlex.join(command)} "$@"\n')
    python.chmod(0o755)
    return Machine(name, python, folder)


# The inputs


def write_inputs(folder: Path) -> Path:
    rng = np.random.default_rng(0)

    def shot(name: str) -> np.ndarray:
        """Each strays from its colour, or all scores would be 1 and comparing them idle."""
        pixels = rng.normal(rng.normal(COLOURS[name], 12), 20, (48, 64, 3))
        return pixels.clip(0, 255).astype(np.uint8)

    known = ["red", "green", "blue", "yellow"]
    sets = {"first": known[:2], "second": known[2:], "field": known, "test": list(COLOURS)}
    for task, names in (sets | {"north": ["grey"], "south": ["pink"]}).items():
        for name in names:
            (folder / task / name).mkdir(parents=True)
            for number in range(4 if task == "test" else 10):
                Image.fromarray(shot(name)).save(folder / task / name / f"{number}.jpg")
    for clip in ("red", "blue", "red-blue"):
        write_clip(folder / f"{clip}.mp4", [shot(at) for at in clip.split("-") for _ in range(30)])
    write_vit(folder / "vit")
    return folder


def write_clip(path: Path, frames: list[np.ndarray]) -> None:
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def write_vit(folder: Path) -> None:
    """The other miniature backbone, on which some of the stored models were taught."""
    folder.mkdir()
    arrays = load_file(DATA / "known_answers.safetensors")
    weights = {name[4:]: array for name, array in arrays.items() if name.startswith("vit.")}
    save_file(weights, folder / "model.safetensors")
    config = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": {"num_heads": 2},
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (folder / "config.json").write_text(json.dumps(config))


# The checks. Each yields whether it passed, and a line for the reader.

Checks = Iterator[tuple[bool, str]]


def pairs(found: Any, expected: Any, place: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The values at the same places in two results, as far down as their shapes agree."""
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        for name in found:
            yield from pairs(found[name], expected[name], f"{place}/{name}")
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for number, pair in enumerate(zip(found, expected, strict=True)):
            yield from pairs(*pair, f"{place}/{number}")
    else:
        yield place, found, expected


def compared(title: str, found: Any, expected: Any, precision: str) -> tuple[bool, str]:
    wrong, differences = [], []
    for place, one, other in pairs(found, expected):
        if isinstance(one, float) and isinstance(other, float):
            differences.append(abs(one - other))
            agree = differences[-1] <= TOLERANCES[precision]
        else:
            agree = one == other
        if not agree:
            wrong.append(f"\n    {place}: {one}, and not {other}")
    figures = f"{len(differences)} figures within {max(differences, default=math.nan):.1e}"
    return bool(differences) and not wrong, f"{title} in {precision}: {figures}{''.join(wrong)}"


def check_lives(x86: Machine, boards: list[Machine], inputs: Path) -> Checks:
    for precision in TOLERANCES:
        for machine in (x86, *boards):
            (machine.folder / precision).mkdir()
        on_x86 = (inputs, x86.folder / precision, precision)
        life, taken_over = x86.step(live, *on_x86), x86.step(take_over, *on_x86)
        for arm in boards:
            on_arm = (inputs, arm.folder / precision, precision)
            yield compared(f"{arm.name}, a whole life", arm.step(live, *on_arm), life, precision)
            found = arm.step(take_over, *on_x86)
            yield compared(f"{arm.name}, files from x86", found, taken_over, precision)
            found, expected = x86.step(take_over, *on_arm), arm.step(take_over, *on_arm)
            yield compared(f"x86, files from the {arm.name}", found, expected, precision)


def check_stored(arm: Machine, inputs: Path) -> Checks:
    cases = arm.step(open_stored, inputs)
    for precision in TOLERANCES:
        chosen = {name: at for name, at in cases.items() if at["int8"] == (precision == "int8")}
        found = {name: case["found"] for name, case in chosen.items()}
        recorded = {name: case["recorded"] for name, case in chosen.items()}
        yield compared(f"{arm.name}, {len(chosen)} stored cases", found, recorded, precision)


def check_offline_cores(folder: Path, inputs: Path) -> Checks:
    """An Orin Nano has six cores, of which its lowest power mode leaves four online."""

    def predict(online: int, *packages: str) -> subprocess.CompletedProcess[str]:
        own = folder / f"orin-{online}-{packages[0]}"
        # QEMU has no Cortex-A78AE, and this is the nearest.
        described = {"cpu": "cortex-a76", "part": "0xd42", "cores": 6, "online": online}
        orin = board("Orin", own, **described, packages=packages)
        export = DATA / "format-2" / "auto-int8.onnx"
        return orin.run("-m", "everlearn", "predict", export, inputs / "test" / "red")

    done = predict(6, "jetpack-6", "packages")
    yield done.returncode == 0, f"Orin, all cores, ONNX Runtime 1.23.2: status {done.returncode}"
    done = predict(4, "packages")
    yield done.returncode == 0, f"Orin, cores offline, the newest: status {done.returncode}"
    done = predict(4, "jetpack-6", "packages")
    refused = done.returncode == 1 and "nvpmodel" in done.stderr
    yield refused, f"Orin, cores offline, ONNX Runtime 1.23.2: {done.stderr.strip()}"


def check_int8(x86: Machine, boards: list[Machine], folder: Path) -> Checks:
    every = sorted(at for at in folder.rglob("*") if at.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not every:
        sys.exit(f"There are no JPEG or PNG photos under {folder}.")
    photos = every[:: math.ceil(len(every) / PHOTOS_FOR_INT8)]

    def directions(machine: Machine, precision: str) -> np.ndarray:
        features = np.array(machine.step(embed, precision, *photos))
        return features / np.linalg.norm(features, axis=1, keepdims=True)

    def agreement(title: str, one: np.ndarray, other: np.ndarray, least: float) -> tuple[bool, str]:
        cosines = (one * other).sum(axis=1)
        figures = f"from {cosines.min():.6f} to {cosines.max():.6f} on {len(photos)} photos"
        return bool(cosines.min() >= least), f"{title}: cosines {figures}"

    reference = directions(x86, "float32")  # first, as this downloads the backbone
    yield agreement("x86, int8 to float32", directions(x86, "int8"), reference, LEAST_COSINE)
    for arm in boards:
        full = directions(arm, "float32")
        yield agreement(f"{arm.name}, float32 to x86's", full, reference, 0.9999)
        yield agreement(f"{arm.name}, int8 to float32", directions(arm, "int8"), full, LEAST_COSINE)


def checks(folder: Path, photos: Path | None) -> Checks:
    (folder / "x86").mkdir()
    x86 = Machine("x86", Path(sys.executable), folder / "x86")
    boards = [
        board("Pi 4", folder / "pi-4", cpu="cortex-a72", part="0xd08"),
        board("Pi 5", folder / "pi-5", cpu="cortex-a76", part="0xd0b"),
    ]
    for machine in (x86, *boards):
        print(f"{machine.name}: {machine.step(describe)}", flush=True)
    if photos:
        yield from check_int8(x86, boards, photos)
        return
    inputs = write_inputs(folder / "inputs")
    yield from check_lives(x86, boards, inputs)
    for arm in boards:
        yield from check_stored(arm, inputs)
    yield from check_offline_cores(folder, inputs)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/arm", description=__doc__.partition(" Run")[0])
    parser.add_argument(
        "--photos",
        type=Path,
        metavar="FOLDER",
        help="instead, compare the default backbone's features in int8 and in float32, on "
        f"{PHOTOS_FOR_INT8} of the photos under this folder",
    )
    parser.add_argument("--step", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        name, *arguments = options.step
        print(json.dumps(STEPS[name](*arguments)))
        return 0
    failures = 0
    with tempfile.TemporaryDirectory(prefix="everlearn-arm-") as folder:
        for passed, line in checks(Path(folder), options.photos):
            print("ok    " if passed else "FAILED", line, flush=True)
            failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
