"""A spec's numbers for each slice and piece, as arrays that broadcast to a leaf or to its norms."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_mup._spec.param import ParamSpec, piece_labels


def along(shape: Sequence[int], axes: Sequence[int], numbers: np.ndarray) -> np.ndarray:
    """One number for each feature on these `axes`, laid out to broadcast to `shape`."""
    numbers = numbers.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    return np.expand_dims(numbers, [axis for axis in range(len(shape)) if axis not in axes])


def piece_index(spec: ParamSpec) -> np.ndarray:
    """Which piece each entry of the leaf is in."""
    across = len(spec.out_sizes) > 1
    axes, sizes = (spec.out_axes, spec.out_sizes) if across else (spec.in_axes, spec.in_sizes)
    if len(sizes) == 1:
        return np.zeros((1,) * len(spec.shape), np.int32)
    return along(spec.shape, axes, piece_labels(sizes, spec.interleave))


def per_piece(spec: ParamSpec, quantity: str) -> np.ndarray:
    """An attribute of the leaf's pieces, for each of its norms."""
    return np.squeeze([getattr(piece, quantity) for piece in spec.pieces])


def layer_factors(spec: ParamSpec, of_norms: bool = False) -> Any:
    """The `layer_multipliers`, for each entry of the leaf or for each of its norms."""
    if not spec.layer_multipliers:
        return 1.0
    shape, axis = (spec.norm_shape, 0) if of_norms else (spec.shape, spec.stack_axes[0])
    return along(shape, (axis,), np.array(spec.layer_multipliers, np.float32))


def adam_factors(spec: ParamSpec) -> Any:
    """What muP multiplies Adam's output by, for each entry of the leaf."""
    factor = spec.adam_factor * layer_factors(spec)
    if not spec.piece_scales:
        return factor
    return factor * np.array(spec.piece_scales, np.float32)[piece_index(spec)]


def step_lengths(spec: ParamSpec) -> np.ndarray:
    """The norm of a step at learning rate 1, for each of the leaf's norms."""
    return np.asarray(per_piece(spec, "step") * layer_factors(spec, of_norms=True))


def step_factors(spec: ParamSpec) -> np.ndarray:
    """`step_lengths`, for each entry of the leaf."""
    return np.array([piece.step for piece in spec.pieces])[piece_index(spec)] * layer_factors(spec)


def spread(spec: ParamSpec, numbers: jax.Array, labels: np.ndarray) -> jax.Array:
    """For each entry of the leaf, `numbers[its slice, its label]`, or 0 if the label is -1."""
    kept = [n if axis in spec.stack_axes else 1 for axis, n in enumerate(spec.shape)]
    numbers = numbers.reshape(*kept, -1)
    # With a mask and not a reshape, since the labelled axes may be sharded.
    return jnp.where(labels[..., None] == np.arange(numbers.shape[-1]), numbers, 0).sum(-1)
