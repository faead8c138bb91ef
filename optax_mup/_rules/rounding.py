"""Stochastic rounding, so that weights in a half type move on average as they do in float32.

bfloat16 has 8 significant bits, so rounding to the nearest drops every step below about 1/500 of
its weight. Here a weight goes to one of the two numbers around its target, and the nearer the
likelier. The draw depends only on the path, the entry's place and the step count. So it needs no
state, and is the same on every replica and after a resume.
"""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._trees import Arrays

# At each step an entry's draw advances by an irrational stride, modulo 1. Such draws cover [0, 1)
# more evenly than independent ones, so under a steady step the rounding errors cancel. A constraint
# may round an optimizer's result again, so they need unrelated strides. These are the fractional
# parts of the golden ratio, of √2 and of √3, times 2³².
OPTIMIZER, CONSTRAINT, LOGITS = 0x9E3779B9, 0x6A09E667, 0xBB67AE85


def is_half(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def places(shape: tuple[int, ...], axis: int) -> Array:
    """Each entry's index along one axis, in a shape that broadcasts to `shape`."""
    kept = [length if own == axis else 1 for own, length in enumerate(shape)]
    return jnp.arange(shape[axis], dtype=jnp.uint32).reshape(kept)


def _draws(shape: tuple[int, ...], salt: Array, advance: Array) -> Array:
    """Numbers in [0, 1): a hash of `salt` and of each entry's place, plus `advance`."""
    bits = salt
    for axis in range(len(shape)):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + places(shape, axis)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(factor)
    return ((bits + advance) >> 8).astype(jnp.float32) / 2**24


@jax.jit
def _onto_grid(weight: Array, update: Array, salt: Array, advance: Array) -> Array:
    update, kind = update.astype(jnp.float32), jnp.finfo(weight.dtype)
    start, step = lax.stop_gradient((weight.astype(jnp.float32), update))
    target = start + step
    # With the exponent's bits alone, a number is the power of two at or below its magnitude.
    exponent = lax.bitcast_convert_type(target, jnp.uint32) & jnp.uint32(0x7F800000)
    power = lax.bitcast_convert_type(exponent, jnp.float32)
    # Accelerators flush numbers below float32's normal range to 0.
    least = max(float(kind.smallest_subnormal), float(jnp.finfo(jnp.float32).tiny))
    spacing = jnp.maximum(power * float(kind.eps), least)
    below = jnp.floor(target / spacing)
    goes_up = _draws(weight.shape, salt, advance) < target / spacing - below
    # The last term is 0, and gives the result the derivative of the update.
    return (jnp.where(goes_up, below + 1, below) * spacing - start + (update - step)).astype(
        weight.dtype
    )


def rounded(updates: Arrays, halves: Mapping[str, Any], count: Array, stride: int) -> Arrays:
    """The updates that take the weights in `halves` exactly onto numbers of their type."""
    if not halves:
        return updates
    onto_grid = functools.partial(_onto_grid, advance=count.astype(jnp.uint32) * jnp.uint32(stride))
    return updates | {
        path: onto_grid(weight, updates[path], jnp.uint32(zlib.crc32(path.encode(), stride)))
        for path, weight in halves.items()
        if path in updates
    }
