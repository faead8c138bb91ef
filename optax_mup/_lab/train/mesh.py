"""Arranges a run's devices as a mesh, with the heaviest traffic on the fastest links."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError


def _sizes(config: Config, present: int) -> dict[str, int]:
    sizes = config.mesh_sizes()
    fixed = math.prod(size for size in sizes.values() if size > 0)
    sizes = {axis: size if size > 0 else max(present // fixed, 1) for axis, size in sizes.items()}
    used = math.prod(sizes.values())
    if used > present or (used < present and jax.process_count() > 1):
        shape = " × ".join(f"`mesh_{axis}` {size}" for axis, size in sizes.items())
        raise UserError(
            f"the mesh ({shape}) has {used} devices, but the run has {present}. Change the sizes, "
            "or set one to -1 for all that are left."
        )
    batch = "`batch_size`" + (" / `accumulation_steps`" if config.accumulation_steps > 1 else "")
    for name, length, parts, by in (
        (batch, config.part_size, sizes["data"] * sizes["fsdp"], "data` × `mesh_fsdp"),
        ("`width`", config.width, sizes["fsdp"], "fsdp"),
        ("the number of heads", config.heads, sizes["tensor"], "tensor"),
    ):
        if length % parts:
            raise UserError(f"{name} ({length}) must be a multiple of `mesh_{by}` ({parts}).")
    return sizes


def arrange(shape: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """The devices in `shape`, whose axes go from the least traffic to the most.

    JAX calls a set of devices with fast links a slice: a TPU slice, or the GPUs of one node. The
    slow network between slices gets the earliest axes that it can.
    """
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(set(slices.values())) > 1:
        raise UserError(
            f"the nodes or slices differ in their numbers of devices: {[*slices.values()]}. Give "
            "the run the same number on each."
        )
    between, left = [], len(slices)
    for size in shape:
        between.append(math.gcd(size, left))
        left //= between[-1]
    within = [size // across for size, across in zip(shape, between, strict=True)]
    try:
        if len(slices) == 1:
            return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        return mesh_utils.create_hybrid_device_mesh(
            within, between, devices, allow_split_physical_axes=True
        )
    except AssertionError:  # As `mesh_utils` reports chips that do not fill a box.
        raise UserError(
            f"{len(devices)} of these chips form no block that a mesh can use. Use them all, with "
            "a mesh size of -1."
        ) from None


def make_mesh(config: Config, devices: Sequence[Any] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    sizes = _sizes(config, len(devices))
    placed = arrange([*sizes.values()], devices[: math.prod(sizes.values())])
    return Mesh(placed, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def describe(mesh: Mesh) -> str:
    axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    return f"Mesh: {axes} ({mesh.size} × {mesh.devices.flat[0].device_kind})"
