"""One wave of work: leaves are stacked, dealt to the devices, put through kernels and unstacked."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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


def _unstack(stack: Stack, fields: Fields) -> list[Fields]:
    each = {
        name: jnp.unstack(x.transpose(np.argsort(pieces.order(stack.form, name, x.ndim))))
        for name, x in fields.items()
    }
    return [{name: x[i] for name, x in each.items()} for i in range(stack.axes[0].length)]


def _run(
    plan: Sequence[Stack], whole: bool, inputs: Members, shared: Fields
) -> tuple[Members, Members]:
    """The results' matrices, and apart from them their other fields."""
    mesh = sharding.mesh_of(jax.tree.leaves(inputs))
    stacks = [_stack(stack.form, same) for stack, same in zip(plan, inputs, strict=True)]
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
    return matrices, others


@functools.partial(jax.jit, static_argnames=("plan", "whole", "mesh"))
def run_wave(
    plan: tuple[Stack, ...], whole: bool, mesh: AbstractMesh, inputs: Members, shared: Fields
) -> Members:
    """Matrices come back sharded like their inputs, and other fields replicated.

    `whole` asks that each matrix be on one device while its kernel runs.
    """
    models = [[model_matrix(fields) for fields in same] for same in inputs]
    run = sharding.on_auto_axes(functools.partial(_run, plan, whole), mesh, models)
    return [
        [a | b for a, b in zip(*stack, strict=True)]
        for stack in zip(*run(inputs, shared), strict=True)
    ]
