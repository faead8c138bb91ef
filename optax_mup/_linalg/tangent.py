"""The steepest direction that is tangent to the spectral sphere.

With `Θ = uvᵀ`, it is `msign(M + λΘ)` at the root of `h(λ) = ⟨Θ, msign(M + λΘ)⟩`, which rises from
−1 to 1. `M` is tall or square. Multipliers are those of `M / ‖M‖_F`, so that they carry over from
step to step whatever the gradient's scale.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import krylov, products
from optax_mup._linalg.msign import msign

Solver = Literal["subspace", "bisection", "none"]

_TOLERANCE = 2e-4
_MAX_MSIGNS = 30
_FIRST_STRIDE = 0.05

_SUBSPACE_SIZE = 16
_SMALL_BISECTIONS = 11
_SMALL_NS_STEPS = 8
# A bound on ‖msign(M)‖₂ that includes the rounding of accelerators.
_SIGN_NORM = 1.01


class Tangent(NamedTuple):
    """A direction, its multiplier λ, and the `h` that remains."""

    direction: Array
    multiplier: Array
    residual: Array


def _along(x: Array, u: Array, v: Array) -> Array:
    return jnp.sum(u * products.exact(x, v))


def _root_range(m: Array, u: Array, v: Array) -> tuple[Array, Array]:
    """The centre and half-width of an interval that holds the root.

    At the root, write `M + λΘ = ΦH` with `H` positive semidefinite. Cauchy-Schwarz in `H` then
    gives `|uᵀMv + λ|² ≤ ‖Mv‖ ‖Mᵀu‖`.
    """
    right, left = products.exact(m, v), products.exact(u, m)
    return -jnp.sum(u * right), jnp.sqrt(products.length(right) * products.length(left))


class _Search(NamedTuple):
    found: Tangent
    trial: Array
    low: Array
    high: Array
    stride: Array
    msigns: Array


def _bisection(m: Array, u: Array, v: Array, warm: Array, ns_steps: int) -> tuple[Array, Array]:
    """Strides away from the last multiplier until `h` changes sign, then halves the bracket."""

    def unfinished(search: _Search) -> Array:
        return (jnp.abs(search.found.residual) > _TOLERANCE) & (search.msigns < _MAX_MSIGNS)

    def probe(search: _Search) -> _Search:
        trial = search.trial
        direction = msign(m + trial * jnp.outer(u, v), ns_steps)
        h = _along(direction, u, v)
        low, high = jnp.where(h < 0, trial, search.low), jnp.where(h < 0, search.high, trial)
        onward = trial - jnp.sign(h) * search.stride
        following = jnp.where(jnp.isfinite(high - low), (low + high) / 2, onward)
        # An accelerator's rounding can keep `h` above the tolerance, so that the cap ends the
        # search. The last probe is then not always the closest.
        keep = functools.partial(jnp.where, jnp.abs(search.found.residual) < jnp.abs(h))
        found = jax.tree.map(keep, search.found, Tangent(direction, trial, h))
        return _Search(found, following, low, high, 2 * search.stride, search.msigns + 1)

    centre, width = _root_range(m, u, v)
    start = jnp.clip(krylov.finite(warm), centre - width, centre + width)
    infinity = jnp.full_like(start, jnp.inf)
    stride = _FIRST_STRIDE * jnp.maximum(width, _TOLERANCE)
    search = _Search(Tangent(m, start, infinity), start, -infinity, infinity, stride, jnp.int32(0))
    found = lax.while_loop(unfinished, probe, search).found
    return found.direction, found.multiplier


def _solve_small(m: Array, u: Array, v: Array) -> tuple[Array, Array]:
    """The same problem on a small matrix, with `h` exactly 0 even where it jumps."""
    theta = jnp.outer(u, v)

    def halve(_: Array, ends: tuple[Tangent, Tangent]) -> tuple[Tangent, Tangent]:
        low, high = ends
        trial = (low.multiplier + high.multiplier) / 2
        direction = msign(m + trial * theta, _SMALL_NS_STEPS, exact=True)
        middle = Tangent(direction, trial, jnp.sum(theta * direction))
        return jax.tree.map(
            functools.partial(jnp.where, middle.residual < 0), (middle, high), (low, middle)
        )

    centre, width = _root_range(m, u, v)
    # ∓Θ are the directions at λ = ∓∞. The margin makes sure that real ones replace them.
    low, high = (
        Tangent(side * theta, centre + side * 1.25 * width, jnp.full_like(centre, side))
        for side in (-1, 1)
    )
    low, high = lax.fori_loop(0, _SMALL_BISECTIONS, halve, (low, high))
    share = high.residual / (high.residual - low.residual)
    blend = jax.tree.map(lambda a, b: share * a + (1 - share) * b, low, high)
    return blend.direction, blend.multiplier


def _polish(gram: Array) -> Array:
    """The right factor that takes the singular values near 1 to 1, given the Gram matrix.

    msign leaves a ripple of 1%, and real momentum has most of its descent in a few directions, so
    it pays to remove it there. The power leaves small values alone: raising them along directions
    that are not quite singular vectors would raise the norm.
    """
    identity, near_one = jnp.eye(len(gram), dtype=gram.dtype), gram
    for _ in range(5):
        near_one = products.exact(near_one, near_one)
    return identity + products.exact(identity - gram, near_one) / 2


def _subspace(m: Array, u: Array, v: Array, ns_steps: int) -> tuple[Array, Array]:
    """Corrects `Φ = msign(M)` within the few directions on which `λΘ` acts most.

    The result is `Φ` outside a right subspace `V`, and `[ΦV, w] C` inside it. `w` is the part of
    `u` that `Φ` cannot reach, scaled so that `[Φ, w]` has norm at most `_SIGN_NORM`. Any `C` of
    norm 1 therefore keeps that bound, and the best tangent `C` is a small problem.
    """
    sign = msign(m, ns_steps)
    basis, images = krylov.krylov_basis(
        lambda x: products.exact(products.exact(m, x), sign),
        jnp.stack([v, products.exact(u, sign)]),
        min(_SUBSPACE_SIZE, len(v) + 1),
    )
    rippled = products.exact(sign, basis.T)
    polish = _polish(products.exact(rippled.T, rippled))
    reached = products.exact(rippled, polish)
    pulled = products.exact(u, reached)
    unreached = 1 - jnp.sum(pulled * pulled) / _SIGN_NORM**2
    extra = (u - products.exact(reached, pulled) / _SIGN_NORM**2) / jnp.sqrt(
        jnp.maximum(unreached, 1e-3)
    )

    rows = products.exact(polish, products.exact(basis, images.T))
    small = jnp.concatenate([rows, products.exact(basis, products.exact(extra, m))[None]])
    small_u, small_v = jnp.append(pulled, jnp.sum(extra * u)), products.exact(basis, v)
    core, multiplier = _solve_small(small, products.normalize(small_u), products.normalize(small_v))

    correction = products.exact(reached, core[:-1]) + jnp.outer(extra, core[-1]) - rippled
    return sign + products.exact(correction, basis), products.divide(
        multiplier, products.length(small_u)
    )


@functools.partial(jax.jit, static_argnames=("solver", "ns_steps"))
def tangent_direction(
    momentum: Array, u: Array, v: Array, warm: Array, solver: Solver, ns_steps: int
) -> Tangent:
    """The direction, of norm about 1. A zero `u`, as of a zero weight, constrains nothing."""
    m, u, v = products.normalize(momentum), krylov.finite(u), krylov.finite(v)
    if solver == "none":
        direction, multiplier = msign(m, ns_steps), jnp.zeros_like(warm)
    elif m.shape[1] == 1:
        direction, multiplier = _project(m, jnp.outer(u, v))
    elif solver == "bisection":
        direction, multiplier = _bisection(m, u, v, warm, ns_steps)
    else:
        direction, multiplier = _subspace(m, u, v, ns_steps)
    return Tangent(direction, multiplier, _along(direction, u, v))


def _project(m: Array, theta: Array) -> tuple[Array, Array]:
    """The closed form for a single column."""
    multiplier = -jnp.sum(m * theta)
    # The second projection removes the normal part of the rounding error, which is all that is
    # left when the momentum is parallel to the weight.
    direction = products.normalize(m + multiplier * theta)
    return direction - jnp.sum(direction * theta) * theta, multiplier
