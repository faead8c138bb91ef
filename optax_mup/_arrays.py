"""The public matrix functions: any orientation, any batch axes, any floating dtype."""

from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._linalg import clip, products
from optax_mup._linalg import msign as newton_schulz
from optax_mup._linalg.shrink import Method
from optax_mup._transforms.shrinking import checked_k


def _on_matrices(name: str, function: Callable[..., Array], x: ArrayLike, *numbers: Any) -> Array:
    """Applies a function of one tall matrix, and of one of each of `numbers`, to the last axes."""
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
    result = jax.vmap(function)(tall.reshape(-1, *tall.shape[-2:]), *each).reshape(tall.shape)
    return (result.mT if wide else result).astype(x.dtype)


def msign(x: ArrayLike, *, ns_steps: int = newton_schulz.DEFAULT_STEPS) -> Array:
    """The matrix sign `UVᵀ` of `x = UΣVᵀ`, on the last two axes, by Newton-Schulz iteration.

    From two steps on, the result's spectral norm is between 0.95 and 1.02 at any scale of `x`. Five
    steps take singular values above about 0.003 σ₁ to within 1% of 1, and leave smaller ones
    smaller. More steps reach further. A zero matrix gives zero.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> print(jnp.diag(mup.msign(jnp.diag(jnp.array([30.0, -0.5])))).round(1))
      [ 1. -1.]
    """
    steps = _checks.count("ns_steps", ns_steps)
    return _on_matrices("x", lambda matrix: newton_schulz.msign(matrix, steps), x)


def mclip(
    w: ArrayLike,
    tau: ArrayLike,
    *,
    method: Method = "matmul",
    k: int | None = None,
    ns_steps: int = newton_schulz.DEFAULT_STEPS,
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

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> print(jnp.diag(mup.mclip(jnp.diag(jnp.array([30.0, -0.5])), 2.0)).round(2))
      [ 2.  -0.5]
    """
    _checks.choice("method", method, get_args(Method))
    count, steps = checked_k(method, k) or 1, _checks.count("ns_steps", ns_steps)
    if not _checks.is_traced(tau) and not np.all(np.asarray(tau) >= 0):
        raise ValueError(f"`tau` must be at least 0, got {tau}.")
    return _on_matrices("w", lambda m, t: clip.mclip(m, t, method, count, steps), w, tau)
