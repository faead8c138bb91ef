"""Reshards a stack so that each device holds whole matrices, and brings the results back.

The mesh axes that shard the matrices have to move onto the stack's leading axes. Inside `jit` we
cannot see where an Auto axis is, so we only constrain where it must end up. The axes move one at a
time, each with one all-to-all. Asked to move several at once, XLA would gather the whole stack.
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
from optax_mup._engine.sharding import moving_order, over_mesh, pin, sharded_like
from optax_mup._spec.param import ParamSpec

_ANY = PartitionSpec.UNCONSTRAINED


class StackAxis(NamedTuple):
    length: int
    # The Explicit mesh axes that shard it, and stay there.
    held: tuple[str, ...] = ()
    # A guess that Auto axes shard it, as they do an axis of experts. A wrong False costs a gather,
    # and after a wrong True the results come back sharded along it.
    experts: bool = False


class Stack(NamedTuple):
    """Describes stacked leaves of one kind. The first axis counts them, and the rest are theirs."""

    rule: MatrixRule
    spec: ParamSpec
    axes: tuple[StackAxis, ...]

    @property
    def runs(self) -> list[pieces.Run]:
        return pieces.runs(self.spec, may_flip=not self.rule.sided)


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
    """Moves each mesh axis onto one of a stack's leading axes, chosen for the least padding.

    `moves` pairs each mesh axis with its leading axis. `out` makes them and `back` undoes them.
    """

    def __init__(self, mesh: AbstractMesh, axes: Sequence[StackAxis]) -> None:
        self.mesh, self.axes = mesh, axes
        held = {name for axis in axes for name in axis.held}
        names = [name for name in moving_order(mesh) if name not in held]
        choices = itertools.product(range(len(axes)), repeat=len(names))
        self.moves = min((list(zip(names, to, strict=True)) for to in choices), key=self._cost)
        self.spec = PartitionSpec(*(names or None for names in self._after(self.moves)))

    def _after(self, moves: Sequence[tuple[str, int]]) -> list[tuple[str, ...]]:
        """The mesh axes on each leading axis after these moves."""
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
        """Constrains `x` to its sharding after `done` moves. Other mesh axes stay put."""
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
        """Whether the field is worth moving. Small ones are replicated."""
        if name == STATE:
            return any(over_mesh(x.shape[len(self.axes) :], self.mesh))
        return name in MATRICES

    def _from_rest(self, x: Array) -> list[Sequence[Any]]:
        """The specs by which a state gets from where it is kept to the first `_stage`."""
        own, free = over_mesh(x.shape[len(self.axes) :], self.mesh), [None] * len(self.axes)
        held = [axis.held or None for axis in self.axes]
        if not any(held):
            return [free + own]
        # Only the last mesh axis on an array axis can move. So the held ones are first put last,
        # and then moved to their stack axes.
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
