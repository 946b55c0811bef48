"""Each meter against a stand-in that prints what its documentation or public logs show."""

import json
import os
import sys
import time
from types import SimpleNamespace

import pytest
from helpers.marks import needs_torch

from everlearn.runtime import energy
from everlearn.runtime.device import CPU

PMIC = """ VDD_CORE_A current(7)=10.00000000A
 3V3_SYS_A current(1)=0.50000000A
 VDD_CORE_V volt(15)=0.90000000V
 3V3_SYS_V volt(9)=3.30000000V
 EXT5V_V volt(24)=5.10000000V"""


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """One with no meter, until a test puts one here."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)


def zone(folder, name, count):
    folder.mkdir(exist_ok=True)
    for file, value in {"name": name, "energy_uj": count, "max_energy_range_uj": 10**7}.items():
        (folder / file).write_text(f"{value}\n")


@pytest.mark.parametrize(
    ("line", "watts"),
    [
        ("RAM 9/3956MB thermal@36.25C POM_5V_IN 1022/900 POM_5V_GPU 0/0 POM_5V_CPU 204/204", 1.022),
        ("VDD_IN 4067/4000 VDD_CPU_GPU_CV 738/738 VDD_SOC 1353/1353", 4.067),
        ("VDD_IN 12479mW/100mW VDD_CPU_GPU_CV 4667mW/4667mW VDD_SOC 2817mW/2817mW", 12.479),
        ("VDD_GPU_SOC 4940mW/1mW VDD_CPU_CV 988mW/1mW VIN_SYS_5V0 4442mW/1mW", 10.37),
        ("VDD_GPU_SOC 5139mW/1mW/2mW VDD_CPU_CV 3268mW/1mW/2mW VIN_SYS_5V0 5500mW/1mW/2mW", 13.907),
        ("RAM 9/3956MB VDD_GPU_SOC 4940mW/1mW", None),
    ],
)
def test_tegrastats_lines_give_the_boards_present_total(line, watts):
    assert energy.tegrastats_watts(line) == watts


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
@pytest.mark.parametrize(
    ("program", "script", "watts"),
    [
        (
            "tegrastats",
            "echo 'VDD_IN 4000/1'; echo 'VDD_IN 6000/1'; : >$0.said; exec /bin/sleep 60",
            5,
        ),
        ("vcgencmd", f"echo '{PMIC}'; : >$0.said", 10.65),
        ("vcgencmd", "echo 'Command not registered'; : >$0.said", None),
    ],
)
def test_power_is_averaged_over_the_time(program, script, watts, tmp_path, monkeypatch):
    (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / program).chmod(0o755)
    monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=iter([10, 12]).__next__))
    with energy.measuring(CPU) as found:
        while not (tmp_path / f"{program}.said").exists():
            time.sleep(0.01)
    assert found.joules == (watts and pytest.approx(2 * watts))


def test_rapl_sums_the_packages_alone_and_allows_for_a_wrap(tmp_path):
    zones = {"0": "package-0", "0:0": "core", "1": "package-1", "2": "psys"}
    for place, name in zones.items():
        zone(tmp_path / f"intel-rapl:{place}", name, 9_000_000)
    with energy.measuring(CPU) as found:
        for place, name in zones.items():
            zone(tmp_path / f"intel-rapl:{place}", name, 500_000 if place == "0" else 9_250_000)
    assert (found.joules, found.meter) == (1.75, "RAPL")


@needs_torch
def test_nvml_is_asked_for_the_gpu_that_torch_uses(monkeypatch):
    import torch

    from everlearn.train.gpu import Gpu

    counts = {"GPU-abc": iter([1000, 3500])}
    nvml = SimpleNamespace(nvmlInit=int, nvmlShutdown=int, nvmlDeviceGetHandleByUUID=counts.get)
    nvml.nvmlDeviceGetTotalEnergyConsumption = next
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    gpus = {torch.device("cuda:1"): SimpleNamespace(name="", uuid="abc", is_integrated=False)}
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.get)
    with energy.measuring(Gpu(1)) as found:
        pass
    assert (found.joules, found.meter) == (2.5, "NVML")


@pytest.mark.parametrize("fault", ["absent", "unreadable", "still", "lost"])
def test_without_a_working_meter_there_is_no_figure(fault, tmp_path):
    package = tmp_path / "intel-rapl:0"
    if fault != "absent":
        zone(package, "package-0", "denied" if fault == "unreadable" else 5)
    with energy.measuring(CPU) as found:
        if fault == "lost":
            (package / "energy_uj").unlink()
    assert found == energy.Energy(None, None)


def test_learn_and_profile_report_energy(run, backbone, photos, tmp_path, monkeypatch):
    learn = ("learn", tmp_path / "model", photos / "first", "--backbone", backbone)
    profile = ("profile", "--backbone", backbone, "--repeats", 1, "--method", "ncm")
    for words in (learn, profile):
        assert "not available" in run(*words, "--device", "cpu")[1]
    zone(tmp_path / "intel-rapl:0", "package-0", 0)
    monkeypatch.setattr(energy, "pairwise", lambda _: [(0, 3_000_000)])
    (tmp_path / "model").unlink()  # or the same photos would be no task
    assert json.loads(run(*learn, "--device", "cpu", "--json")[1])["energy_joules"] == 3
    steps = json.loads(run(*profile, "--device", "cpu", "--json")[1])["steps"]
    assert steps[0]["energy_joules"] == 1.5


def test_the_rails_of_a_jetson_thor():
    line = "VDD_GPU 2372mW/2372mW VDD_CPU_SOC_MSS 5930mW/5930mW VIN_SYS_5V0 5100mW/5100mW"
    assert energy.tegrastats_watts(line) == pytest.approx(13.402)
