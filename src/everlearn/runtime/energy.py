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
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from everlearn.errors import cause_of
from everlearn.runtime.device import Device

INTERVAL = 0.1
POWERCAP = Path("/sys/class/powercap")
# The rails that make up a module's total: Orin Nano and NX, the first Nano, AGX Orin, and Thor.
TEGRA_TOTALS = (
    ("VDD_IN",),
    ("POM_5V_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),
)

Samples = list[float]

log = logging.getLogger(__name__)


@dataclass
class Energy:
    """Filled in when the measurement ends."""

    joules: float | None = None
    meter: str | None = None


@contextmanager
def measuring(device: Device) -> Iterator[Energy]:
    """All that the meter sees, idle power and other programs included."""
    energy = Energy()
    with ExitStack() as stack:
        for meter in (_tegrastats, _raspberry_pi, _nvml if device.gpu_uuid else _rapl):
            try:
                stack.enter_context(meter(energy, device))
                break
            except Exception as error:  # absent, or not ours to read
                log.debug("No energy from %s: %s.", meter.__name__, cause_of(error))
        yield energy
    if not energy.joules:  # a virtual machine's counters may stand still
        energy.joules = energy.meter = None


def tegrastats_watts(line: str) -> float | None:
    rails = dict(re.findall(r"(\w+) (\d+)(?:mW)?/\d", line))
    for names in TEGRA_TOTALS:
        if rails.keys() >= set(names):
            return sum(int(rails[name]) for name in names) / 1000
    return None


def pmic_watts(text: str) -> float:
    amperes, volts = (
        dict(re.findall(rf"(\S+)_{unit} \w+\(\d+\)=([\d.]+){unit}", text)) for unit in "AV"
    )
    if not (rails := amperes.keys() & volts.keys()):
        raise ValueError("it lists no rails")
    return sum(float(amperes[rail]) * float(volts[rail]) for rail in rails)


@contextmanager
def _tegrastats(energy: Energy, device: Device) -> Iterator[None]:
    command, watts = ["tegrastats", "--interval", str(round(1000 * INTERVAL))], Samples()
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
            seconds, whole = time.perf_counter() - start, process.poll() is None
            process.kill()
            reader.join()
    if watts and whole:
        energy.joules, energy.meter = fmean(watts) * seconds, "tegrastats"


@contextmanager
def _raspberry_pi(energy: Energy, device: Device) -> Iterator[None]:
    if (program := shutil.which("vcgencmd")) is None:
        raise FileNotFoundError("vcgencmd")

    def watts() -> float:
        command = [program, "pmic_read_adc"]
        return pmic_watts(subprocess.run(command, capture_output=True, text=True, timeout=5).stdout)

    with _sampling(watts, 5 * INTERVAL) as samples:  # less often, as each starts a program
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
    if samples:
        energy.joules, energy.meter = fmean(samples) * seconds, "Raspberry Pi PMIC"


@contextmanager
def _rapl(energy: Energy, device: Device) -> Iterator[None]:
    # Other zones lie inside a package or, as psys does, around it.
    zones = sorted(POWERCAP.glob("intel-rapl:*"))
    packages = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
    ranges = [int((zone / "max_energy_range_uj").read_text()) for zone in packages]

    def counter(zone: Path) -> Callable[[], float]:
        return lambda: int((zone / "energy_uj").read_text())

    with ExitStack() as stack:
        # A counter wraps within the hour, so it is read often enough to see each wrap.
        counts = [stack.enter_context(_sampling(counter(zone), 10)) for zone in packages]
        yield
    if all(counts):
        steps = (
            (after - before) % span
            for samples, span in zip(counts, ranges, strict=True)
            for before, after in pairwise(samples)
        )
        energy.joules, energy.meter = sum(steps) / 1e6, "RAPL"


@contextmanager
def _nvml(energy: Energy, device: Device) -> Iterator[None]:
    import pynvml

    pynvml.nvmlInit()
    try:
        # By its id, since CUDA_VISIBLE_DEVICES renumbers GPUs and NVML does not.
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{device.gpu_uuid}")
        with _sampling(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu), 60) as samples:
            yield
    finally:
        with suppress(Exception):
            pynvml.nvmlShutdown()
    if samples:
        energy.joules, energy.meter = (samples[-1] - samples[0]) / 1000, "NVML"


@contextmanager
def _sampling(read: Callable[[], float], interval: float) -> Iterator[Samples]:
    """From start to end. A meter that fails on the way leaves none, and stops nothing."""
    samples, stop = [read()], threading.Event()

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
