"""Muon's direction in whitened input coordinates, with matrix products alone.

A layer's inputs lie mostly in a few directions. A step along those changes the layer's output far
more than the same step along the others, so they set the learning rate for all. The whitener `Q`
shrinks the loud directions, and the step `Qᵀ msign(QM)` goes further in the quiet ones.

Shampoo and SOAP find such a matrix by eigendecomposition, which is slow on an accelerator. Here `Q`
is nudged at each step instead. With `Z = QM`, and `E = ZZᵀ` scaled to a mean eigenvalue of 1:

    Q ← (1 − δ)(I − κδE) Q + δI

Where the momentum has the power `a`, this settles at `1/q − 1 ∝ q²a`. So `q` falls as `a^(-1/3)` in
loud directions, and stops at 1 in those that have no gradient at all.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from optax_mup._linalg import products
from optax_mup._linalg.msign import msign
from optax_mup._linalg.routes import Route, widen

# δ. The whitener forgets in about 1 / δ steps.
_FORGET = 0.01
# κ. A direction of average power settles at about 1 / (1 + κ).
_STRENGTH = 1.0


def _nudged(route: Route, whitener: Array, stored: Array, z: Array) -> Array:
    # `ZZᵀ` and `ZᵀZ` have the same eigenvalues, so the smaller one serves to measure them.
    wide = z.shape[0] <= z.shape[1]
    gram = route.product(z, z.T) if wide else route.product(z.T, z)
    diagonal = jnp.diagonal(gram)
    peak = jnp.max(diagonal)
    gram = route.store(products.divide(gram, peak))
    largest = peak * jnp.sum(route.product(gram, gram) ** 2) ** 0.25
    # No direction may lose more than all of its length. That keeps ‖Q‖₂ at most 1 on any input.
    divisor = jnp.maximum(jnp.sum(diagonal) / (len(z) * _STRENGTH * _FORGET), largest)
    if wide:
        removed = products.divide(peak, divisor) * route.product(gram, stored)
    else:
        inner = route.store(route.product(z.T, stored))
        removed = products.divide(1.0, divisor) * route.product(z, inner)
    return (1 - _FORGET) * (whitener - removed) + _FORGET * jnp.eye(len(z), dtype=whitener.dtype)


@functools.partial(jax.jit, static_argnames=("route", "steps"))
def whitened_sign(
    route: Route, momentum: Float[Array, "n m"], whitener: Float[Array, "n n"], steps: int
) -> tuple[Float[Array, "n m"], Float[Array, "n n"]]:
    """`Qᵀ msign(QM)` at the Frobenius norm of that msign, and the next `Q`."""
    stored = route.store(whitener)
    z = route.narrow(route.product(stored, route.narrow(momentum)))
    sign = route.store(msign(route, z, steps))
    step = widen(route.store(route.product(stored.T, sign)))
    growth = products.divide(jnp.linalg.norm(widen(sign)), jnp.linalg.norm(step))
    return growth * step, _nudged(route, whitener, stored, z)
