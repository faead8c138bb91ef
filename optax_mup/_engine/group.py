"""One group of work: leaves are stacked, assigned to devices, run through rules and unstacked."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh

from optax_mup._engine import batches, devices, pieces, pools, sharding
from optax_mup._engine.devices import Stack
from optax_mup._engine.job import MATRICES, Fields, is_number, model_matrix
from optax_mup._spec.param import Leaf
from optax_mup._linalg import products, routes
from optax_mup._linalg.routes import Route

# The fields of each leaf of each stack.
Members = list[list[Fields]]

_MANY_LEAVES = 4


def _stack(leaf: Leaf, members: Sequence[Fields]) -> Fields:
    dtype, stack = products.working_dtype(model_matrix(members[0]).dtype), {}
    for name in members[0]:
        each = [fields[name].astype(dtype) for fields in members]
        if is_number(name):
            each = [jnp.broadcast_to(x, leaf.norm_shape) for x in each]
        x = jnp.stack(each)
        stack[name] = x.transpose(pieces.order(leaf, name, x.ndim))
    return stack


def _false_after(stacks: Sequence[Fields]) -> Array:
    """False, but only once `stacks` are computed. XLA on a CPU discards `optimization_barrier`."""
    smallest = (min(fields.values(), key=jnp.size) for fields in stacks)
    corner = sum(x[(0,) * x.ndim] for x in smallest)
    return jnp.logical_and(corner > 1, corner < 0)


def _wait(never: Array, members: Sequence[Fields]) -> list[Fields]:
    """Keeps a stack from being built early, which would hold every group in memory at once."""
    first = {n: jnp.where(never, 0, x) if n in MATRICES else x for n, x in members[0].items()}
    return [first, *members[1:]]


def _unstack_with_one_kernel(x: Array) -> list[Array]:
    """XLA on a CPU (JAX 0.10) spends 20 ms compiling each slice, unless only an operand differs.

    It would fold plain indices into the slices, but does not see through a loop.
    """
    indices = lax.fori_loop(0, 2, lambda _, i: i[::-1], list(np.arange(len(x), dtype=np.int32)))
    return [lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False) for i in indices]


@jax.jit
def _slices(x: Array) -> list[Array]:
    if len(x) < _MANY_LEAVES:
        return list(jnp.unstack(x))
    return lax.platform_dependent(
        x, cpu=_unstack_with_one_kernel, default=lambda x: list(jnp.unstack(x))
    )


def _unstack(stack: Stack, fields: Fields) -> list[Fields]:
    each = {
        name: _slices(x.transpose(np.argsort(pieces.order(stack.form, name, x.ndim))))
        for name, x in fields.items()
    }
    return [{name: x[i] for name, x in each.items()} for i in range(stack.axes[0].length)]


def _narrowed(route: Route, stack: Stack, fields: Fields) -> Fields:
    """With `update` in the half type if that will do, which halves every later copy of it."""
    leaf, route = stack.form, route.for_dtype(model_matrix(fields).dtype)
    # Pieces need a scale each, and a single row or column has an exact closed form.
    whole = len(leaf.pieces) == 1 and min(*leaf.in_sizes, *leaf.out_sizes) > 1
    if route.half is None or not (stack.rule.scale_free and whole):
        return fields
    axes = tuple(range(len(stack.axes), fields["update"].ndim))
    sides = (axes[: len(leaf.in_axes)], axes[len(leaf.in_axes) :])
    return fields | {"update": route.store(routes.fit(fields["update"], sides))}


def _on_route(
    plan: Sequence[Stack], mesh: AbstractMesh, route: Route, stacks: list[Fields], shared: Fields
) -> list[Fields]:
    stacks = [_narrowed(route, *each) for each in zip(plan, stacks, strict=True)]
    local = functools.partial(batches.run_rules, route)
    if sharding.devices(mesh) == 1:
        found = local(plan, stacks, shared)
    else:
        assigned = functools.partial(devices.on_whole_matrices, local, mesh, shared)
        found = pools.pooled(assigned, mesh.size, plan, stacks)
    return jax.tree.map(routes.widen, found)


def _run(
    plan: Sequence[Stack],
    whole: bool,
    ns_dtype: jnp.dtype | None,
    inputs: Members,
    shared: Fields,
    turn: Array | None,
) -> tuple[Members, tuple[Members, Array]]:
    """The results' matrices, and apart from them their other fields and the next `turn`."""
    mesh = sharding.mesh_of(jax.tree.leaves(inputs))
    stacks = [
        _stack(stack.form, same if turn is None else _wait(turn, same))
        for stack, same in zip(plan, inputs, strict=True)
    ]
    if whole:
        on_route = functools.partial(_on_route, plan, mesh)
        # A rule with no update only measures the weight, and no derivative enters that search.
        choose = routes.differentiable if "update" in stacks[0] else routes.by_platform
        found = choose(ns_dtype, on_route, stacks, shared)
    else:
        found = batches.run_rules(None, plan, stacks, shared)
    matrices, others = [], []
    for stack, fields in zip(plan, found, strict=True):
        matrices.append(_unstack(stack, {n: x for n, x in fields.items() if n in MATRICES}))
        small = {n: sharding.pin(x, mesh) for n, x in fields.items() if n not in MATRICES}
        others.append(_unstack(stack, small))
    return matrices, (others, _false_after(found))


@functools.partial(jax.jit, static_argnames=("plan", "whole", "ns_dtype", "mesh"))
def run_group(
    plan: tuple[Stack, ...],
    whole: bool,
    ns_dtype: jnp.dtype | None,
    mesh: AbstractMesh,
    inputs: Members,
    shared: Fields,
    turn: Array | None,
) -> tuple[Members, Array | None]:
    """Matrices come back sharded like their inputs, and other fields replicated.

    `whole` asks that each matrix be on one device while its rule runs. `turn` is the second
    result of the group that must finish first.
    """
    models = [[model_matrix(fields) for fields in same] for same in inputs]
    run = sharding.on_auto_axes(functools.partial(_run, plan, whole, ns_dtype), mesh, models)
    matrices, (others, turn) = run(inputs, shared, turn)
    both = zip(matrices, others, strict=True)
    return [[a | b for a, b in zip(*stack, strict=True)] for stack in both], turn
