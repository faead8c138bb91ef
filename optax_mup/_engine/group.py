"""One group of work: leaves are stacked, assigned to devices, run through rules and unstacked."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from optax_mup._engine import batches, devices, pieces, pools, sharding
from optax_mup._engine.devices import Stack
from optax_mup._engine.job import (
    MATRICES,
    STATE,
    VECTORS,
    WHITENER,
    Fields,
    main_matrix,
    map_fields,
)
from optax_mup._linalg import products, routes, workarounds
from optax_mup._linalg.routes import Route
from optax_mup._spec.param import ParamSpec

# The fields of each leaf of each stack.
Members = list[list[Fields]]

_OWN_DTYPE = (STATE, WHITENER)


def _stack(spec: ParamSpec, members: Sequence[Fields]) -> Fields:
    dtype = products.working_dtype(main_matrix(members[0]).dtype)

    def prepared(name: str, x: Array) -> Array:
        x = x if name in _OWN_DTYPE else x.astype(dtype)
        return x if name in (*MATRICES, *VECTORS, STATE) else jnp.broadcast_to(x, spec.norm_shape)

    stack = jax.tree.map(lambda *x: jnp.stack(x), *(map_fields(prepared, m) for m in members))
    return map_fields(lambda name, x: x.transpose(pieces.order(spec, name, x.ndim)), stack)


def _false_after(stacks: Sequence[Fields]) -> Array:
    """Always False. It depends on `stacks`, so that XLA runs the groups in order."""
    arrays = ([x for name, x in fields.items() if name != STATE] for fields in stacks)
    smallest = [min(each, key=jnp.size) for each in arrays if each]
    corner = sum(x[(0,) * x.ndim] for x in smallest)
    return workarounds.false_after(jnp.asarray(corner))


def _wait(after: Array, members: Sequence[Fields], sharded: bool) -> list[Fields]:
    """`members` unchanged, but depending on `after`, the last group's `_false_after`.

    XLA would otherwise build the stacks of all groups first, and hold them in memory at once.
    """
    # A single leaf on one device is stacked without a copy. Making its weight wait would add one.
    alone = len(members) == 1 and not sharded and "update" in members[0]
    names = ("update",) if alone else MATRICES
    first = {n: workarounds.zeros_if(after, x) if n in names else x for n, x in members[0].items()}
    return [first, *members[1:]]


def _members(stack: Stack, fields: Fields) -> list[Fields]:
    """The inverse of `_stack`."""

    def restored(name: str, x: Array) -> Array:
        return x.transpose(np.argsort(pieces.order(stack.spec, name, x.ndim)).tolist())

    arrays, structure = jax.tree.flatten(map_fields(restored, fields))
    each = list(map(workarounds.unstack_with_one_kernel, arrays))
    return [structure.unflatten(x[i] for x in each) for i in range(stack.axes[0].length)]


def _narrowed(route: Route, mesh: AbstractMesh, stack: Stack, fields: Fields) -> Fields:
    """Casts `update` to the half type if the rule allows, which halves every later copy of it."""
    spec, route = stack.spec, route.for_dtype(main_matrix(fields).dtype)
    # Pieces need a scale each, and a single row or column has an exact closed form.
    whole = len(spec.pieces) == 1 and min(*spec.in_sizes, *spec.out_sizes) > 1
    if route.half is None or not (stack.rule.scale_free and whole):
        return fields
    axes = tuple(range(len(stack.axes), fields["update"].ndim))
    sides = (axes[: len(spec.in_axes)], axes[len(spec.in_axes) :])
    update = route.store(routes.fit(fields["update"], sides))
    turns = not (stack.rule.either_way or stack.rule.sided) and spec.in_sizes < spec.out_sizes
    if turns and sharding.devices(mesh) == 1:
        update = workarounds.before_any_transpose(update)
    return fields | {"update": update}


def _stays_in_place(mesh: AbstractMesh, fields: Fields) -> bool:
    """Whether a stack is overwritten chunk by chunk, so that narrowing it would only add a copy."""
    return sharding.devices(mesh) == 1 and main_matrix(fields).nbytes > batches.ACCELERATOR_CHUNK


def _on_route(
    plan: Sequence[Stack], mesh: AbstractMesh, route: Route, stacks: list[Fields], shared: Fields
) -> list[Fields]:
    """Runs the rules on whole matrices, which on a mesh are first shared out among the devices."""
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
        map_fields(lambda n, x: x if n in _OWN_DTYPE else routes.widen(x), own) for own in found
    ]


def _run(
    plan: Sequence[Stack],
    whole: bool,
    ns_dtype: jnp.dtype | None,
    users_mesh: AbstractMesh,
    inputs: Members,
    shared: Fields,
    after: Array | None,
) -> tuple[Members, Members, Array]:
    """The results' matrices, their other fields, and the next group's `after`."""
    # This is `users_mesh` with any Explicit axes made Auto.
    mesh = sharding.mesh_of(jax.tree.leaves(inputs))
    sharded = sharding.devices(mesh) > 1

    def at_rest(name: str, x: Array) -> Array:
        """Shards a state as it is kept between steps."""
        if name != STATE or not sharded:
            return x
        return sharding.pin(x, mesh, *sharding.state_spec(x.shape, users_mesh))

    inputs = [[map_fields(at_rest, fields) for fields in same] for same in inputs]
    stacks = [
        _stack(stack.spec, same if after is None else _wait(after, same, sharded))
        for stack, same in zip(plan, inputs, strict=True)
    ]
    if whole:
        # A rule with no `update` only measures the weight, and no derivative enters its search.
        narrows = "update" in stacks[0] and not plan[0].rule.own_precision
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


# With `keep_unused`, `jit` takes its devices from the inputs even if the rule ignores them.
@functools.partial(jax.jit, static_argnums=range(4), keep_unused=True)
def run_group(
    plan: tuple[Stack, ...],
    whole: bool,
    ns_dtype: jnp.dtype | None,
    mesh: AbstractMesh,
    inputs: Members,
    shared: Fields,
    after: Array | None,
) -> tuple[Members, Array | None]:
    """Runs the stacks that `plan` describes, and returns the fields of each leaf of each.

    Matrices come back sharded like their inputs, states by `state_spec`, and the rest replicated.
    `whole` asks that each matrix be on one device while its rule runs. `after` is the second
    result of the group that must finish first.
    """
    run, given = functools.partial(_run, plan, whole, ns_dtype, mesh), (inputs, shared, after)
    if mesh.explicit_axes:
        like = [[jax.typeof(main_matrix(f)).sharding.spec for f in same] for same in inputs]
        others = PartitionSpec()
        if plan[0].rule.stateful:
            shapes = jax.eval_shape(sharding.on_auto_axes(run, mesh, others), *given)[1]
            others = jax.tree.map(lambda x: sharding.state_spec(x.shape, mesh), shapes)
        run = sharding.on_auto_axes(run, mesh, (like, others, PartitionSpec()))
    matrices, others, after = run(*given)
    both = zip(matrices, others, strict=True)
    return [[a | b for a, b in zip(*stack, strict=True)] for stack in both], after
