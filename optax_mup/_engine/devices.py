"""Assigns a stack's matrices to the devices of a mesh, whole, and brings the results back.

Inside `jit` an array's type shows its mesh, but on Auto axes not its spec. So each mesh axis in
turn is constrained onto a stack axis, which the compiler does with one all-to-all from wherever it
was. Asked to move several at once, it would gather the whole stack on every device.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from optax_mup._engine import pieces
from optax_mup._engine.job import MATRICES, STATE, Fields, MatrixRule, like, map_fields
from optax_mup._engine.sharding import moving_order, pin, sharded_like, spread
from optax_mup._spec.param import ParamSpec

_ANY = PartitionSpec.UNCONSTRAINED


class StackAxis(NamedTuple):
    length: int
    # The Explicit mesh axes that shard it, and stay there.
    held: tuple[str, ...] = ()
    # Whether Auto axes are taken to shard it. If they do unexpectedly, it is gathered on the way.
    # If they unexpectedly do not, results come back sharded on it.
    experts: bool = False


class Stack(NamedTuple):
    """Like leaves under one rule. Its `axes` count the leaves, and then their own slices."""

    rule: MatrixRule
    spec: ParamSpec
    axes: tuple[StackAxis, ...]

    @property
    def runs(self) -> list[pieces.Run]:
        return pieces.runs(self.spec, may_flip=not (self.rule.sided or self.rule.external))


def stack_axes(spec: ParamSpec, count: int, matrix: Array) -> tuple[StackAxis, ...]:
    """The leading axes of a stack of `count` leaves that are sharded like `matrix`."""
    placed = jax.typeof(matrix).sharding
    named = count > 1 and spec.sharding_hint.experts
    own = [
        StackAxis(
            spec.shape[axis],
            tuple(jax.tree.leaves(placed.spec[axis])),
            bool(placed.mesh.auto_axes) and (named or i > 0),
        )
        for i, axis in enumerate(spec.stack_axes)
    ]
    return (StackAxis(count), *own)


class _Assignment:
    """Which mesh axes go onto which of a stack's leading axes, and the moves there and back."""

    def __init__(self, mesh: AbstractMesh, axes: Sequence[StackAxis]) -> None:
        self.mesh, self.axes = mesh, axes
        held = {name for axis in axes for name in axis.held}
        names = [name for name in moving_order(mesh) if name not in held]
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

    def _state_is_home(self, x: Array) -> bool:
        """Whether `state_spec` keeps each matrix's state whole on some device already."""
        return x.ndim > 3 and len(self.axes) > 1 and self.axes[1].length % self.mesh.size == 0

    def _is_large(self, name: str, x: Array) -> bool:
        return (
            any(spread(x.shape[len(self.axes) :], self.mesh)) if name == STATE else name in MATRICES
        )

    def _from_rest(self, x: Array) -> list[Sequence[Any]]:
        """The specs by which a state gets from where it is kept to the first `_stage`."""
        own, free = spread(x.shape[len(self.axes) :], self.mesh), [None] * len(self.axes)
        held = [axis.held or None for axis in self.axes]
        if not any(held):
            return [free + own]
        # Held mesh axes join the stack axes that they shard, once they are last in line to move.
        moving = {name for axis in self.axes for name in axis.held}
        last = [names and tuple(sorted(names, key=moving.__contains__)) for names in own]
        rest = [tuple(name for name in names or () if name not in moving) or None for names in own]
        return [free + own, free + last, held + rest]

    def _through(self, x: Array, specs: Iterable[Sequence[Any]]) -> Array:
        return functools.reduce(lambda x, spec: pin(x, self.mesh, *spec), specs, x)

    def out(self, name: str, x: Array) -> Array:
        if name == STATE and self._state_is_home(x):
            return x
        x = self._through(x, self._from_rest(x)) if name == STATE else x
        widths = [(0, n - x.shape[i]) for i, n in enumerate(self._padded(self.moves))]
        x = jnp.pad(x, widths + [(0, 0)] * (x.ndim - len(widths)))
        if not self._is_large(name, x):
            return pin(x, self.mesh)
        return functools.reduce(self._stage, range(len(self.moves)), x)

    def back(self, stack: Fields, name: str, x: Array) -> Array:
        unpadded = tuple(slice(axis.length) for axis in self.axes)
        if name == STATE and self._state_is_home(x):
            return x
        if not self._is_large(name, x):
            return pin(x, self.mesh)[unpadded]
        x = functools.reduce(self._stage, reversed(range(len(self.moves))), x)[unpadded]
        if name == STATE:
            return self._through(x, reversed(self._from_rest(x)))
        return sharded_like(x, self._stage(like(stack, name), 0))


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
        map_fields(assignment.out, stack)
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
        map_fields(functools.partial(assignment.back, stack), result)
        for assignment, stack, result in zip(assignments, stacks, results, strict=True)
    ]
