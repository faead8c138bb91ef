"""Where on the mesh the parameters, the batches and the activations go."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from optax_mup._lab.train.paths import module_of

BATCH_AXES = ("data", "fsdp")
BY_SEQUENCE = PartitionSpec(BATCH_AXES)
# The last axes of each module's parameter. Gains, routers and stack axes are replicated.
_SPECS = {
    **dict.fromkeys(("query", "key", "value"), ("fsdp", "tensor", None)),
    "out": ("tensor", None, "fsdp"),
    "up": ("fsdp", "tensor"),
    "down": ("tensor", "fsdp"),
    "embed": (None, "fsdp"),
    "head": ("fsdp", None),
}


def param_shardings(params: Any, mesh: Mesh) -> Any:
    def place(keys: tuple[Any, ...], x: np.ndarray) -> NamedSharding:
        last = _SPECS.get(module_of(keys), ())
        return NamedSharding(mesh, PartitionSpec(*[None] * (x.ndim - len(last)), *last))

    return jax.tree.map_with_path(place, params)


def put_params(params: Any, mesh: Mesh) -> Any:
    def put(x: np.ndarray, sharding: NamedSharding) -> Array:
        # Unlike `device_put`, this does not send the array to the other processes to compare it.
        return jax.make_array_from_callback(x.shape, sharding, lambda part: x[part])

    return jax.tree.map(put, params, param_shardings(params, mesh))


def batch_sharding(mesh: Mesh, rank: int) -> NamedSharding:
    """For tokens of shape (..., sequences, length): splits the sequences over the devices."""
    return NamedSharding(mesh, PartitionSpec(*[None] * (rank - 2), BATCH_AXES))


def by_sequence(x: Array) -> Array:
    """Keeps activations split as the batch is. The compiler might split them as the weights are."""
    mesh = jax.typeof(x).sharding.mesh
    return x if mesh.empty else lax.with_sharding_constraint(x, NamedSharding(mesh, BY_SEQUENCE))


def own_sequences(x: Array) -> int:
    """How many of the sequences in `x` one device has."""
    sizes = jax.typeof(x).sharding.mesh.shape
    return len(x) // (sizes.get("data", 1) * sizes.get("fsdp", 1))


def on_each_device(
    function: Callable[..., Array], specs: tuple[PartitionSpec, ...], *arrays: Array
) -> Array:
    """`function` of each device's own part of `arrays`. The result is split like the first."""
    mesh = jax.typeof(arrays[0]).sharding.mesh
    if mesh.empty or mesh.size == 1:
        return function(*arrays)
    split = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return split(*arrays)
