"""Energy, from whichever meter this machine has. Without one it is None, and never a guess."""

import logging
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from everlearn.errors import cause_of
from everlearn.runtime.device import Device

TEGRASTATS_MILLISECONDS = 100
# Seconds between samples. Each of a Raspberry Pi's starts a program. RAPL's counter wraps within
# the hour, and is read often enough to see each wrap.
PMIC_SECONDS = 0.5
RAPL_SECONDS = 10
NVML_SECONDS = 60
POWERCAP = Path("/sys/class/powercap")
# The rails that make up a module's total: Orin Nano and NX, the first Nano, AGX Orin, and Thor.
TEGRA_TOTALS = (
    ("VDD_IN",),
    ("POM_5V_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),
)

log = logging.getLogger(__name__)


@dataclass
class Energy:
    """The result of a measurement, which is filled in when that ends."""

    joules: float | None = None
    meter: str | None = None


@contextmanager
def measuring(device: Device) -> Iterator[Energy]:
    """Measure with the first meter that starts. It sees idle power and other programs too."""
    energy = Energy()
    meters = (_tegrastats, _raspberry_pi, _nvml if device.gpu_uuid else _rapl)
    with ExitStack() as stack:
        for meter in meters:
            try:
                stack.enter_context(meter(energy, device))
                break
            except Exception as error:  # absent, or not ours to read
                log.debug("No energy from %s: %s.", meter.__name__, cause_of(error))
        yield energy
    if not energy.joules:  # a virtual machine's counters may stand still
        energy.joules = energy.meter = None


def tegrastats_watts(line: str) -> float | None:
    """A Jetson's total power, from a line that has rails like `VDD_IN 4067mW/4000mW`."""
    milliwatts = dict(re.findall(r"(\w+) (\d+)(?:mW)?/\d", line))
    for names in TEGRA_TOTALS:
        if milliwatts.keys() >= set(names):
            return sum(int(milliwatts[name]) for name in names) / 1000
    return None


def pmic_watts(text: str) -> float:
    """A Raspberry Pi's total power, from lines like `3V3_SYS_A current(1)=0.5A`."""
    amperes = dict(re.findall(r"(\S+)_A \w+\(\d+\)=([\d.]+)A", text))
    volts = dict(re.findall(r"(\S+)_V \w+\(\d+\)=([\d.]+)V", text))
    rails = amperes.keys() & volts.keys()
    if not rails:
        raise ValueError("it lists no rails")
    return sum(float(amperes[rail]) * float(volts[rail]) for rail in rails)


@contextmanager
def _tegrastats(energy: Energy, device: Device) -> Iterator[None]:
    """A Jetson's meter, for its whole module."""
    command = ["tegrastats", "--interval", str(TEGRASTATS_MILLISECONDS)]
    watts: list[float] = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, errors="replace"
    ) as process:
        assert process.stdout is not None
        readings = filter(None, map(tegrastats_watts, process.stdout))
        reader = threading.Thread(target=watts.extend, args=[readings], daemon=True)
        start = time.perf_counter()
        reader.start()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            ran_throughout = process.poll() is None
            process.kill()
            reader.join()
    if watts and ran_throughout:
        energy.joules = fmean(watts) * seconds
        energy.meter = "tegrastats"


@contextmanager
def _raspberry_pi(energy: Energy, device: Device) -> Iterator[None]:
    """The meter in a Raspberry Pi's power management chip."""
    program = shutil.which("vcgencmd")
    if program is None:
        raise FileNotFoundError("vcgencmd")

    def watts() -> float:
        command = [program, "pmic_read_adc"]
        return pmic_watts(subprocess.run(command, capture_output=True, text=True, timeout=5).stdout)

    with _sampling(watts, PMIC_SECONDS) as samples:
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
    if samples:
        energy.joules = fmean(samples) * seconds
        energy.meter = "Raspberry Pi PMIC"


@contextmanager
def _rapl(energy: Energy, device: Device) -> Iterator[None]:
    """An x86 processor's counters of microjoules, one for each package."""
    # Other zones lie inside a package or, as psys does, around it.
    zones = sorted(POWERCAP.glob("intel-rapl:*"))
    packages = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
    wraps_at = {zone: int((zone / "max_energy_range_uj").read_text()) for zone in packages}

    def read(zone: Path) -> int:
        return int((zone / "energy_uj").read_text())

    with ExitStack() as stack:
        samples = {
            zone: stack.enter_context(_sampling(partial(read, zone), RAPL_SECONDS))
            for zone in packages
        }
        yield
    if all(samples.values()):
        microjoules = sum(
            (after - before) % wraps_at[zone]
            for zone in packages
            for before, after in pairwise(samples[zone])
        )
        energy.joules = microjoules / 1e6
        energy.meter = "RAPL"


@contextmanager
def _nvml(energy: Energy, device: Device) -> Iterator[None]:
    """An NVIDIA GPU's counter of millijoules."""
    import pynvml

    pynvml.nvmlInit()
    try:
        # By its id, since CUDA_VISIBLE_DEVICES renumbers GPUs and NVML does not.
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{device.gpu_uuid}")
        read = partial(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu)
        with _sampling(read, NVML_SECONDS) as samples:
            yield
    finally:
        with suppress(Exception):
            pynvml.nvmlShutdown()
    if samples:
        energy.joules = (samples[-1] - samples[0]) / 1000
        energy.meter = "NVML"


@contextmanager
def _sampling(read: Callable[[], float], interval: float) -> Iterator[list[float]]:
    """Samples from the block's start to its end. If a later read fails, there are none at all."""
    samples = [read()]
    stop = threading.Event()

    def sample() -> None:
        try:
            while not stop.wait(interval):
                samples.append(read())
            samples.append(read())
        except Exception:
            samples.clear()

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()
