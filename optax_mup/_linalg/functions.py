"""The public matrix functions: any orientation, any batch axes, any floating dtype."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optax_mup import _checks
from optax_mup._linalg import clip, products, routes
from optax_mup._linalg import msign as newton_schulz
from optax_mup._linalg.routes import Route
from optax_mup._linalg.shrink import TOP_K_METHODS, Method


@functools.partial(jax.jit, static_argnames=("function", "options", "ns_dtype"))
def _on_batch(
    function: Callable[..., Array], options: tuple, ns_dtype: np.dtype | None, *batch: Array
) -> Array:
    def on_route(route: Route, *batch: Array) -> Array:
        own = route.for_dtype(batch[0].dtype)
        return routes.widen(jax.vmap(lambda *each: function(own, *each, *options))(*batch))

    return routes.differentiable(ns_dtype, on_route, *batch)


def _on_matrices(
    name: str,
    function: Callable[..., Array],
    options: tuple,
    ns_dtype: DTypeLike | None,
    x: ArrayLike,
    *numbers: Any,
) -> Array:
    """Applies `function(route, tall matrix, *one of each number, *options)` to the last axes."""
    storage = _checks.ns_dtype(ns_dtype)
    x = jnp.asarray(x)
    if x.ndim < 2:
        raise ValueError(f"`{name}` needs at least two axes, got shape {x.shape}. Add one.")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"`{name}` must be real floating-point, got {x.dtype}. Cast it.")
    if x.size == 0:
        return x
    dtype, wide = products.working_dtype(x.dtype), x.shape[-2] < x.shape[-1]
    tall = (x.mT if wide else x).astype(dtype)
    each = [
        jnp.broadcast_to(jnp.asarray(number, dtype), x.shape[:-2]).ravel() for number in numbers
    ]
    batch = tall.reshape(-1, *tall.shape[-2:])
    result = _on_batch(function, options, storage, batch, *each).reshape(tall.shape)
    return (result.mT if wide else result).astype(x.dtype)


def msign(
    x: ArrayLike, *, ns_steps: int = newton_schulz.DEFAULT_STEPS, ns_dtype: DTypeLike | None = None
) -> Array:
    """The matrix sign `UVᵀ` of `x = UΣVᵀ`, on the last two axes, by Newton-Schulz iteration.

    From two steps on, the result's spectral norm is between 0.95 and 1.02 at any scale of `x`. Five
    steps take singular values above about 0.003 σ₁ to within 1% of 1, and leave smaller ones
    smaller. More steps reach further. A zero matrix gives zero.

    Args:
      x: one matrix or a batch.
      ns_steps: Newton-Schulz steps.
      ns_dtype: the type in which the iteration stores its matrices. None chooses when the program
        is lowered: float16 on a GPU, bfloat16 on a TPU and float32 on a CPU. A half type takes the
        accelerators' route on any platform. Sums and results keep their width, and float64 input
        is never narrowed.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> print(jnp.diag(mup.msign(jnp.diag(jnp.array([30.0, -0.5])))).round(1))
      [ 1. -1.]
    """
    steps = _checks.count("ns_steps", ns_steps)
    return _on_matrices("x", newton_schulz.msign, (steps,), ns_dtype, x)


def checked_k(method: str, k: int | None) -> int | None:
    if method in TOP_K_METHODS:
        return _checks.count("k", k, 1)
    if k is not None:
        raise ValueError(f"`k` has no effect on the method {method!r}. Pass `method='top_k'` too.")
    return None


def mclip(
    w: ArrayLike,
    tau: ArrayLike,
    *,
    method: Method = "matmul",
    k: int | None = None,
    ns_steps: int = newton_schulz.DEFAULT_STEPS,
    ns_dtype: DTypeLike | None = None,
) -> Array:
    """`U min(Σ, tau) Vᵀ` of `w = UΣVᵀ`, on the last two axes.

    Args:
      w: one matrix or a batch.
      tau: the threshold: one number, or one for each matrix.
      method: "matmul" is within 2% of the exact answer, and "svd" is exact. "two_msign" is an
        identity that is only as exact as its msigns. "top_k" clips the `k` largest singular values,
        and "top_1_repeated" the largest `k` times; the rest stay, even above `tau`.
      k: for the top-k forms. None is 1.
      ns_steps: Newton-Schulz steps of "two_msign".
      ns_dtype: the storage type of the iterations, as for `msign`.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> print(jnp.diag(mup.mclip(jnp.diag(jnp.array([30.0, -0.5])), 2.0)).round(2))
      [ 2.  -0.5]
    """
    _checks.choice("method", method, get_args(Method))
    count, steps = checked_k(method, k) or 1, _checks.count("ns_steps", ns_steps)
    if not _checks.is_traced(tau) and not np.all(np.asarray(tau) >= 0):
        raise ValueError(f"`tau` must be at least 0, got {tau}.")
    return _on_matrices("w", clip.mclip, (method, count, steps), ns_dtype, w, tau)
