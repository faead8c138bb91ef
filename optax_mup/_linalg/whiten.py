"""Muon's direction in whitened input coordinates, with matrix products alone.

A layer's inputs lie mostly in a few directions. A step along those changes the layer's output far
more than the same step along the others, so they set the learning rate for all. The whitener `Q`
shrinks these strong directions, and the step `Qᵀ msign(QM)` goes further in the weak ones.

Shampoo and SOAP find such a matrix by eigendecomposition, which is slow on an accelerator. Here `Q`
is refreshed every few steps instead. With `Z = QM`, and `E = ZZᵀ` scaled to a mean eigenvalue of 1:

    Q ← (1 − δ)(I − δE) Q + δI

Along an eigenvector of `MMᵀ` with the eigenvalue `a`, this settles at `1/q − 1 ∝ q²a`. So `q` falls
as `a^(-1/3)` in strong directions, and stops at 1 in those that have no gradient at all.

`Q` is block diagonal. Its blocks are kept one below the other, in an array with a row for each
input, and are as few as fit its columns. Spare columns hold zeros.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products
from optax_mup._linalg.msign import DEFAULT_STEPS, msign
from optax_mup._linalg.routes import Route, widen
from optax_mup._linalg.seldom import only_if
from optax_mup._linalg.workarounds import computed_once

# δ. The whitener forgets in about 1 / δ refreshes.
_FORGET = 0.04
# With few Newton-Schulz steps it pays more to raise small singular values than to level large ones,
# so these need only come this near to 1.
_ROUGH_TOLERANCE = 0.5
# A step of low rank is not scaled up further than this.
_MOST_GROWTH = 3
# A bound on a step's spectral norm: `Q`, the sign and `M / ‖M‖` each have 1, but for rounding.
LONGEST_STEP = 1.1 * _MOST_GROWTH
# At this Frobenius norm, float16 holds every entry of a Gram matrix.
_LENGTH = 2.0**7


def block_side(inputs: int, columns: int) -> int:
    return math.ceil(inputs / math.ceil(inputs / columns))


def _in_blocks(x: Array, side: int) -> Array:
    """`x` in blocks of `side` rows. A single block gets no new axis, which would cost a copy."""
    if len(x) == side:
        return x
    return jnp.pad(x, ((0, -len(x) % side), (0, 0))).reshape(-1, side, x.shape[1])


def _joined(blocks: Array, rows: int) -> Array:
    return blocks.reshape(-1, blocks.shape[-1])[:rows]


def _sign(route: Route, m: Array, z: Array, q: Array, gain: Array, steps: int) -> Array:
    """`Qᵀ msign(QM)` at an exact sign's Frobenius norm. `q` and `z` have the factor `gain`."""
    tolerance = _ROUGH_TOLERANCE if steps < DEFAULT_STEPS else None
    sign = route.store(msign(route, _joined(z, len(m)), steps, tolerance))
    step = route.store(route.product(q.mT, _in_blocks(sign, q.shape[-1])))
    step, m = widen(_joined(step, len(m))) / gain, widen(m) * (gain / _LENGTH)
    length, descent = jnp.sqrt(jnp.maximum(jnp.sum(step * step), 1e-30)), jnp.sum(step * m)
    # A true sign has an inner product of at least 1 with `M / ‖M‖`. Where the inputs have low rank,
    # `Q` shrinks the only directions that matter, and learning would stall. So enough of `M / ‖M‖`
    # is added to reach 1. The growth and this top-up together stay within `_MOST_GROWTH`.
    most = (_MOST_GROWTH - 1) / jnp.maximum(1 - descent, 1 - 1 / _MOST_GROWTH)
    growth = jnp.minimum(min(m.shape) ** 0.5 / length, most)
    top_up = jnp.clip(1 - growth * descent, 0, 1)
    return route.store(growth * step + top_up * m)


def _refreshed(route: Route, whitener: Array, z: Array) -> Array:
    (rows, columns), side = whitener.shape, z.shape[-2]
    q = widen(_in_blocks(whitener[:, :side], side))
    # `ZZᵀ` and `ZᵀZ` have the same eigenvalues, so the smaller one serves to measure them.
    wide = side <= z.shape[-1]
    gram = route.store(route.product(z, z.mT) if wide else route.product(z.mT, z))
    mean = jnp.sum(widen(jnp.diagonal(gram, axis1=-2, axis2=-1))) / rows
    largest = jnp.max(jnp.sum(route.product(gram, gram) ** 2, (-2, -1))) ** 0.25
    # No direction may lose more than all of its length. That keeps ‖Q‖₂ at most 1 on any input.
    share = products.divide(1.0, jnp.maximum(mean / _FORGET, largest))
    both = (gram, route.store(q)) if wide else (z, route.store(route.product(z.mT, route.store(q))))
    kept = q - share * widen(route.store(route.product(*both)))
    new = (1 - _FORGET) * kept + _FORGET * jnp.eye(side, dtype=q.dtype)
    return jnp.pad(_joined(new, rows), ((0, 0), (0, columns - side))).astype(whitener.dtype)


@functools.partial(jax.jit, static_argnames=("route", "steps"))
def whitened_sign(
    route: Route, momentum: Array, whitener: Array, refresh: Array, steps: int
) -> tuple[Array, Array]:
    """The step, in the route's storage type, and the next `Q`, which is new only on a `refresh`."""
    m, side = computed_once(route.narrow(momentum)), block_side(*whitener.shape)
    # `gain` takes `M` to the norm `_LENGTH`. It is applied to `Q`, which saves a pass over `M`.
    gain = _LENGTH * lax.rsqrt(jnp.maximum(jnp.sum(widen(m) ** 2), 1e-4))
    q = route.store(gain * widen(_in_blocks(whitener[:, :side], side)))
    z = route.store(route.product(q, _in_blocks(m, side)))
    fixed = lax.stop_gradient(z)

    def renew(old: Array) -> Array:
        return jnp.where(refresh, _refreshed(route, old, fixed), old)

    whitener = only_if("refresh", refresh, renew, whitener)
    return _sign(route, m, z, q, gain, steps), whitener
