"""Cuts stacks of one kind of parameter into batches of single matrices, and joins them again.

A stack's fields begin with an axis that counts its leaves, and then their own stack axes. Matrices
go on with the in axes and the out axes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mup._engine.job import MATRICES, STATE, WHITENER, Fields
from optax_mup._spec.param import ParamSpec

_OTHER_SIDE = {"u": "v", "v": "u"}


class Run(NamedTuple):
    """A run of neighbouring pieces of one size. The slices find them in each kind of field."""

    # Its place among the leaf's runs.
    number: int
    pieces: slice
    rows: slice
    columns: slice
    u: slice
    v: slice
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    shape: tuple[int, int]
    # Whether the matrix rule gets these pieces transposed.
    flipped: bool

    @property
    def oriented_shape(self) -> tuple[int, int]:
        return (self.shape[1], self.shape[0]) if self.flipped else self.shape

    def oriented(self, name: str) -> str:
        """The matrix rule's name for a leaf's field, and the reverse."""
        return _OTHER_SIDE.get(name, name) if self.flipped else name


def runs(spec: ParamSpec, may_flip: bool = False) -> list[Run]:
    found, piece, u, v = [], 0, 0, 0
    for (rows, columns), same in itertools.groupby(
        itertools.product(spec.in_sizes, spec.out_sizes)
    ):
        count = len(list(same))
        u_span, v_span = slice(u, u + count * rows), slice(v, v + count * columns)
        found.append(
            Run(
                len(found),
                slice(piece, piece + count),
                u_span if len(spec.in_sizes) > 1 else slice(None),
                v_span if len(spec.out_sizes) > 1 else slice(None),
                u_span,
                v_span,
                count,
                (rows, columns),
                may_flip and (rows < columns if spec.hidden else spec.blocks_along_out),
            )
        )
        piece, u, v = piece + count, u_span.stop, v_span.stop
    return found


def order(spec: ParamSpec, name: str, rank: int) -> tuple[int, ...]:
    """The transposition that puts a stacked field's axes in order: leaves, stack, in, out."""
    if name not in MATRICES:
        return tuple(range(rank))
    return (0, *(axis + 1 for axis in spec.stack_axes + spec.in_axes + spec.out_axes))


def _gather_pieces(spec: ParamSpec, x: Any) -> Any:
    """Reorders the columns of interleaved pieces, so that each piece lies in one run."""
    if spec.interleave == 1:
        return x
    groups = x.reshape(*x.shape[:2], spec.interleave, -1)
    parts = jnp.split(groups, np.cumsum(spec.out_sizes[:-1]) // spec.interleave, axis=3)
    return jnp.concatenate([part.reshape(*x.shape[:2], -1) for part in parts], axis=2)


def _interleave_pieces(spec: ParamSpec, x: Any) -> Any:
    if spec.interleave == 1:
        return x
    parts = jnp.split(x, np.cumsum(spec.out_sizes[:-1]), axis=2)
    return jnp.concatenate([part.reshape(*x.shape[:2], spec.interleave, -1) for part in parts], 3)


def cut(spec: ParamSpec, run: Run, name: str, x: Any) -> Any:
    """One run of a stack's field, with a single batch axis. Matrices are still (in, out)."""
    leading = 1 + len(spec.stack_axes)
    if name == STATE:
        batch = 1 + len(spec.norm_shape)
        return jax.tree.map(
            lambda x: x.reshape(math.prod(x.shape[:batch]), *x.shape[batch:]), x[run.number]
        )
    slices, (rows, columns) = math.prod(x.shape[:leading]), run.shape
    if name in MATRICES:
        x = x.reshape(slices, sum(spec.in_sizes), -1)
        if len(spec.pieces) == 1:
            return x
        x = _gather_pieces(spec, x)[:, run.rows, run.columns]
        if len(spec.out_sizes) > 1:
            x = x.reshape(slices, rows, run.count, columns).swapaxes(1, 2)
        return x.reshape(-1, rows, columns)
    if name in _OTHER_SIDE:
        x = x.reshape(slices, *x.shape[leading:])[:, getattr(run, name)]
        return x.reshape(slices * run.count, -1, *x.shape[2:])
    return x.reshape(slices, -1)[:, run.pieces].ravel()


def join(spec: ParamSpec, name: str, batches: Sequence[Any], leading: tuple[int, ...]) -> Any:
    """The inverse of `cut`, from the batches of every run. `leading` is the stack's own shape."""
    slices = math.prod(leading)
    if name == STATE:
        counts = [(run.count,) if len(spec.pieces) > 1 else () for run in runs(spec)]
        return tuple(
            jax.tree.map(lambda x, count=count: x.reshape(*leading, *count, *x.shape[1:]), tree)
            for count, tree in zip(counts, batches, strict=True)
        )
    if name in MATRICES:
        sides = [spec.shape[axis] for axis in spec.in_axes + spec.out_axes]
        if name == WHITENER and len(spec.pieces) == 1:
            return batches[0].reshape(*leading, *sides[:-1], -1)
        parts, across = [], len(spec.out_sizes) > 1
        for run, x in zip(runs(spec), batches, strict=True):
            x, (rows, columns) = x.reshape(slices, run.count, *run.shape), run.shape
            parts.append(
                x.swapaxes(1, 2).reshape(slices, rows, -1)
                if across
                else x.reshape(slices, -1, columns)
            )
        x = _interleave_pieces(spec, jnp.concatenate(parts, axis=2 if across else 1))
        return x.reshape(*leading, *sides)
    if name in _OTHER_SIDE:
        x = jnp.concatenate([x.reshape(slices, -1, *x.shape[2:]) for x in batches], axis=1)
        return x.reshape(*leading, *x.shape[1:])
    x = jnp.concatenate([x.reshape(slices, -1) for x in batches], axis=1)
    return x.reshape(*leading, *spec.norm_shape[len(spec.stack_axes) :])


def flip(fields: Fields) -> Fields:
    return {name: x.mT if name in MATRICES else x for name, x in fields.items()}
