"""Minimax Newton-Schulz coefficients for any number of steps.

Each step applies the odd quintic that is closest to 1 on the interval where the singular values
are known to lie. Amsel et al., "The Polar Express" (arXiv 2505.16932), show that this greedy
choice is optimal for the composition.
"""

import functools

import numpy as np

Quintic = tuple[float, float, float]

HEADROOM = 1.01
# Fitted on a wider interval than this, a quintic dips so near 0 that rounding can flip the sign of
# a large singular value.
_WIDEST_FIT = 0.02
# Below this, a singular value of a float32 matrix is rounding noise.
_SMALLEST_LOWER_END = 1e-8


def _fit(lower: float, upper: float) -> tuple[Quintic, float]:
    """Remez exchange on [lower, upper]: the quintic scaled to peak at 1, and its inner minimum."""
    inner = lower + (upper - lower) * np.array([0.25, 0.75])
    a = b = c = error = 0.0
    for _ in range(12):
        x = np.array([lower, *inner, upper])
        system = np.stack([x, x**3, x**5, np.array([1.0, -1.0, 1.0, -1.0])], axis=1)
        a, b, c, error = np.linalg.solve(system, np.ones(4))
        root = np.sqrt(9 * b * b - 20 * a * c)
        inner = np.sqrt((-3 * b + np.array([-root, root])) / (10 * c))
    peak = 1 + error
    return (float(a / peak), float(b / peak), float(c / peak)), float((1 - error) / peak)


def _compose(lower: float, steps: int, headroom: float) -> tuple[list[Quintic], float]:
    """The quintics for singular values in [lower, 1], and the least value they leave."""
    quintics = []
    for _ in range(steps):
        (a, b, c), dip = _fit(max(lower, _WIDEST_FIT), headroom)
        quintics.append((a, b, c))
        lower = min(a * lower + b * lower**3 + c * lower**5, dip)
    return quintics, lower


@functools.cache
def minimax_quintics(
    steps: int, headroom: float = HEADROOM, tolerance: float | None = None
) -> tuple[Quintic, ...]:
    """`(a, b, c)` of `ax + bx³ + cx⁵` for each step, taking the widest [lower, 1] to nearly 1.

    "Nearly" is within `tolerance`. By default that is 1% up to five steps. Each further step gains
    a digit, up to six digits, and spends the rest of its power on smaller singular values.

    A quintic grows steeply past the end of its interval, so that one step's rounding could compound
    into a blow-up. Each is therefore fitted up to `headroom`, where exact arithmetic ends at 1.
    """
    tolerance = tolerance or 10.0 ** -min(max(steps - 3, 2), 6)
    failing, passing = _SMALLEST_LOWER_END, 1.0
    for _ in range(16):
        middle = (failing * passing) ** 0.5
        if _compose(middle, steps, headroom)[1] >= 1 - tolerance:
            passing = middle
        else:
            failing = middle
    return tuple(_compose(passing, steps, headroom)[0])
