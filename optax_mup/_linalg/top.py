"""The largest singular value of a tall or square matrix, with its vectors.

Under a constraint many singular values lie close to the largest, so the power method would need
hundreds of steps, each a kernel launch and a pass through memory. Squaring the Gram matrix first
doubles the effect of every step, for one large product.
"""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products, routes
from optax_mup._linalg.routes import Route, widen

Estimator = Literal["krylov", "power"]

# The warm vector and seven random ones. The new top is often orthogonal to the old one, and a
# single random vector misses it too in about one step of a thousand.
_STARTS = 8
# Eigenvalues below this share of the best known one are damped. The gap allows for rounding.
_DAMPED = 0.98
# With 15 rows of `noise` as `R` and any unit `v`, the chance of `‖Rv‖ < 0.37` is under 1e-9: each
# entry of `Rv` has a density of at most 0.71, so it is at most 0.71¹⁵ times that ball's volume.
_PROBES, _LEAST_OVERLAP = 15, 0.37
_PROBE_STEPS = 6


class Effort(NamedTuple):
    """The polynomial's degree is `steps × 2^squarings`."""

    squarings: int
    steps: int


_COLD = Effort(7, 32)


class Top(NamedTuple):
    """`uᵀWv = sigma`. For several triplets `u` and `v` have one column each."""

    sigma: Array
    u: Array
    v: Array


def noise(seed: Array | int, rows: int, like: Array) -> Array:
    """Entries in (−1, 1) that depend on their place and `seed`, and not on the shape or batch.

    A hash is one small kernel. `jax.random` takes longer to compile than the rest of the search.
    """
    row, column = (lax.broadcasted_iota(jnp.uint32, (rows, len(like)), axis) for axis in (0, 1))
    bits = jnp.asarray(seed).astype(jnp.uint32)
    for part in (row, column, 1, 1):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1) + part
    return (bits >> 8).astype(like.dtype) / 2**23 - 1


def largest_entry(a: Array) -> Array:
    """The largest entry of a positive semidefinite matrix, which is always on its diagonal."""
    return widen(jnp.max(jnp.diagonal(a)))


def candidates(
    route: Route,
    a: Array,
    warm: Array,
    seed: Array | int,
    effort: Effort,
    estimator: Estimator,
    precise: bool = False,
) -> Array:
    """Unit rows near the top eigenvector of the positive semidefinite `a`. The first is `warm`.

    "power" takes plain powers. "krylov" takes the Chebyshev polynomial that is small below the best
    Rayleigh quotient so far, which separates the top several times as fast. Its recurrence
    `T₂ₖ = 2Tₖ² − 1` is a squaring followed by a shift.
    """
    warm, unroll = products.finite(warm), not route.cpu
    fresh = products.normalize_rows(noise(seed, _STARTS - 1, warm))
    starts = jnp.concatenate([warm[None], fresh])
    images = route.product(route.store(starts), route.store(a))
    known = jnp.max(jnp.sum(starts * images, axis=1))

    def centred(a: Array, shift: Array) -> tuple[Array, Array]:
        scale = products.divide(1.0, largest_entry(a) + shift)
        return (widen(a) - shift * jnp.eye(len(a), dtype=shift.dtype)) * scale, shift * scale

    def square(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        a, shift = centred(*carry)
        return route.precise_gram(*route.split(a)) if precise else route.gram(a), shift**2 / 2

    shift = known * (_DAMPED / 2 if estimator == "krylov" else 0)
    a, _ = centred(*lax.fori_loop(0, effort.squarings, square, (a, shift), unroll=unroll))
    a = route.store(a)

    def step(_: Array, rows: Array) -> Array:
        return route.product(route.store(products.normalize_rows(rows)), a)

    rows = lax.fori_loop(0, effort.steps, step, images, unroll=unroll)
    return jnp.concatenate([warm[None], products.normalize_rows(rows)])


def best_of(w: Array, rows: Array) -> Top:
    """The triplet of the row that `w` stretches most. Its `sigma` never exceeds the true σ₁.

    This product is exact, so the search's rounding enters `sigma` only to second order.
    """
    return best_image(products.exact(w, rows.T), rows)


def best_image(images: Array, rows: Array) -> Top:
    """`best_of`, from `images = w @ rows.T`."""
    images, peak = products.rescale(images)
    sizes = jnp.sqrt(jnp.sum(images * images, axis=0))
    best = jnp.argmax(sizes)
    return Top(peak * sizes[best], products.divide(images[:, best], sizes[best]), rows[best])


def power_step(before: Array, after: Array, warm: Array, seed: Array | int) -> Top:
    """One step of the power method from the last `u`, on a matrix that has moved a little.

    `before` and `after` are that matrix around its update. The products are written as sums, so
    that XLA fuses them into the kernels that read these two anyway.
    """
    v = products.finite(jnp.sum(before * warm[:, None], 0))
    # The noise restarts a vector that a matrix of zeros has erased.
    v = products.normalize_rows(v + 1e-12 * noise(seed, 1, v)[0])
    image = jnp.sum(after * v, 1)
    sigma = jnp.sqrt(jnp.sum(image * image))
    return Top(sigma, products.divide(image, sigma), v)


def probe(route: Route, a: Array, warm: Array, seed: Array | int) -> tuple[Array, Array]:
    """A bound on the top eigenvalue of the stored, positive semidefinite `a`, and a vector near it.

    Random rows `R` have `‖RAᵏ‖_F ≥ λ₁ᵏ ‖Rv₁‖`, so the bound holds unless all of them are nearly
    orthogonal to `v₁`.
    """

    def step(rows: Array, _: None) -> tuple[Array, Array]:
        images = route.product(route.store(rows), a)
        return products.normalize_rows(images), jnp.sum(images * images, 1)

    starts = jnp.concatenate([products.finite(warm)[None], noise(seed, _PROBES, warm)])
    first = products.normalize_rows(starts)
    rows, gains = lax.scan(step, first, length=_PROBE_STEPS, unroll=not route.cpu)
    squares = jnp.log(jnp.sum(starts * starts, 1)) + jnp.sum(jnp.log(gains), 0)
    reach = jax.nn.logsumexp(squares[1:]) / 2 - math.log(_LEAST_OVERLAP)
    return jnp.exp(reach / _PROBE_STEPS), rows[jnp.argmax(gains[-1])]


def _of_column(w: Array) -> Top:
    return Top(products.length(w), products.normalize(w[:, 0]), jnp.ones_like(w[0]))


@functools.partial(jax.jit, static_argnames=("route", "estimator"))
def top_triplet(
    route: Route, w: Array, warm: Array, seed: Array | int, estimator: Estimator
) -> Top:
    """The top triplet, searched for from `warm`, the last step's `v`."""
    if w.shape[1] == 1:
        return _of_column(w)
    # The same degree either way. A squaring costs a CPU as much as twenty steps, and a GPU ten.
    effort = Effort(3, 24) if route.frugal else Effort(4, 12)
    if estimator == "power":
        effort = effort._replace(squarings=effort.squarings + 2)
    return best_of(w, candidates(route, route.gram(routes.fit(w)), warm, seed, effort, estimator))


@functools.partial(jax.jit, static_argnames="route")
def measure(route: Route, w: Array) -> Top:
    """The top triplet with no warm start. It costs more than `top_triplet`, and is more exact."""
    if w.shape[1] == 1:
        return _of_column(w)
    gram = route.precise_gram(*route.split(routes.fit(w)))
    return best_of(w, candidates(route, gram, jnp.zeros_like(w[0]), 0, _COLD, "power", True))
