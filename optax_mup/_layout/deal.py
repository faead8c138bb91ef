"""Deals a stack's matrices out to the devices of a mesh, whole, and brings the results back.

Inside `jit` an array's type shows its mesh, but on Auto axes not its spec. So each mesh axis in
turn is constrained onto a stack axis, which the compiler does with one all-to-all from wherever it
was. Asked to move several at once, it would gather the whole stack on every device.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from optax_mup._layout.leaf import Leaf
from optax_mup._layout.pieces import MATRICES, Fields, model_matrix
from optax_mup._layout.sharding import devices, pin

_ANY = PartitionSpec.UNCONSTRAINED


class StackAxis(NamedTuple):
    length: int
    # The Explicit mesh axes that shard it, and stay there.
    held: tuple[str, ...] = ()
    # Whether Auto axes are taken to shard it. If they do unexpectedly, it is gathered on the way.
    # If they unexpectedly do not, results come back sharded on it.
    experts: bool = False


def stack_axes(leaf: Leaf, count: int, matrix: Array) -> tuple[StackAxis, ...]:
    """The leading axes of a stack of `count` leaves that are sharded like `matrix`."""
    placed = jax.typeof(matrix).sharding
    named = count > 1 and re.search("expert|moe", leaf.path, re.IGNORECASE) is not None
    own = [
        StackAxis(
            leaf.shape[axis],
            tuple(jax.tree.leaves(placed.spec[axis])),
            bool(placed.mesh.auto_axes) and (named or i > 0),
        )
        for i, axis in enumerate(leaf.stack_axes)
    ]
    return (StackAxis(count), *own)


class _Deal:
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
        # Left open, an axis would pass the sharding that it is about to get back to the weights.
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
        # The operands of a selection are sharded alike, and the barrier keeps it from being folded.
        # JAX's `shard_alike` would tie together every array of this shape in the program.
        never = lax.optimization_barrier(jnp.bool_(False))
        return jnp.where(never, self._stage(model_matrix(stack), 0), x)


def on_whole_matrices(
    function: Callable[[list[Fields], Fields], list[Fields]],
    mesh: AbstractMesh,
    axes: Sequence[Sequence[StackAxis]],
    stacks: list[Fields],
    shared: Fields,
) -> list[Fields]:
    """`function(stacks, shared)`, with each device given its part of each stack's `axes`."""
    if devices(mesh) == 1:
        return function(stacks, shared)
    deals = [_Deal(mesh, each) for each in axes]
    specs: Any = [deal.spec for deal in deals]
    dealt = [
        {name: deal.out(name, x) for name, x in stack.items()}
        for deal, stack in zip(deals, stacks, strict=True)
    ]
    results = jax.shard_map(
        function, mesh=mesh, in_specs=(specs, PartitionSpec()), out_specs=specs, check_vma=False
    )(dealt, shared)
    return [
        {name: deal.back(name, x, stack) for name, x in result.items()}
        for deal, stack, result in zip(deals, stacks, results, strict=True)
    ]
