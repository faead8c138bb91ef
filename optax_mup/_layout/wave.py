"""One wave of work: leaves are stacked, dealt to the devices, put through kernels and unstacked."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh

from optax_mup._layout import deal, pieces, sharding
from optax_mup._layout.kernels import Kernel, run_kernels
from optax_mup._layout.leaf import Leaf
from optax_mup._layout.pieces import MATRICES, Fields, model_matrix
from optax_mup._linalg import products

# The fields of each leaf of each stack.
Members = list[list[Fields]]


class Stack(NamedTuple):
    kernel: Kernel
    form: Leaf
    axes: tuple[deal.StackAxis, ...]


def _stack(leaf: Leaf, members: Sequence[Fields]) -> Fields:
    dtype, stack = products.working_dtype(model_matrix(members[0]).dtype), {}
    for name in members[0]:
        each = [fields[name].astype(dtype) for fields in members]
        if pieces.is_number(name):
            each = [jnp.broadcast_to(x, leaf.norm_shape) for x in each]
        x = jnp.stack(each)
        stack[name] = x.transpose(pieces.order(leaf, name, x.ndim))
    return stack


def _false_after(arrays: Any) -> Array:
    """False, but only once `arrays` are computed. XLA on a CPU discards `optimization_barrier`."""
    corner = sum(x[(0,) * x.ndim] for x in jax.tree.leaves(arrays))
    return jnp.logical_and(corner > 1, corner < 0)


def _wait(never: Array, members: Sequence[Fields]) -> list[Fields]:
    """Keeps a stack from being built early, which would hold every wave in memory at once."""
    first = {n: jnp.where(never, 0, x) if n in MATRICES else x for n, x in members[0].items()}
    return [first, *members[1:]]


def _unstack(stack: Stack, fields: Fields) -> list[Fields]:
    each = {
        name: jnp.unstack(x.transpose(np.argsort(pieces.order(stack.form, name, x.ndim))))
        for name, x in fields.items()
    }
    return [{name: x[i] for name, x in each.items()} for i in range(stack.axes[0].length)]


def _run(
    plan: Sequence[Stack], whole: bool, inputs: Members, shared: Fields, turn: Array | None
) -> tuple[Members, tuple[Members, Array]]:
    """The results' matrices, and apart from them their other fields and the next `turn`."""
    mesh = sharding.mesh_of(jax.tree.leaves(inputs))
    stacks = [
        _stack(stack.form, same if turn is None else _wait(turn, same))
        for stack, same in zip(plan, inputs, strict=True)
    ]
    kernels = functools.partial(run_kernels, [(s.kernel, s.form) for s in plan], local=whole)
    if whole:
        found = deal.on_whole_matrices(kernels, mesh, [s.axes for s in plan], stacks, shared)
    else:
        found = kernels(stacks, shared)
    matrices, others = [], []
    for stack, fields in zip(plan, found, strict=True):
        matrices.append(_unstack(stack, {n: x for n, x in fields.items() if n in MATRICES}))
        small = {n: sharding.pin(x, mesh) for n, x in fields.items() if n not in MATRICES}
        others.append(_unstack(stack, small))
    return matrices, (others, _false_after(found))


@functools.partial(jax.jit, static_argnames=("plan", "whole", "mesh"))
def run_wave(
    plan: tuple[Stack, ...],
    whole: bool,
    mesh: AbstractMesh,
    inputs: Members,
    shared: Fields,
    turn: Array | None,
) -> tuple[Members, Array | None]:
    """Matrices come back sharded like their inputs, and other fields replicated.

    `whole` asks that each matrix be on one device while its kernel runs. `turn` is the second
    result of the wave that must finish first.
    """
    models = [[model_matrix(fields) for fields in same] for same in inputs]
    run = sharding.on_auto_axes(functools.partial(_run, plan, whole), mesh, models)
    matrices, (others, turn) = run(inputs, shared, turn)
    both = zip(matrices, others, strict=True)
    return [[a | b for a, b in zip(*stack, strict=True)] for stack in both], turn
