"""Matrix products at a stated precision, and arithmetic that survives zeros and extreme scales.

An unqualified float32 product rounds its operands to bfloat16 on a TPU and to TF32 on a GPU, so
every full-width product in the library is either `fast` or `exact`.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike


def fast(a: Array, b: Array) -> Array:
    """`a @ b` at the device's native precision, for iterations that correct their own errors."""
    return jnp.matmul(a, b, precision=lax.Precision.DEFAULT)


def exact(a: Array, b: Array) -> Array:
    """`a @ b` at the operands' full precision on every device."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def tall(x: Array) -> Array:
    """`x`, transposed if it is wide. That costs nothing where it goes straight into a product."""
    return x.T if x.shape[0] < x.shape[1] else x


def working_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which to compute with values of `dtype`: float32, or float64 for float64."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)


def divide(x: ArrayLike, by: Array) -> Array:
    """`x / by`, and 0 where `by` is 0. NaN passes through, so that divergence stays visible."""
    zero = by == 0
    return jnp.where(zero, 0, x / jnp.where(zero, 1, by))


def rescale(x: Array, axis: int | None = None) -> tuple[Array, Array]:
    """`x` over its largest magnitude, and that magnitude, so that squares stay in range."""
    peak = lax.stop_gradient(jnp.max(jnp.abs(x), axis=axis, keepdims=axis is not None))
    return divide(x, peak), peak


def length(x: Array, axis: int | None = None) -> Array:
    """The Euclidean norm, with a finite gradient at 0. A given `axis` is kept."""
    x, peak = rescale(x, axis)
    squares = jnp.sum(x * x, axis=axis, keepdims=axis is not None)
    # The largest entry is now 1, so the floor only acts on a zero input, where `peak` is 0.
    return peak * jnp.sqrt(jnp.maximum(squares, 0.5))


def normalize(x: Array, axis: int | None = None) -> Array:
    """`x` at Euclidean norm 1, or 0 if it is 0."""
    x, _ = rescale(x, axis)
    return divide(x, jnp.sqrt(jnp.sum(x * x, axis=axis, keepdims=axis is not None)))


def normalize_rows(x: Array) -> Array:
    """A cheaper `normalize` of each row, for entries whose squares cannot overflow."""
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-30)


def finite(warm: Array) -> Array:
    """A warm start without the NaNs of an earlier step, which would otherwise stay for good."""
    return jnp.where(jnp.isfinite(warm), warm, 0)
