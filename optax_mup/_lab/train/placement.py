"""The trainer's mesh, and where on it the parameters and batches go."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.train.paths import module_of

_BATCH = PartitionSpec(("data", "fsdp"))
# The last axes of each module's parameter. Gains, routers and stack axes are replicated.
_SPECS = {
    **dict.fromkeys(("query", "key", "value"), ("fsdp", "tensor", None)),
    "out": ("tensor", None, "fsdp"),
    "up": ("fsdp", "tensor"),
    "down": ("tensor", "fsdp"),
    "embed": (None, "fsdp"),
    "head": ("fsdp", None),
}


def make_mesh(config: Config) -> Mesh:
    sizes, present = config.mesh_sizes(), jax.device_count()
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
        ("the number of heads", config.width // config.head_size, sizes["tensor"], "tensor"),
    ):
        if length % parts:
            raise UserError(f"{name} ({length}) must be a multiple of `mesh_{by}` ({parts}).")
    kinds = (AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=jax.devices()[:used])


def _put(x: np.ndarray, mesh: Mesh, spec: PartitionSpec) -> Array:
    # Unlike `device_put`, this does not send the array to the other processes to compare it.
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), lambda part: x[part])


def put_params(params: Any, mesh: Mesh) -> Any:
    def put(keys: tuple[Any, ...], x: np.ndarray) -> Array:
        last = _SPECS.get(module_of(keys), ())
        return _put(x, mesh, PartitionSpec(*[None] * (x.ndim - len(last)), *last))

    return jax.tree.map_with_path(put, params)


def put_batch(tokens: np.ndarray, mesh: Mesh) -> Array:
    """Splits the sequences, whose axis may have that of the accumulated parts before it."""
    return _put(tokens, mesh, PartitionSpec(*[None] * (tokens.ndim - 2), *_BATCH))


def by_sequence(x: Array) -> Array:
    """Keeps activations split as the batch is. The compiler might split them as the weights are."""
    mesh = jax.typeof(x).sharding.mesh
    return x if mesh.empty else lax.with_sharding_constraint(x, NamedSharding(mesh, _BATCH))
