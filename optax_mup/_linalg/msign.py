"""The matrix sign `UVᵀ` by Newton-Schulz iteration."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from optax_mup._linalg import products, symmetric
from optax_mup._linalg.coefficients import minimax_quintics
from optax_mup._linalg.symmetric import Upper

DEFAULT_STEPS = 5

# From this ratio of the sides, steps on the Gram matrix are cheaper than steps on the matrix.
_GRAM_ASPECT = 1.5
# Each step multiplies the Gram matrix's rounding error by up to 70, so it is formed anew after this
# many. In bfloat16 or TF32 even two are too many, which keeps the Gram form to CPUs.
_GRAM_STEPS = 3


def _shrink(sum_of_squares: Array) -> Array:
    """The first step's own products give ‖(XᵀX)²‖_F^¼, a far tighter bound on σ₁ than ‖X‖_F."""
    return products.divide(1.0, sum_of_squares**0.125)


def _plain(matmul: Callable[[Array, Array], Array], quintics: Array, x: Array) -> Array:
    """Three whole products in each step, which corrects the rounding of the steps before it."""
    if x.shape[0] < x.shape[1]:
        return _plain(matmul, quintics, x.T).T

    def powers(x: Array) -> tuple[Array, Array]:
        gram = matmul(x.T, x)
        return gram, matmul(gram, gram)

    def step(x: Array, gram: Array, square: Array, quintic: Array) -> Array:
        return quintic[0] * x + matmul(x, quintic[1] * gram + quintic[2] * square)

    gram, square = powers(x)
    shrink = _shrink(jnp.sum(square * square))
    x = step(x * shrink, gram * shrink**2, square * shrink**4, quintics[0])
    return lax.scan(lambda x, quintic: (step(x, *powers(x), quintic), None), x, quintics[1:])[0]


def _on_gram(x: Array, quintics: Array, first: Array | bool) -> Array:
    """Several steps with only two products of the matrix's own size.

    A step multiplies the short side by `Z`, a polynomial in that side's Gram matrix. All these
    factors commute, so their products are symmetric.
    """

    def factor(gram: Upper, square: Upper, quintic: Array) -> list[Array]:
        terms = (symmetric.identity_like(gram), gram, square)
        a, b, c = quintic
        return symmetric.rows(jax.tree.map(lambda i, g, s: a * i + b * g + c * s, *terms))

    def times(a: list[Array], b: list[Array]) -> list[Array]:
        return symmetric.rows(symmetric.product(a, b))

    def powers(a: list[Array], b: list[Array]) -> tuple[list[Array], Upper, Upper]:
        gram = symmetric.product(a, b)
        rows = symmetric.rows(gram)
        return rows, gram, symmetric.product(rows, rows)

    def step(carry: tuple[list[Array], ...], quintic: Array) -> tuple[tuple, None]:
        rows, z, total = carry
        rows, gram, square = powers(times(z, rows), z)
        z = factor(gram, square, quintic)
        return (rows, z, times(z, total)), None

    parts = symmetric.split(x)
    rows, gram, square = powers(parts, parts)
    shrink = jnp.where(first, _shrink(symmetric.sum_of_squares(square)), 1)
    z = factor(gram, square, quintics[0] * jnp.stack([shrink, shrink**3, shrink**5]))
    total = lax.scan(step, (rows, z, z), quintics[1:])[0][-1] if len(quintics) > 1 else z
    both = (jnp.concatenate(total), x)
    return products.exact(*(both if x.shape[0] <= x.shape[1] else both[::-1]))


def _is_long(x: Array) -> bool:
    return max(x.shape) >= _GRAM_ASPECT * min(x.shape)


def _fewest_flops(quintics: Array, x: Array) -> Array:
    size = _GRAM_STEPS if _is_long(x) else 1
    # The short round goes first, since the first steps magnify errors most.
    odd = len(quintics) % size
    if odd:
        x = _on_gram(x, quintics[:odd], first=True)
    rounds = quintics[odd:].reshape(-1, size, 3)
    firsts = jnp.arange(odd, odd + len(rounds)) == 0
    return lax.scan(lambda x, given: (_on_gram(x, *given), None), x, (rounds, firsts))[0]


@functools.partial(jax.jit, static_argnames=("steps", "exact"))
def msign(x: Float[Array, "m n"], steps: int, exact: bool = False) -> Float[Array, "m n"]:
    """`exact` asks for full-precision products and the plain iteration."""
    x = products.normalize(x)
    if min(x.shape) == 1:
        return x
    quintics = jnp.asarray(minimax_quintics(steps), x.dtype)
    plain = functools.partial(_plain, products.exact if exact else products.fast, quintics)
    if exact or (not _is_long(x) and min(x.shape) < symmetric.BLOCKED_SIDE):
        return plain(x)
    return products.by_platform(x, functools.partial(_fewest_flops, quintics), plain)
