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
from optax_mup._spec.param import ParamSpec, piece_labels

_OTHER_SIDE = {"u": "v", "v": "u"}


class Run(NamedTuple):
    """Neighbouring pieces of one size, and where each kind of field holds them."""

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
    """The transposition of a field of `rank` axes, from leaves one after another to a stack."""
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
    """The inverse of `cut`, from the batches of every run, to a stack that begins `leading`."""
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


def per_piece(spec: ParamSpec, quantity: str) -> np.ndarray:
    """An attribute of the leaf's pieces, in a shape that broadcasts to `spec.norm_shape`."""
    return np.squeeze([getattr(piece, quantity) for piece in spec.pieces])


def piece_index(spec: ParamSpec) -> np.ndarray:
    """Which piece each entry is in, in a shape that broadcasts to the leaf's."""
    across = len(spec.out_sizes) > 1
    axes, sizes = (spec.out_axes, spec.out_sizes) if across else (spec.in_axes, spec.in_sizes)
    if len(sizes) == 1:
        return np.zeros((1,) * len(spec.shape), np.int32)
    index = piece_labels(sizes, spec.interleave)
    index = index.reshape([spec.shape[axis] for axis in axes]).transpose(np.argsort(axes))
    return np.expand_dims(index, [axis for axis in range(len(spec.shape)) if axis not in axes])


def adam_factors(spec: ParamSpec) -> Any:
    """What muP multiplies Adam's output by, in a shape that broadcasts to the leaf's."""
    factor = spec.adam_factor * layer_factors(spec)
    if not spec.piece_scales:
        return factor
    return factor * np.array(spec.piece_scales, np.float32)[piece_index(spec)]


def layer_factors(spec: ParamSpec, of_norms: bool = False) -> Any:
    """The `layer_multipliers`, in a shape that broadcasts to the leaf's, or to its norms'."""
    if not spec.layer_multipliers:
        return 1.0
    shape, axis = (spec.norm_shape, 0) if of_norms else (spec.shape, spec.stack_axes[0])
    lengths = [n if own == axis else 1 for own, n in enumerate(shape)]
    return np.array(spec.layer_multipliers, np.float32).reshape(lengths)


def step_lengths(spec: ParamSpec) -> np.ndarray:
    """The norm of a step at learning rate 1, in a shape that broadcasts to `spec.norm_shape`."""
    steps = per_piece(spec, "step")
    if not spec.layer_multipliers:
        return steps
    return steps * layer_factors(spec, of_norms=True)


def spread(spec: ParamSpec, numbers: jax.Array, labels: np.ndarray) -> jax.Array:
    """Gives each entry the number of its slice and label, or 0 if there is none.

    `numbers` begin with the stack axes. `labels`, like the result, broadcast to the leaf's shape.
    """
    kept = [n if axis in spec.stack_axes else 1 for axis, n in enumerate(spec.shape)]
    numbers = numbers.reshape(*kept, -1)
    # With a mask and not a reshape, since the labelled axes may be sharded.
    return jnp.where(labels[..., None] == np.arange(numbers.shape[-1]), numbers, 0).sum(-1)
