"""The matrix sign `UVᵀ` by Newton-Schulz iteration."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from optax_mup._linalg import products, symmetric
from optax_mup._linalg.coefficients import minimax_quintics
from optax_mup._linalg.routes import Route, fitted_peak, widen
from optax_mup._linalg.symmetric import Upper

DEFAULT_STEPS = 5

# From this ratio of the sides, steps on the Gram matrix are cheaper than steps on the matrix.
_GRAM_ASPECT = 1.5
# Each step multiplies the Gram matrix's rounding error by up to 70, so it is formed anew after this
# many. In bfloat16 or TF32 even two are too many, which keeps the Gram form to CPUs.
_GRAM_STEPS = 3
# A step rounds three times. In bfloat16 each can be 0.4%, which outgrows the usual headroom of 1%.
_COARSE_HEADROOM = 1.02


def _shrink(sum_of_squares: Array) -> Array:
    """The first step's own products give ‖(XᵀX)²‖_F^¼, a far tighter bound on σ₁ than ‖X‖_F."""
    return products.divide(1.0, sum_of_squares**0.125)


def _plain(route: Route, quintics: Array, x: Array) -> Array:
    """Three whole products in each step, which corrects the rounding of the steps before it."""
    tall = x.shape[0] >= x.shape[1]

    def step(x: Array, quintic: Array, first: bool = False) -> Array:
        gram = route.store(route.product(x.T, x) if tall else route.product(x, x.T))
        a, b, c = quintic
        square = route.product(gram, gram)
        boost = 1.0
        if first:
            # Shrunk, the factor's entries would underflow float16. A constant that undoes this is
            # free, since it merges into the product.
            boost = 2**12 * fitted_peak(max(x.shape))
            shrink = _shrink(jnp.sum(square * square))
            a, b, c = boost * quintic * jnp.stack([shrink, shrink**3, shrink**5])
        identity = jnp.eye(len(gram), dtype=square.dtype)
        factor = route.store(a * identity + b * widen(gram) + c * square)
        return route.store((route.product(x, factor) if tall else route.product(factor, x)) / boost)

    x = step(x, quintics[0], first=True)
    # A loop compiles sooner, but on a GPU it spends launches on counting.
    return lax.scan(lambda x, q: (step(x, q), None), x, quintics[1:], unroll=not route.cpu)[0]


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


@functools.partial(jax.jit, static_argnames=("route", "steps"))
def msign(route: Route, x: Float[Array, "m n"], steps: int) -> Float[Array, "m n"]:
    """The result is stored, unless it is a single row or column. `x` may be narrowed already."""
    if min(x.shape) == 1:
        return products.normalize(widen(x))
    each = minimax_quintics(steps, _COARSE_HEADROOM) if route.coarse else minimax_quintics(steps)
    quintics = jnp.asarray(each, products.working_dtype(x.dtype))
    if route.frugal and (_is_long(x) or min(x.shape) >= symmetric.BLOCKED_SIDE):
        return _fewest_flops(quintics, route.narrow(x))
    return _plain(route, quintics, route.narrow(x))


@functools.partial(jax.jit, static_argnames=("steps", "unroll"))
def exact_msign(x: Float[Array, "m n"], steps: int, unroll: bool = False) -> Float[Array, "m n"]:
    """With exact products on every platform, for a wide or square `x` of Frobenius norm up to 1."""

    def step(x: Array, quintic: Array) -> tuple[Array, None]:
        gram = products.exact(x, x.T)
        a, b, c = quintic
        factor = a * jnp.eye(len(gram), dtype=x.dtype) + b * gram + c * products.exact(gram, gram)
        return products.exact(factor, x), None

    return lax.scan(step, x, jnp.asarray(minimax_quintics(steps), x.dtype), unroll=unroll)[0]
