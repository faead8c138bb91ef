"""The matrix sign `UVᵀ` by Newton-Schulz iteration."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from optax_mup._linalg import products
from optax_mup._linalg.coefficients import minimax_quintics

DEFAULT_STEPS = 5


@functools.partial(jax.jit, static_argnames=("steps", "exact"))
def msign(x: Float[Array, "m n"], steps: int, exact: bool = False) -> Float[Array, "m n"]:
    """The sign of a tall or square matrix. `exact` asks for full-precision products."""
    if x.shape[1] == 1:
        return products.normalize(x)
    matmul = products.exact if exact else products.fast
    quintics = jnp.asarray(minimax_quintics(steps), x.dtype)

    def powers(x: Array) -> tuple[Array, Array]:
        gram = matmul(x.T, x)
        return gram, matmul(gram, gram)

    def step(x: Array, gram: Array, square: Array, quintic: Array) -> Array:
        return quintic[0] * x + matmul(x, quintic[1] * gram + quintic[2] * square)

    x = products.normalize(x)
    gram, square = powers(x)
    # The first step's own products give ‖(XᵀX)²‖_F^¼, a far tighter bound on σ₁ than ‖X‖_F.
    shrink = products.divide(1.0, jnp.sum(square * square) ** 0.125)
    x = step(x * shrink, gram * shrink**2, square * shrink**4, quintics[0])
    return lax.scan(lambda x, quintic: (step(x, *powers(x), quintic), None), x, quintics[1:])[0]
