"""The matrix sign `UVᵀ` by Newton-Schulz iteration."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from optax_mup._linalg import products
from optax_mup._linalg.coefficients import minimax_quintics

DEFAULT_STEPS = 5

# From this ratio of the sides, steps on the Gram matrix are cheaper than steps on the matrix.
_GRAM_ASPECT = 1.5
# Each step multiplies the Gram matrix's rounding error by up to 70, so it is formed anew after this
# many. In bfloat16 or TF32 even two are too many, which keeps the Gram form to CPUs.
_GRAM_STEPS = 3


def _shrink(square: Array) -> Array:
    """The first step's own products give ‖(XᵀX)²‖_F^¼, a far tighter bound on σ₁ than ‖X‖_F."""
    return products.divide(1.0, jnp.sum(square * square) ** 0.125)


def _plain(matmul: Callable[[Array, Array], Array], quintics: Array, x: Array) -> Array:
    """Three whole products in each step, which corrects the rounding of the steps before it."""

    def powers(x: Array) -> tuple[Array, Array]:
        gram = matmul(x.T, x)
        return gram, matmul(gram, gram)

    def step(x: Array, gram: Array, square: Array, quintic: Array) -> Array:
        return quintic[0] * x + matmul(x, quintic[1] * gram + quintic[2] * square)

    gram, square = powers(x)
    shrink = _shrink(square)
    x = step(x * shrink, gram * shrink**2, square * shrink**4, quintics[0])
    return lax.scan(lambda x, quintic: (step(x, *powers(x), quintic), None), x, quintics[1:])[0]


def _on_gram(y: Float[Array, "n m"], quintics: Array, first: Array | bool) -> Array:
    """Several steps on a wide or square matrix, with only two products of its size.

    A step is `Y ← ZY`, where `Z` is a polynomial in `YYᵀ`. All these factors commute, so their
    products are symmetric.
    """

    def factor(gram: Array, square: Array, quintic: Array) -> Array:
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        return quintic[0] * identity + quintic[1] * gram + quintic[2] * square

    def step(carry: tuple[Array, Array, Array], quintic: Array) -> tuple[tuple, None]:
        gram, z, total = carry
        gram = products.symmetric(products.symmetric(z, gram), z)
        z = factor(gram, products.symmetric(gram, gram), quintic)
        return (gram, z, products.symmetric(z, total)), None

    gram = products.symmetric(y, y)
    square = products.symmetric(gram, gram)
    shrink = jnp.where(first, _shrink(square), 1)
    z = factor(gram, square, quintics[0] * jnp.stack([shrink, shrink**3, shrink**5]))
    total = lax.scan(step, (gram, z, z), quintics[1:])[0][-1] if len(quintics) > 1 else z
    return products.exact(total, y)


def _fewest_flops(quintics: Array, x: Array) -> Array:
    rows, columns = x.shape
    y = x if rows == columns else x.T
    size = _GRAM_STEPS if rows >= _GRAM_ASPECT * columns else 1
    # The odd steps go first, since the first steps magnify errors most.
    odd = len(quintics) % size
    if odd:
        y = _on_gram(y, quintics[:odd], first=True)
    rounds = quintics[odd:].reshape(-1, size, 3)
    firsts = jnp.arange(odd, odd + len(rounds)) == 0
    y = lax.scan(lambda y, given: (_on_gram(y, *given), None), y, (rounds, firsts))[0]
    return y if rows == columns else y.T


@functools.partial(jax.jit, static_argnames=("steps", "exact"))
def msign(x: Float[Array, "m n"], steps: int, exact: bool = False) -> Float[Array, "m n"]:
    """The sign of a tall or square matrix. `exact` asks for full-precision products."""
    x = products.normalize(x)
    rows, columns = x.shape
    if columns == 1:
        return x
    quintics = jnp.asarray(minimax_quintics(steps), x.dtype)
    plain = functools.partial(_plain, products.exact if exact else products.fast, quintics)
    if exact or (rows < _GRAM_ASPECT * columns and columns < products.BLOCKED_SIDE):
        return plain(x)
    return products.by_platform(x, functools.partial(_fewest_flops, quintics), plain)
