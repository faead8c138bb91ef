"""A ceiling, or upper bound, on a spectral norm, and a cut that lowers it by a known amount.

Neither searches for singular vectors. `‖(WᵀW)³²‖_F^(1/64)` is at least `‖W‖₂`. Given a ceiling `b`,
the cut takes each σ to `σ − εσ(σ/b)⁸`. For small ε that keeps them in order, so that `(1 − ε) b` is
a ceiling afterwards.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from optax_mup._linalg import products
from optax_mup._linalg.routes import Route, fitted_peak, widen
from optax_mup._linalg.seldom import only_if
from optax_mup._linalg.top import largest_entry, noise

_SQUARINGS = 5
_STARTS, _POWER_STEPS = 8, 16
# The cut is made with `(WᵀW)^N` for N = 2 to this power.
_CUT_SQUARINGS = 2
# The largest ε at which `σ − εσ(σ/b)^2N` still rises on all of [0, b].
_DEEPEST_CUT = 1 / (2 * 2**_CUT_SQUARINGS + 1)


def _rounding(route: Route) -> float:
    """The safety factor on a measured ceiling: twice the rounding error of a stored matrix."""
    return 1.008 if route.coarse else 1.001


def _loosest(w: Array) -> float:
    """The most that a measured ceiling can exceed the norm by, as a factor."""
    return min(w.shape) ** (1 / 2 ** (_SQUARINGS + 2))


def _top_eigenvalue(route: Route, a: Array) -> Array:
    """An estimate by the power method, which is never too high."""

    def step(_: Array, rows: Array) -> Array:
        return route.product(route.store(products.normalize_rows(rows)), a)

    rows = jax.lax.fori_loop(0, _POWER_STEPS, step, noise(0, _STARTS, widen(a[0])))
    return jnp.sqrt(jnp.max(jnp.sum(rows * rows, 1)))


@functools.partial(jax.jit, static_argnames="route")
def lowered(
    route: Route, w: Array, ceiling: Array, target: Array, estimate: Array
) -> tuple[Array, Array, Array]:
    """What to subtract from `w` to bring it towards `target`, its new ceiling, and its norm.

    `ceiling` is one that is already known, and may be infinite. One cut removes at most a ninth.
    The norm is an estimate for `w` before the cut, and is 0 unless `estimate` is true.
    """
    x, peak = products.rescale(w)
    size = fitted_peak(max(w.shape))
    x = route.store(size * x)

    def scaled(gram: Array) -> tuple[Array, Array]:
        largest = largest_entry(gram)
        return route.store(widen(gram) * products.divide(1.0, largest)), largest

    def square(power: Array, _: None) -> tuple[Array, Array]:
        return scaled(route.gram(power))

    def squared(power: Array, times: int) -> tuple[Array, Array]:
        return jax.lax.scan(square, power, length=times, unroll=not route.cpu)

    wide = w.shape[0] < w.shape[1]
    power, first = scaled(route.gram(products.tall(x)))
    cutter, early = squared(power, _CUT_SQUARINGS)
    last, late = squared(cutter, _SQUARINGS - _CUT_SQUARINGS)
    # The Frobenius norm bounds the top eigenvalue of the last power. Roots undo the squarings.
    top = frobenius = jnp.sqrt(jnp.sum(widen(last) ** 2))
    for scale in late[::-1]:
        top = jnp.sqrt(top * scale)
    top_of_cutter = top
    for scale in early[::-1]:
        top = jnp.sqrt(top * scale)
    unrounded = jnp.sqrt(top * first) * peak / size
    measured = _rounding(route) * unrounded
    eigenvalue = only_if("arrival", estimate, lambda _: _top_eigenvalue(route, last), frobenius * 0)
    norm = unrounded * products.divide(eigenvalue, frobenius) ** (1 / 2 ** (_SQUARINGS + 1))
    ceiling = jnp.minimum(ceiling, measured)

    excess = 1 - products.divide(jnp.minimum(target, ceiling), ceiling)
    fraction = jnp.where(ceiling > target, jnp.minimum(excess, _DEEPEST_CUT), 0)
    # `reach` rescales the cutter from the measured ceiling to the one in force, and the safety
    # factor in it covers the cut's own rounding. A true ceiling is never further below the measured
    # one than this limit, which keeps a false one from making the cut overshoot.
    above = jnp.minimum(products.divide(measured, ceiling), _rounding(route) * _loosest(w))
    reach = above**2 ** (_CUT_SQUARINGS + 1)
    factor = fraction * products.divide(reach, top_of_cutter) * peak / size
    filtered = route.store(route.product(cutter, x) if wide else route.product(x, cutter))
    return factor * widen(filtered), (1 - fraction) * ceiling, norm
