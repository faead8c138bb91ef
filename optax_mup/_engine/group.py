"""One group of work: leaves are stacked, assigned to devices, run through rules and unstacked."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from optax_mup._engine import batches, devices, pieces, pools, sharding
from optax_mup._engine.devices import Stack
from optax_mup._engine.job import (
    MATRICES,
    STATE,
    WHITENER,
    Fields,
    is_number,
    map_fields,
    model_matrix,
)
from optax_mup._linalg import products, routes, seldom
from optax_mup._linalg.routes import Route
from optax_mup._spec.param import ParamSpec

# The fields of each leaf of each stack.
Members = list[list[Fields]]

_MANY_LEAVES = 4
_KEPT_AS_THEY_ARE = (STATE, WHITENER)


def _stack(spec: ParamSpec, members: Sequence[Fields]) -> Fields:
    dtype = products.working_dtype(model_matrix(members[0]).dtype)

    def prepared(name: str, x: Array) -> Array:
        x = x if name in _KEPT_AS_THEY_ARE else x.astype(dtype)
        return jnp.broadcast_to(x, spec.norm_shape) if is_number(name) else x

    stack = jax.tree.map(lambda *x: jnp.stack(x), *(map_fields(prepared, m) for m in members))
    return map_fields(lambda name, x: x.transpose(pieces.order(spec, name, x.ndim)), stack)


def _false_after(stacks: Sequence[Fields]) -> Array:
    """False, but only once `stacks` are computed. XLA on a CPU discards `optimization_barrier`."""
    arrays = ([x for name, x in fields.items() if name != STATE] for fields in stacks)
    smallest = [min(each, key=jnp.size) for each in arrays if each]
    corner = sum(x[(0,) * x.ndim] for x in smallest)
    return seldom.never(jnp.asarray(corner))


def _wait(never: Array, members: Sequence[Fields], moves: bool) -> list[Fields]:
    """Keeps a stack from being built early, which would hold every group in memory at once."""
    # A single leaf that stays on its device is not copied, unless it is made to wait.
    free = len(members) == 1 and not moves and "update" in members[0]
    names = ("update",) if free else MATRICES
    first = {n: seldom.zeros_if(never, x) if n in names else x for n, x in members[0].items()}
    return [first, *members[1:]]


def _unstack_with_one_kernel(x: Array) -> list[Array]:
    """XLA on a CPU (JAX 0.10) spends 20 ms compiling each slice, unless only an operand differs.

    It would fold plain indices into the slices, but does not see through a loop.
    """
    indices = lax.fori_loop(0, 2, lambda _, i: i[::-1], list(np.arange(len(x), dtype=np.int32)))
    return [lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False) for i in indices]


@jax.jit
def unstack(x: Array) -> list[Array]:
    """`jnp.unstack`, which compiles sooner."""
    if len(x) < _MANY_LEAVES:
        return list(jnp.unstack(x))
    return lax.platform_dependent(
        x, cpu=_unstack_with_one_kernel, default=lambda x: list(jnp.unstack(x))
    )


def _members(stack: Stack, fields: Fields) -> list[Fields]:
    def restored(name: str, x: Array) -> Array:
        return x.transpose(np.argsort(pieces.order(stack.spec, name, x.ndim)).tolist())

    arrays, structure = jax.tree.flatten(map_fields(restored, fields))
    each = list(map(unstack, arrays))
    return [structure.unflatten(x[i] for x in each) for i in range(stack.axes[0].length)]


def _narrowed(route: Route, mesh: AbstractMesh, stack: Stack, fields: Fields) -> Fields:
    """With `update` in the half type if that will do, which halves every later copy of it."""
    spec, route = stack.spec, route.for_dtype(model_matrix(fields).dtype)
    # Pieces need a scale each, and a single row or column has an exact closed form.
    whole = len(spec.pieces) == 1 and min(*spec.in_sizes, *spec.out_sizes) > 1
    if route.half is None or not (stack.rule.scale_free and whole):
        return fields
    axes = tuple(range(len(stack.axes), fields["update"].ndim))
    sides = (axes[: len(spec.in_axes)], axes[len(spec.in_axes) :])
    update = route.store(routes.fit(fields["update"], sides))
    turns = not (stack.rule.either_way or stack.rule.sided) and spec.in_sizes < spec.out_sizes
    if turns and sharding.devices(mesh) == 1:
        # XLA would otherwise transpose all that it is made from, at full width.
        update = lax.optimization_barrier(update.ravel()).reshape(update.shape)
    return fields | {"update": update}


def _stays_in_place(mesh: AbstractMesh, fields: Fields) -> bool:
    return sharding.devices(mesh) == 1 and model_matrix(fields).nbytes > batches.ACCELERATOR_CHUNK


def _on_route(
    plan: Sequence[Stack], mesh: AbstractMesh, route: Route, stacks: list[Fields], shared: Fields
) -> list[Fields]:
    # A stack of many chunks that stays on its device is overwritten chunk by chunk, with no copy.
    stacks = [
        fields if _stays_in_place(mesh, fields) else _narrowed(route, mesh, stack, fields)
        for stack, fields in zip(plan, stacks, strict=True)
    ]
    local = functools.partial(batches.run_rules, route)
    if sharding.devices(mesh) == 1:
        found = local(plan, stacks, shared)
    else:
        assigned = functools.partial(devices.on_whole_matrices, local, mesh, shared)
        found = pools.pooled(assigned, mesh.size, plan, stacks)
    return [
        map_fields(lambda n, x: x if n in _KEPT_AS_THEY_ARE else routes.widen(x), own)
        for own in found
    ]


def _run(
    plan: Sequence[Stack],
    whole: bool,
    ns_dtype: jnp.dtype | None,
    users_mesh: AbstractMesh,
    inputs: Members,
    shared: Fields,
    turn: Array | None,
) -> tuple[Members, Members, Array]:
    """The results' matrices, their other fields, and the next `turn`."""
    mesh = sharding.mesh_of(jax.tree.leaves(inputs))

    def at_rest(name: str, x: Array) -> Array:
        if name != STATE or sharding.devices(mesh) == 1:
            return x
        return sharding.pin(x, mesh, *sharding.state_spec(x.shape, users_mesh))

    inputs = [[map_fields(at_rest, fields) for fields in same] for same in inputs]
    stacks = [
        _stack(stack.spec, same if turn is None else _wait(turn, same, sharding.devices(mesh) > 1))
        for stack, same in zip(plan, inputs, strict=True)
    ]
    if whole:
        # No derivative enters a search that only measures the weight, and a user's rule sees to
        # its own precision.
        narrows = "update" in stacks[0] and not plan[0].rule.external
        choose = routes.differentiable if narrows else routes.by_platform
        found = choose(ns_dtype, functools.partial(_on_route, plan, mesh), stacks, shared)
    else:
        found = batches.run_rules(None, plan, stacks, shared)
    matrices, others = [], []
    for stack, fields in zip(plan, found, strict=True):
        matrices.append(_members(stack, {n: x for n, x in fields.items() if n in MATRICES}))
        rest = {n: x for n, x in fields.items() if n not in MATRICES}
        rest = {n: x if n == STATE else sharding.pin(x, mesh) for n, x in rest.items()}
        others.append([map_fields(at_rest, own) for own in _members(stack, rest)])
    return matrices, others, _false_after(found)


