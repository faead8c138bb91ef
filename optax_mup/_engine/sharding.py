"""What can be known of a mesh inside `jit`, and ways to work whatever its axis types are."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def mesh_of(arrays: Iterable[Any]) -> AbstractMesh:
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def devices(mesh: AbstractMesh) -> int:
    """How many share the work. Inside a user's `shard_map`, each does all of it."""
    return 1 if mesh.empty or mesh.manual_axes else mesh.size


def refuse_shards(path: str, name: str, x: Array) -> None:
    """Inside `shard_map` a leaf is one shard, whose norm and sign say nothing of the matrix's."""
    kind = jax.typeof(x)
    manual = getattr(kind, "manual_axis_type", None)
    if varying := (manual.varying if manual else getattr(kind, "vma", None)):
        raise ValueError(
            f"The {name} of {path!r} differs over the mesh axes {sorted(varying)} "
            "inside `shard_map`, so each device would treat its own part as the whole matrix. "
            "Call the optimizer outside `shard_map`, or on replicated params and gradients."
        )


def pin(x: Array, mesh: AbstractMesh, *spec: Any) -> Array:
    """With no `spec`, it replicates."""
    if devices(mesh) == 1:
        return x
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))


def sharded_like(x: Array, model: Array) -> Array:
    """`x`, which the compiler will shard as it does `model`, whose spec Auto axes hide."""
    # The operands of a selection are sharded alike, and the barrier keeps it from being folded.
    # JAX's `shard_alike` would tie together every array of this shape in the program.
    never = lax.optimization_barrier(jnp.bool_(False))
    return jnp.where(never, model.astype(x.dtype), x)


def on_auto_axes(
    function: Callable[..., tuple[Any, Any]], mesh: AbstractMesh, models: Any
) -> Callable[..., Any]:
    """Frees `function` of Explicit axes. It returns a tree like `models`, and one to replicate."""
    if not mesh.explicit_axes:
        return function
    placed = jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), models)
    out = (placed, NamedSharding(mesh, PartitionSpec()))
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)
