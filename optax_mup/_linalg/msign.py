"""The matrix sign `UVᵀ` by Newton-Schulz iteration.

A step multiplies `X` by `aI + bG + cG²`, where `G` is the Gram matrix of its short side. For a long
matrix it is cheaper to update `G` alone for a round of several steps, and multiply `X` once.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products, symmetric
from optax_mup._linalg.coefficients import HEADROOM, minimax_quintics
from optax_mup._linalg.routes import FLOAT16, Route, fitted_peak, widen
from optax_mup._linalg.symmetric import Upper

DEFAULT_STEPS = 5

# From this ratio of the sides, steps on the Gram matrix are cheaper than steps on the matrix.
_GRAM_ASPECT = 1.5
# Each step multiplies the Gram matrix's rounding error by up to 17, so it is formed anew after this
# many. In bfloat16 or TF32 even two are too many, where equal entries make the errors add up.
_GRAM_STEPS = 3
# The steps in each early round and in the last, in float16. Later rounds magnify an early error.
_FLOAT16_ROUNDS = (2, _GRAM_STEPS)
# A step in bfloat16, or a round in float16, can be off by more than the usual headroom of 1%.
_WIDE_HEADROOM = 1.02


def _shrink(sum_of_squares: Array) -> Array:
    """The factor that takes σ₁ to at most 1, from the sum of the squared entries of `G²`.

    The first step computes `G²` anyway, and `‖G²‖_F^¼` is a far tighter bound on σ₁ than `‖X‖_F`.
    """
    return products.divide(1.0, sum_of_squares**0.125)


def _round(route: Route, x: Array, quintics: Array, first: bool = False) -> Array:
    """One round, with a step for each quintic. The `first` round also scales σ₁ to at most 1."""

    def times(a: Array, b: Array, boost: float = 1.0) -> Array:
        return route.store(route.product(a, b) / boost)

    wide = x.shape[0] < x.shape[1]
    # That scaling would make the first factor underflow float16. So the factor is multiplied by
    # `boost`, and each product with it is divided by `boost` again.
    boost = 2**8 * fitted_peak(max(x.shape)) if first else 1.0
    gram, factors = times(x, x.T) if wide else times(x.T, x), []
    for a, b, c in quintics:
        if factors:
            own = boost if len(factors) == 1 else 1.0
            gram = times(factors[-1].T, times(gram, factors[-1], own), own)
        square = route.product(gram, gram)
        if first and not factors:
            shrink = _shrink(jnp.sum(square * square))
            a, b, c = boost * a * shrink, boost * b * shrink**3, boost * c * shrink**5
        identity = jnp.eye(len(gram), dtype=square.dtype)
        factors.append(route.store(a * identity + b * widen(gram) + c * square))
    total = functools.reduce(times, factors)
    return times(total.T, x, boost) if wide else times(x, total, boost)


def _in_rounds(route: Route, quintics: Array, x: Array, size: int, last: int) -> Array:
    """Rounds of `size` steps, and then one of `last`.

    Each starts from the matrix itself, which corrects the rounding of those before it.
    """
    if len(quintics) <= last:
        return _round(route, x, quintics, first=True)
    early = len(quintics) - last
    odd = early % size or size
    x = _round(route, x, quintics[:odd], first=True)
    rounds = quintics[odd : early + last * (last == size)].reshape(-1, size, 3)
    # A loop compiles sooner, but on a GPU it spends launches on counting.
    x = lax.scan(lambda x, q: (_round(route, x, q), None), x, rounds, unroll=not route.cpu)[0]
    return x if last == size else _round(route, x, quintics[early:])


def _symmetric_round(x: Array, quintics: Array, first: Array | bool) -> Array:
    """`_round` for a CPU, which computes only the upper blocks of the small products.

    Each step's factor `Z` is a polynomial in `G`, so all commute and their products are symmetric.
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
        x = _symmetric_round(x, quintics[:odd], first=True)
    rounds = quintics[odd:].reshape(-1, size, 3)
    firsts = jnp.arange(odd, odd + len(rounds)) == 0
    return lax.scan(lambda x, given: (_symmetric_round(x, *given), None), x, (rounds, firsts))[0]


@functools.partial(jax.jit, static_argnames=("route", "steps", "tolerance"))
def msign(route: Route, x: Array, steps: int, tolerance: float | None = None) -> Array:
    """The sign, in the route's storage type unless `x` is a single row or column."""
    if min(x.shape) == 1:
        return products.normalize(widen(x))
    on_gram = _is_long(x) and route.half == FLOAT16
    headroom = _WIDE_HEADROOM if route.coarse or on_gram else HEADROOM
    each = minimax_quintics(steps, headroom, tolerance)
    quintics, x = jnp.asarray(each, products.working_dtype(x.dtype)), route.narrow(x)
    if route.frugal and (_is_long(x) or min(x.shape) >= symmetric.BLOCKED_SIDE):
        return _fewest_flops(quintics, x)
    return _in_rounds(route, quintics, x, *(_FLOAT16_ROUNDS if on_gram else (1, 1)))


@functools.partial(jax.jit, static_argnames=("steps", "unroll"))
def exact_msign(x: Array, steps: int, unroll: bool = False) -> Array:
    """With exact products on every platform, for a wide or square `x` of Frobenius norm up to 1."""

    def step(x: Array, quintic: Array) -> tuple[Array, None]:
        gram = products.exact(x, x.T)
        a, b, c = quintic
        factor = a * jnp.eye(len(gram), dtype=x.dtype) + b * gram + c * products.exact(gram, gram)
        return products.exact(factor, x), None

    return lax.scan(step, x, jnp.asarray(minimax_quintics(steps), x.dtype), unroll=unroll)[0]
