"""How the encoder on ONNX Runtime shares images among the cores."""

import numpy as np
import pytest
from helpers.precision import TEST

from everlearn.encoders.encoder import FEWEST_FOR_LANES, OnnxEncoder
from everlearn.encoders.weights import load_weights
from everlearn.runtime.device import Device
from everlearn.runtime.memory import SPARE
from everlearn.runtime.runtime import Plan, Runtime
from everlearn.runtime.units import MIB

pytestmark = pytest.mark.usefixtures("two_threads")


class SteadyDevice(Device):
    """Whatever else the tests have left in memory."""

    def used_bytes(self):
        return 100 * MIB

    peak_bytes = used_bytes


@pytest.mark.parametrize(
    ("name", "images", "room", "lanes"),
    [
        ("int8", 2 * FEWEST_FOR_LANES, None, 2),
        ("int8", 2 * FEWEST_FOR_LANES - 1, None, 1),
        ("float32", 100, None, 1),
        ("int8", 100, 20 * MIB, 2),
        ("int8", 100, MIB, 1),
    ],
)
def test_lanes_are_taken_only_where_they_pay_and_fit(wide, name, images, room, lanes):
    runtime = Runtime.of(SteadyDevice(), room and 100 * MIB + SPARE + room, name)
    assert OnnxEncoder.open(load_weights(str(wide)), runtime, 0).plan(images, 0).lanes == lanes


def test_lanes_keep_prefixes_and_count_every_pass(wide):
    encoder = OnnxEncoder.open(load_weights(str(wide)), Runtime.of(precision="int8"), 2)
    prefixes = np.random.default_rng(0).standard_normal((2, 4, 128), np.float32)
    encoder, found = encoder.with_prefixes(prefixes), []
    for plan in (Plan(1), Plan(1, lanes=2)):
        with encoder.counting_multiply_adds() as total:
            found.append((np.concatenate(list(encoder.encode(plan, TEST[0]))).tobytes(), total()))
    assert found[0] == found[1]
