"""What can be known of a mesh inside `jit`, and ways to work whatever its axis types are."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

# A rule's state array with fewer entries is not worth the collectives that would shard it.
_SMALL_STATE = 256


def mesh_of(arrays: Iterable[Any]) -> AbstractMesh:
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def devices(mesh: AbstractMesh) -> int:
    """How many devices share the work. Inside a user's `shard_map`, each does all of it."""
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
    """Constrains `x` to this sharding, or with no `spec` to be replicated."""
    if devices(mesh) == 1:
        return x
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))


def hides_specs(mesh: AbstractMesh) -> bool:
    """Whether the compiler chooses shardings, which then cannot be read while tracing."""
    return devices(mesh) > 1 and bool(mesh.auto_axes)


def sharded_like(x: Array, model: Array) -> Array:
    """`x`, which XLA will shard as it does `model`, whose spec cannot be read on Auto axes.

    XLA shards the operands of a `where` alike, and the barrier keeps it from removing this one.
    JAX's own `shard_alike` would tie together every array of this shape in the program (JAX 0.10).
    """
    never = lax.optimization_barrier(jnp.bool_(False))
    return jnp.where(never, model.astype(x.dtype), x)


def kept_in_place(new: dict[str, Array], old: dict[str, Array]) -> dict[str, Array]:
    """`new`, each sharded like its `old` array. A stack's leaves would all come back alike."""
    if not hides_specs(mesh_of(old.values())):
        return new
    return {path: sharded_like(x, old[path]) for path, x in new.items()}


def over_mesh(shape: tuple[int, ...], mesh: AbstractMesh | Mesh) -> list[tuple[str, ...] | None]:
    """A spec that puts each mesh axis on the last array axis that it divides, if any."""
    left, names = list(shape), [[] for _ in shape]
    for name, size in mesh.shape_tuple if math.prod(shape) >= _SMALL_STATE else ():
        if size > 1 and (fitting := [axis for axis, n in enumerate(left) if n % size == 0]):
            left[fitting[-1]] //= size
            names[fitting[-1]].append(name)
    return [tuple(own) or None for own in names]


def state_spec(shape: tuple[int, ...], mesh: AbstractMesh | Mesh) -> PartitionSpec:
    """Where a rule's state array is kept between steps. Its shape alone decides."""
    # If the stack axis divides among the devices, the state stays where its matrix is worked on.
    fills = len(shape) > 2 and shape[0] % mesh.size == 0 and math.prod(shape) >= _SMALL_STATE
    names = [moving_order(mesh)] if fills else over_mesh(shape, mesh)
    # JAX drops an Auto axis that comes before an Explicit one on the same array axis.
    ordered = (sorted(own or (), key=mesh.auto_axes.__contains__) for own in names)
    return PartitionSpec(*(tuple(own) or None for own in ordered))


def moving_order(mesh: AbstractMesh | Mesh) -> list[str]:
    """The mesh axes in reverse, since of several on one array axis only the last can move."""
    return [name for name, size in reversed(mesh.shape_tuple) if size > 1]


def on_auto_axes(function: Callable[..., Any], mesh: AbstractMesh, specs: Any) -> Any:
    """`function`, run with Explicit axes made Auto. `specs` is a prefix of its results' specs."""

    def placed(spec: PartitionSpec) -> NamedSharding:
        explicit = ([n for n in jax.tree.leaves(x) if n in mesh.explicit_axes] for x in spec)
        return NamedSharding(mesh, PartitionSpec(*(tuple(names) or None for names in explicit)))

    out = jax.tree.map(placed, specs)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)
