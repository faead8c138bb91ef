"""The tangent direction from one msign, corrected within the few directions that `λΘ` moves most.

With `Φ = msign(M)` and the rows of `V` spanning those directions, the result is

    Φ (I − VᵀV) + [ΦVᵀ, w] C V.

`w` is the part of `u` that `Φ` cannot reach, scaled so that `[Φ, w]` has norm at most `_SIGN_NORM`.
The result keeps that bound for any `V` and `C` of norm at most 1, so `V` need not be exactly
orthonormal. The best `C` that makes it tangent is the original problem again, on a small matrix.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products
from optax_mup._linalg.msign import exact_msign, msign
from optax_mup._linalg.routes import Route, widen

# Krylov vectors from each of the two starts.
_DEPTH = 5
_BASIS_STEPS = 8
_SMALL_STEPS = 7
# A bound on ‖msign(M)‖₂ that includes the rounding of half types.
_SIGN_NORM = 1.01


class Tangent(NamedTuple):
    """A direction, its multiplier λ, and the `h` that remains."""

    direction: Array
    multiplier: Array
    residual: Array


def root_range(left: Array, right: Array, u: Array) -> tuple[Array, Array]:
    """The centre and half-width of an interval that holds the root, from `uᵀM` and `Mv`.

    At the root, write `M + λΘ = ΦH` with `H` positive semidefinite. Cauchy-Schwarz in `H` then
    gives `|uᵀMv + λ|² ≤ ‖Mv‖ ‖Mᵀu‖`.
    """
    return -jnp.sum(u * right), (jnp.sum(left * left) * jnp.sum(right * right)) ** 0.25


@functools.partial(jax.jit, static_argnames="route")
def _solve_small(route: Route, m: Array, u: Array, v: Array, offset: Array) -> tuple[Array, Array]:
    """The steepest `C` for `m` with `uᵀCv + offset = 0`, and its multiplier λ.

    It brackets λ, and blends the signs at the two ends. That is tangent even where `h` jumps.
    """
    theta, unit_u, unit_v = jnp.outer(u, v), *map(products.normalize_rows, (u, v))
    normal = jnp.outer(unit_u, unit_v)
    centre, width = root_range(
        jnp.sum(unit_u[:, None] * m, 0), jnp.sum(m * unit_v[None], 1), unit_u
    )

    def multiplier(place: Array) -> Array:
        # `place` is in [−1, 1]. The cube puts more trials near the centre, which is where the root
        # is if `m` is nearly parallel to Θ.
        return centre + 1.25 * width * place**3

    def solve(place: Array) -> Array:
        shifted = m + multiplier(place) * normal
        scaled = shifted * lax.rsqrt(jnp.sum(shifted * shifted) + 1e-30)
        return exact_msign(scaled.T, _SMALL_STEPS, unroll=not route.cpu).T

    # An accelerator runs the trials of a round in parallel, so it takes one round of many.
    rounds, trials = (4, 3) if route.frugal else (1, 63)

    def narrow_down(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        (low, high), cores = ends
        places = low + (high - low) * jnp.linspace(0, 1, trials + 2, dtype=m.dtype)
        cores = jnp.concatenate([cores[:1], jax.vmap(solve)(places[1:-1]), cores[1:]])
        h = jnp.sum(cores * theta[None], axis=(1, 2)) + offset
        last_below = jnp.argmax((h[1:] >= 0).at[-1].set(True))
        pair = functools.partial(lax.dynamic_slice_in_dim, start_index=last_below, slice_size=2)
        return pair(places), pair(cores)

    # The first ends are ∓Θ, the signs at λ = ∓∞. The range has a margin, so trials replace them.
    ends = (jnp.array([-1, 1], m.dtype), jnp.stack([-normal, normal]))
    places, cores = lax.fori_loop(0, rounds, narrow_down, ends, unroll=not route.cpu)
    low, high = jnp.sum(cores * theta[None], axis=(1, 2)) + offset
    share = jnp.clip(products.divide(high, high - low), 0, 1)
    blend = share * multiplier(places[0]) + (1 - share) * multiplier(places[1])
    size = jnp.sqrt(jnp.sum(theta * theta))
    return share * cores[0] + (1 - share) * cores[1], products.divide(blend, size)


def _krylov_basis(route: Route, m: Array, sign: Array, starts: Array) -> Array:
    """Nearly orthonormal rows that span polynomials in `MᵀΦ` of each start, or are nearly 0."""

    def extend(rows: Array, _: None) -> tuple[Array, Array]:
        # `ΦᵀM` would be the same but for rounding, which turns Φ's vectors away from M's.
        image = route.product(route.store(route.product(sign, route.store(rows).T)).T, m)
        # Removing the part along the previous row keeps the rows from becoming parallel.
        rows = products.normalize_rows(image - jnp.sum(image * rows, 1, keepdims=True) * rows)
        return rows, rows

    starts = products.normalize_rows(starts)
    _, later = lax.scan(extend, starts, length=_DEPTH - 1, unroll=not route.cpu)
    rows = jnp.concatenate([starts, later.reshape(-1, starts.shape[1])])
    # msign orthonormalises all the rows at once, where Gram-Schmidt takes launches for each.
    return exact_msign(rows / len(rows) ** 0.5, _BASIS_STEPS, unroll=not route.cpu)


def _unreached(route: Route, sign: Array, u: Array, projected: Array) -> Array:
    """The vector `w` of the module's docstring, from `projected = ΦΦᵀu`.

    `K = I − ΦΦᵀ / _SIGN_NORM²` is the room that `Φ` leaves, and `Ky / sqrt(yᵀKy)` fits in it for
    any `y`. With `y = Ku` in place of `u`, a `u` that is almost reached still gives a whole `w`.
    """
    y = products.normalize_rows(u - projected / _SIGN_NORM**2)
    room = y - route.apply(route.apply(y[None], sign), sign.T)[0] / _SIGN_NORM**2
    return room * lax.rsqrt(jnp.maximum(jnp.sum(y * room), 1e-2))


def _polished(route: Route, rows: Array) -> Array:
    """`rows`, with those of their singular values that are near 1 taken to exactly 1.

    msign leaves a ripple of 1%, and real momentum has most of its descent in a few directions, so
    it pays to remove it there. A high power of the Gram matrix picks out those values. Raising
    small ones, along directions that are not quite singular vectors, would raise the norm.
    """

    def product(a: Array, b: Array) -> Array:
        return route.product(route.store(a), route.store(b))

    near_one = gram = products.exact(rows, rows.T)
    for _ in range(5):
        near_one = product(near_one, near_one)
    gap = jnp.eye(len(gram), dtype=gram.dtype) - gram
    return rows + product(product(gap, near_one), rows) / 2


def subspace_direction(route: Route, momentum: Array, u: Array, v: Array, ns_steps: int) -> Tangent:
    """Here `sign` is `Φ`, `basis` is `V`, `left` is `[ΦVᵀ, w]ᵀ` and `core` is `C`."""
    m = route.narrow(momentum)
    sign = msign(route, m, ns_steps)
    pulled = route.apply(u[None], sign)
    basis = _krylov_basis(route, m, sign, jnp.concatenate([v[None], pulled]))
    images = route.apply(jnp.concatenate([basis, pulled]), sign.T)
    reached, projected = images[:-1], images[-1]
    left = jnp.concatenate([_polished(route, reached), _unreached(route, sign, u, projected)[None]])

    size = jnp.sqrt(jnp.sum(jnp.square(widen(m))))
    small = products.divide(products.exact(left, route.apply(basis, m.T).T), size)
    small_u, small_v = jnp.sum(left * u[None], axis=1), jnp.sum(basis * v[None], axis=1)
    offset = jnp.sum(pulled[0] * v) - jnp.sum(jnp.sum(reached * u[None], axis=1) * small_v)
    core, multiplier = _solve_small(route, small, small_u, small_v, offset)

    change = products.exact(core.T, left) - reached
    residual = offset + jnp.sum(core * jnp.outer(small_u, small_v))
    return Tangent(widen(sign) + products.exact(change.T, basis), multiplier, residual)
