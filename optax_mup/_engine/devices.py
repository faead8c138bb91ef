"""Assigns a stack's matrices to the devices of a mesh, whole, and brings the results back.

Inside `jit` an array's type shows its mesh, but on Auto axes not its spec. So each mesh axis in
turn is constrained onto a stack axis, which the compiler does with one all-to-all from wherever it
was. Asked to move several at once, it would gather the whole stack on every device.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from optax_mup._engine.job import MATRICES, Fields, MatrixRule, model_matrix
from optax_mup._engine.sharding import pin, sharded_like
from optax_mup._spec.param import Leaf

_ANY = PartitionSpec.UNCONSTRAINED


class StackAxis(NamedTuple):
    length: int
    # The Explicit mesh axes that shard it, and stay there.
    held: tuple[str, ...] = ()
    # Whether Auto axes are taken to shard it. If they do unexpectedly, it is gathered on the way.
    # If they unexpectedly do not, results come back sharded on it.
    experts: bool = False


class Stack(NamedTuple):
    """Leaves of one form under one rule. Its `axes` count the leaves, and then their own slices."""

    rule: MatrixRule
    form: Leaf
    axes: tuple[StackAxis, ...]


def stack_axes(leaf: Leaf, count: int, matrix: Array) -> tuple[StackAxis, ...]:
    """The leading axes of a stack of `count` leaves that are sharded like `matrix`."""
    placed = jax.typeof(matrix).sharding
    named = count > 1 and leaf.in_experts
    own = [
        StackAxis(
            leaf.shape[axis],
            tuple(jax.tree.leaves(placed.spec[axis])),
            bool(placed.mesh.auto_axes) and (named or i > 0),
        )
        for i, axis in enumerate(leaf.stack_axes)
    ]
    return (StackAxis(count), *own)


class _Assignment:
    """Which mesh axes go onto which of a stack's leading axes, and the moves there and back."""

    def __init__(self, mesh: AbstractMesh, axes: Sequence[StackAxis]) -> None:
        self.mesh, self.axes = mesh, axes
        held = {name for axis in axes for name in axis.held}
        # An array axis that is sharded over several mesh axes can give up only its last.
        names = [name for name, size in reversed(mesh.shape_tuple) if size > 1 and name not in held]
        choices = itertools.product(range(len(axes)), repeat=len(names))
        self.moves = min((list(zip(names, to, strict=True)) for to in choices), key=self._cost)
        self.spec = PartitionSpec(*(names or None for names in self._after(self.moves)))

    def _after(self, moves: Sequence[tuple[str, int]]) -> list[tuple[str, ...]]:
        return [
            axis.held + tuple(name for name, to in moves if to == i)
            for i, axis in enumerate(self.axes)
        ]

    def _padded(self, moves: Sequence[tuple[str, int]]) -> list[int]:
        shares = (math.prod(self.mesh.shape[n] for n in names) for names in self._after(moves))
        return [a.length + -a.length % n for a, n in zip(self.axes, shares, strict=True)]

    def _cost(self, moves: Sequence[tuple[str, int]]) -> tuple[int, int]:
        return math.prod(self._padded(moves)), len({to for _, to in moves})

    def _stage(self, x: Array, done: int) -> Array:
        """After `done` moves. The mesh axes that are yet to move stay wherever they are."""
        # Keep an axis unsharded until its all-to-all. Otherwise XLA propagates the later sharding
        # backwards, and reshards the weights themselves.
        shut = {0} | {to for _, to in self.moves if not self.axes[to].experts}
        spec = [
            names or (None if i in shut else _ANY)
            for i, names in enumerate(self._after(self.moves[:done]))
        ]
        return pin(x, self.mesh, *spec, *[_ANY] * (x.ndim - len(spec)))

    def out(self, name: str, x: Array) -> Array:
        widths = [(0, n - x.shape[i]) for i, n in enumerate(self._padded(self.moves))]
        x = jnp.pad(x, widths + [(0, 0)] * (x.ndim - len(widths)))
        if name not in MATRICES:
            return pin(x, self.mesh)
        return functools.reduce(self._stage, range(len(self.moves)), x)

    def back(self, name: str, x: Array, stack: Fields) -> Array:
        unpadded = tuple(slice(axis.length) for axis in self.axes)
        if name not in MATRICES:
            return pin(x, self.mesh)[unpadded]
        x = functools.reduce(self._stage, reversed(range(len(self.moves))), x)[unpadded]
        return sharded_like(x, self._stage(model_matrix(stack), 0))


def on_whole_matrices(
    function: Callable[[Sequence[Stack], list[Fields], Fields], list[Fields]],
    mesh: AbstractMesh,
    shared: Fields,
    plan: Sequence[Stack],
    stacks: list[Fields],
) -> list[Fields]:
    """`function(plan, stacks, shared)`, with each device given its part of each stack's `axes`."""
    assignments = [_Assignment(mesh, stack.axes) for stack in plan]
    specs: Any = [assignment.spec for assignment in assignments]
    assigned = [
        {name: assignment.out(name, x) for name, x in stack.items()}
        for assignment, stack in zip(assignments, stacks, strict=True)
    ]
    results = jax.shard_map(
        functools.partial(function, plan),
        mesh=mesh,
        in_specs=(specs, PartitionSpec()),
        out_specs=specs,
        check_vma=False,
    )(assigned, shared)
    return [
        {name: assignment.back(name, x, stack) for name, x in result.items()}
        for assignment, stack, result in zip(assignments, stacks, results, strict=True)
    ]
