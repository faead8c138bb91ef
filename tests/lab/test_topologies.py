"""Meshes of stand-in devices, which have the attributes that JAX's `mesh_utils` reads."""

import dataclasses
import itertools

import numpy as np
import pytest

from optax_mup._lab.errors import UserError
from optax_mup._lab.train import mesh


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    platform: str
    device_kind: str
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def gpus(nodes, each=8):
    return [Device(i, i // each, "gpu", "NVIDIA H100 80GB HBM3") for i in range(nodes * each)]


def tpus(kind, box, slices=1):
    chips = itertools.product(range(slices), *map(range, reversed(box)))
    return [Device(i, s, "tpu", kind, (x, y, z)) for i, (s, z, y, x) in enumerate(chips)]


@pytest.mark.parametrize(
    ("devices", "shape", "slices_along"),
    [
        (gpus(1), (1, 4, 2), (1, 1, 1)),
        (gpus(4), (1, 32, 1), (1, 4, 1)),
        (gpus(4), (4, 8, 1), (4, 1, 1)),
        (gpus(4), (2, 4, 4), (2, 2, 1)),
        (gpus(4), (8, 1, 4), (4, 1, 1)),
        (gpus(6, 4), (2, 6, 2), (2, 3, 1)),
        (gpus(2), (1, 1, 16), (1, 1, 2)),
        (tpus("TPU v5 lite", (1, 1, 1)), (1, 1, 1), (1, 1, 1)),
        (tpus("TPU v5 lite", (16, 16, 1), slices=2), (2, 256, 1), (2, 1, 1)),
        (tpus("TPU v6 lite", (4, 8, 1), slices=4), (1, 64, 2), (1, 4, 1)),
        (tpus("TPU v5p", (4, 4, 4), slices=2), (2, 8, 8), (2, 1, 1)),
        # No set of this slice's physical axes has 2 or 8 chips.
        (tpus("TPU v4", (4, 4, 4)), (1, 32, 2), (1, 1, 1)),
        (tpus("TPU v4", (4, 4, 4)), (1, 8, 8), (1, 1, 1)),
    ],
)
def test_the_slow_network_gets_the_axes_with_the_least_traffic(devices, shape, slices_along):
    placed = mesh.arrange(shape, devices)
    assert placed.shape == shape
    assert sorted(device.id for device in placed.flat) == list(range(len(devices)))
    slices = np.vectorize(lambda device: device.slice_index)(placed)
    for axis, expected in enumerate(slices_along):
        assert set(np.apply_along_axis(lambda x: len(set(x)), axis, slices).flat) == {expected}


@pytest.mark.parametrize(
    ("devices", "message"),
    [(gpus(2)[:12], r"numbers of devices: \[8, 4\]"), (tpus("TPU v4", (2, 2, 1))[:3], "no block")],
)
def test_devices_that_make_no_mesh(devices, message):
    with pytest.raises(UserError, match=message):
        mesh.arrange((1, len(devices), 1), devices)
