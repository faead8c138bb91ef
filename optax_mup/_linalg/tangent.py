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

from optax_mup._linalg import products
from optax_mup._linalg.msign import msign
from optax_mup._linalg.routes import Route, widen
from optax_mup._linalg.subspace import Tangent, root_range, subspace_direction

Solver = Literal["subspace", "bisection", "none"]

_TOLERANCE = 2e-4
_MAX_MSIGNS = 30
_FIRST_STRIDE = 0.05


def _along(route: Route, sign: Array, u: Array, v: Array) -> Array:
    return jnp.sum(route.apply(u[None], sign)[0] * v)


class _Search(NamedTuple):
    found: Tangent
    trial: Array
    low: Array
    high: Array
    stride: Array
    msigns: Array


def _bisection(route: Route, m: Array, u: Array, v: Array, warm: Array, ns_steps: int) -> Tangent:
    """Strides away from the last multiplier until `h` changes sign, then halves the bracket."""

    def unfinished(search: _Search) -> Array:
        return (jnp.abs(search.found.residual) > _TOLERANCE) & (search.msigns < _MAX_MSIGNS)

    def probe(search: _Search) -> _Search:
        trial = search.trial
        direction = msign(route, m + trial * jnp.outer(u, v), ns_steps)
        h = _along(route, direction, u, v)
        low, high = jnp.where(h < 0, trial, search.low), jnp.where(h < 0, search.high, trial)
        onward = trial - jnp.sign(h) * search.stride
        following = jnp.where(jnp.isfinite(high - low), (low + high) / 2, onward)
        # An accelerator's rounding can keep `h` above the tolerance, so that the cap ends the
        # search. The last probe is then not always the closest.
        keep = functools.partial(jnp.where, jnp.abs(search.found.residual) < jnp.abs(h))
        found = jax.tree.map(keep, search.found, Tangent(direction, trial, h))
        return _Search(found, following, low, high, 2 * search.stride, search.msigns + 1)

    centre, width = root_range(products.exact(u, m), products.exact(m, v), u)
    start = jnp.clip(products.finite(warm), centre - width, centre + width)
    infinity = jnp.full_like(start, jnp.inf)
    stride = _FIRST_STRIDE * jnp.maximum(width, _TOLERANCE)
    nothing = Tangent(route.store(m), start, infinity)
    search = _Search(nothing, start, -infinity, infinity, stride, jnp.int32(0))
    return lax.while_loop(unfinished, probe, search).found


def _project(m: Array, theta: Array) -> Tangent:
    """The closed form for a single column."""
    multiplier = -jnp.sum(m * theta)
    # The second projection removes the normal part of the rounding error, which is all that is
    # left when the momentum is parallel to the weight.
    direction = products.normalize(m + multiplier * theta)
    direction -= jnp.sum(direction * theta) * theta
    return Tangent(direction, multiplier, jnp.sum(direction * theta))


@functools.partial(jax.jit, static_argnames=("route", "solver", "ns_steps"))
def tangent_direction(
    route: Route, momentum: Array, u: Array, v: Array, warm: Array, solver: Solver, ns_steps: int
) -> Tangent:
    """The direction, of norm about 1. A zero `u`, as of a zero weight, constrains nothing."""
    u, v = products.finite(u), products.finite(v)
    if momentum.shape[1] == 1:
        route = route._replace(half=None)
    if solver == "none":
        sign = msign(route, momentum, ns_steps)
        found = Tangent(sign, jnp.zeros_like(warm), _along(route, sign, u, v))
    elif momentum.shape[1] == 1:
        found = _project(products.normalize(widen(momentum)), jnp.outer(u, v))
    elif solver == "bisection":
        found = _bisection(route, products.normalize(widen(momentum)), u, v, warm, ns_steps)
    else:
        found = subspace_direction(route, momentum, u, v, ns_steps)
    return found._replace(direction=widen(found.direction))
