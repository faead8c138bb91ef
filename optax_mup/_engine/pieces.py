"""Cuts stacks of one kind of parameter into batches of single matrices, and joins them again.

A stack's fields begin with an axis that counts its leaves, and then their own stack axes. Matrices
go on with the in axes and the out axes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._engine.job import MATRICES, Fields
from optax_mup._spec.param import Leaf

_OTHER_SIDE = {"u": "v", "v": "u"}


class Run(NamedTuple):
    """Neighbouring pieces of one size, and where each kind of field holds them."""

    pieces: slice
    rows: slice
    columns: slice
    u: slice
    v: slice
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    shape: tuple[int, int]
    flipped: bool

    def oriented(self, name: str) -> str:
        """The matrix rule's name for a leaf's field, and the reverse."""
        return _OTHER_SIDE.get(name, name) if self.flipped else name


def runs(leaf: Leaf) -> list[Run]:
    found, piece, u, v = [], 0, 0, 0
    for (rows, columns), same in itertools.groupby(
        itertools.product(leaf.in_sizes, leaf.out_sizes)
    ):
        count = len(list(same))
        u_span, v_span = slice(u, u + count * rows), slice(v, v + count * columns)
        found.append(
            Run(
                slice(piece, piece + count),
                u_span if len(leaf.in_sizes) > 1 else slice(None),
                v_span if len(leaf.out_sizes) > 1 else slice(None),
                u_span,
                v_span,
                count,
                (rows, columns),
                rows < columns if leaf.hidden else leaf.blocks_along_out,
            )
        )
        piece, u, v = piece + count, u_span.stop, v_span.stop
    return found


def order(leaf: Leaf, name: str, rank: int) -> tuple[int, ...]:
    """The transposition of a field of `rank` axes, from leaves one after another to a stack."""
    if name not in MATRICES:
        return tuple(range(rank))
    return (0, *(axis + 1 for axis in leaf.stack_axes + leaf.in_axes + leaf.out_axes))


def cut(leaf: Leaf, run: Run, name: str, x: Array) -> Array:
    """One run of a stack's field, with a single batch axis. Matrices are still (in, out)."""
    leading = 1 + len(leaf.stack_axes)
    slices, (rows, columns) = math.prod(x.shape[:leading]), run.shape
    if name in MATRICES:
        x = x.reshape(slices, sum(leaf.in_sizes), sum(leaf.out_sizes))[:, run.rows, run.columns]
        if len(leaf.out_sizes) > 1:
            x = x.reshape(slices, rows, run.count, columns).swapaxes(1, 2)
        return x.reshape(-1, rows, columns)
    if name in _OTHER_SIDE:
        x = x.reshape(slices, *x.shape[leading:])[:, getattr(run, name)]
        return x.reshape(slices * run.count, -1, *x.shape[2:])
    return x.reshape(slices, -1)[:, run.pieces].ravel()


def join(leaf: Leaf, name: str, batches: Sequence[Array], leading: tuple[int, ...]) -> Array:
    """The inverse of `cut`, from the batches of every run, to a stack that begins `leading`."""
    slices = math.prod(leading)
    if name in MATRICES:
        parts, across = [], len(leaf.out_sizes) > 1
        for run, x in zip(runs(leaf), batches, strict=True):
            x, (rows, columns) = x.reshape(slices, run.count, *run.shape), run.shape
            parts.append(
                x.swapaxes(1, 2).reshape(slices, rows, -1)
                if across
                else x.reshape(slices, -1, columns)
            )
        x = jnp.concatenate(parts, axis=2 if across else 1)
        return x.reshape(*leading, *(leaf.shape[a] for a in leaf.in_axes + leaf.out_axes))
    if name in _OTHER_SIDE:
        x = jnp.concatenate([x.reshape(slices, -1, *x.shape[2:]) for x in batches], axis=1)
        return x.reshape(*leading, *x.shape[1:])
    x = jnp.concatenate([x.reshape(slices, -1) for x in batches], axis=1)
    return x.reshape(*leading, *leaf.norm_shape[len(leaf.stack_axes) :])


def flip(fields: Fields) -> Fields:
    return {name: x.mT if name in MATRICES else x for name, x in fields.items()}


def per_piece(leaf: Leaf, quantity: str) -> np.ndarray:
    """An attribute of the leaf's pieces, in a shape that broadcasts to `leaf.norm_shape`."""
    return np.squeeze([getattr(piece, quantity) for piece in leaf.pieces])


def piece_index(leaf: Leaf) -> np.ndarray:
    """Which piece each entry is in, in a shape that broadcasts to the leaf's."""
    across = len(leaf.out_sizes) > 1
    axes, sizes = (leaf.out_axes, leaf.out_sizes) if across else (leaf.in_axes, leaf.in_sizes)
    if len(sizes) == 1:
        return np.zeros((1,) * len(leaf.shape), np.int32)
    index = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    index = index.reshape([leaf.shape[axis] for axis in axes]).transpose(np.argsort(axes))
    return np.expand_dims(index, [axis for axis in range(len(leaf.shape)) if axis not in axes])
