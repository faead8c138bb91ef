"""An upper bound on `q·k`, where the query and the key each lie within an ellipsoid.

`Aᵀx` with `‖x‖ ≤ 1` fills the ellipsoid of the Gram matrix `G = AᵀA`, which is only as large as a
head. The largest `q·k` is `‖A_q A_kᵀ‖₂`, the root of the top eigenvalue of `G_q G_k`. If a rotation
may come between the two, it is `‖A_q‖₂ ‖A_k‖₂`.
"""

import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg.products import divide, exact

# For heads of 128 the result is then at most 2% too high.
_SQUARINGS = 7
# The rounding error of `G_q G_k`, in epsilons, as a share of the two matrices' sizes.
_ROUNDING = 64


def _size(x: Array) -> Array:
    """The Frobenius norm. Its callers keep the entries near 1."""
    return jnp.sqrt(jnp.sum(x * x, (-2, -1), keepdims=True))


def _trace(gram: Array) -> Array:
    return jnp.trace(gram, axis1=-2, axis2=-1)[..., None, None]


def _top_eigenvalue(x: Array) -> Array:
    """`‖Xⁿ‖_F^(1/n)`, which is never too low."""

    def square(i: Array, both: tuple[Array, Array]) -> tuple[Array, Array]:
        x = exact(both[0], both[0])
        return divide(x, size := _size(x)), both[1] * size ** (0.5 ** (i + 1)).astype(x.dtype)

    return lax.fori_loop(0, _SQUARINGS, square, (divide(x, size := _size(x)), size))[1]


def shifted(gram: Array, centre: Array) -> Array:
    """The Gram matrix of an ellipsoid around 0 that holds this one when it is moved to `centre`."""
    outer = centre[..., :, None] * centre[..., None, :]
    # `(a + b)(G / a + ccᵀ / b)` holds it for any positive a and b. The two lengths fit best.
    trace = _trace(gram)
    a, b = jnp.sqrt(trace * _size(divide(gram, trace))), jnp.sqrt(_trace(outer))
    return (a + b) * (divide(gram, a) + divide(outer, b))


def largest_product(query: Array, key: Array, rotary: bool) -> Array:
    """From two stacks of Gram matrices."""
    traces = _trace(query), _trace(key)
    query, key = divide(query, traces[0]), divide(key, traces[1])
    if rotary:
        square = jnp.prod(_top_eigenvalue(jnp.stack([query, key])), 0)
    else:
        error = _ROUNDING * jnp.finfo(query.dtype).eps * _size(query) * _size(key)
        square = _top_eigenvalue(exact(query, key)) + error
    return (jnp.sqrt(square * traces[0]) * jnp.sqrt(traces[1]))[..., 0, 0]