# The inputs tell `jit` the devices, even for a rule that makes no use of them.
@functools.partial(jax.jit, static_argnums=range(4), keep_unused=True)
def run_group(
    plan: tuple[Stack, ...],
    whole: bool,
    ns_dtype: jnp.dtype | None,
    mesh: AbstractMesh,
    inputs: Members,
    shared: Fields,
    turn: Array | None,
) -> tuple[Members, Array | None]:
    """Matrices come back sharded like their inputs, states by `state_spec`, the rest replicated.

    `whole` asks that each matrix be on one device while its rule runs. `turn` is the second
    result of the group that must finish first.
    """
    run, given = functools.partial(_run, plan, whole, ns_dtype, mesh), (inputs, shared, turn)
    if mesh.explicit_axes:
        like = [[jax.typeof(model_matrix(f)).sharding.spec for f in same] for same in inputs]
        others = PartitionSpec()
        if plan[0].rule.external:
            shapes = jax.eval_shape(sharding.on_auto_axes(run, mesh, others), *given)[1]
            others = jax.tree.map(lambda x: sharding.state_spec(x.shape, mesh), shapes)
        run = sharding.on_auto_axes(run, mesh, (like, others, PartitionSpec()))
    matrices, others, turn = run(*given)
    both = zip(matrices, others, strict=True)
    return [[a | b for a, b in zip(*stack, strict=True)] for stack in both], turn
