"""Stops parameters that no longer get a gradient, such as an expert that no token is routed to.

A sign ignores its input's size, so a momentum that only decays keeps its parameter moving at full
speed until it underflows, some 800 steps later.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._engine.pieces import piece_index
from optax_mup._spec.param import Leaf
from optax_mup._trees import flatten

# The state has no field in which to count a parameter's idle steps, so all are checked at once this
# often. A gradient that is skipped between two checks costs no momentum. The period is a prime, so
# that a parameter that is trained in turns with others is not idle at every check.
_PERIOD = 31


def _has_gradient(leaf: Leaf, gradient: Array) -> Array:
    """For each slice and piece, in a shape that broadcasts to the leaf's."""
    index, sides = piece_index(leaf), leaf.in_axes + leaf.out_axes
    cut = tuple(axis for axis in sides if index.shape[axis] > 1)
    found = jnp.any(gradient != 0, tuple(axis for axis in sides if axis not in cut), keepdims=True)
    if not cut:
        return found
    # With masks and not a reshape, since the cut axes may be sharded.
    member = index[..., None] == np.arange(len(leaf.pieces))
    return jnp.any(jnp.any(found[..., None] & member, cut, keepdims=True) & member, -1)


def drop_idle(momenta: Any, grads: Any, leaves: list[Leaf], count: Array) -> Any:
    """At every `_PERIOD`th step, zeroes the momentum of each slice whose gradient is all zeros."""
    flat, gradients, kept = flatten(momenta), flatten(grads).arrays, {}
    waiting = count % _PERIOD != _PERIOD - 1
    for leaf in leaves:
        # The rows of a table go idle one by one, which is for Adam to handle.
        if leaf.path in flat.arrays and leaf.trained and leaf.role not in ("embedding", "head"):
            keep = waiting | _has_gradient(leaf, gradients[leaf.path])
            kept[leaf.path] = jnp.where(keep, flat.arrays[leaf.path], 0)
    return flat.replace(kept)
