"""Singular-value clipping at a fixed threshold, from any distance."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products, shrink, top
from optax_mup._linalg.krylov import Estimator
from optax_mup._linalg.msign import msign
from optax_mup._linalg.shrink import Method, Shrunk

# One pass resolves singular values against a threshold this many times below σ₁, and needs this
# many Newton-Schulz steps to do so.
_PASS_RATIO = 30
_PASS_STEPS = 11
# `by_gram_powers` holds the bound from any distance, but takes up to 0.4ε too much from values
# just under the threshold. These are the σ₁/τ past which the dear, accurate passes run first: soon
# for `mclip`, and in training only after something larger than a step.
_MCLIP_REACH = 1.02
_TRAINING_REACH = 1.25
_ROUGH_STEPS = 6


def excess(norm: Array, tau: Array) -> Array:
    """The fraction of `norm` above `tau`. Rounding error is none, so a clip is idempotent."""
    return jnp.where(norm <= tau * (1 + noise_floor(norm)), 0, 1 - products.divide(tau, norm))


def noise_floor(norm: Array) -> float:
    """The relative amount by which two computations of one norm can differ."""
    return 32 * float(jnp.finfo(norm.dtype).eps)


def _approach(w: Array, sigma: Array, tau: Array, reach: float) -> Array:
    """Clips `w`, whose norm is about `sigma`, to about `tau`. It costs nothing within `reach`."""

    def clip_pass(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        w, level = carry
        level = jnp.maximum(tau, level / _PASS_RATIO)
        sign = msign(w, _PASS_STEPS, exact=True)
        identity = jnp.eye(w.shape[1], dtype=w.dtype)
        stretch = products.exact(sign.T, w)
        side = msign((stretch + stretch.T) / 2 - level * identity, _PASS_STEPS, exact=True)
        return w - products.exact(w - level * sign, (identity + side) / 2), level

    # The level falls geometrically from a finite start to a positive end, so the loop ends.
    far = (sigma > reach * tau) & jnp.isfinite(sigma) & (tau > 0)
    start = (w, jnp.where(far, sigma, tau))
    return lax.while_loop(lambda carry: carry[1] > tau, clip_pass, start)[0]


@functools.partial(jax.jit, static_argnames=("method", "estimator", "ns_steps"))
def clip_step(
    w: Array,
    tau: Array,
    warm: Array,
    seed: Array | int,
    method: Method,
    estimator: Estimator,
    ns_steps: int,
) -> Shrunk:
    """One training step's clip, from the last step's singular vectors."""
    near = w
    if method == "matmul" and w.shape[1] > 1:
        rough = top.top_triplet(w, warm, seed, "krylov", _ROUGH_STEPS)
        near = _approach(w, rough.sigma, tau, _TRAINING_REACH)
    cut = functools.partial(excess, tau=tau)
    removed, triplet = shrink.shrink(near, cut, warm, seed, method, estimator, ns_steps)
    return Shrunk(removed + (w - near), triplet)


@functools.partial(jax.jit, static_argnames=("method", "k", "ns_steps"))
def mclip(w: Array, tau: Array, method: Method, k: int, ns_steps: int) -> Array:
    """`U min(Σ, τ) Vᵀ` of a tall or square matrix, with no warm start."""
    if w.shape[1] == 1:
        return w * jnp.minimum(1, products.divide(tau, products.length(w)))
    if method == "svd":
        sigma, u, v = top.svd(w)
        return jnp.where(sigma[0] <= tau, w, products.exact(u * jnp.minimum(sigma, tau), v.T))
    if method == "two_msign":
        # Past ‖W‖_F the answer is certain, and the identity would only add its error of order τ.
        return jnp.where(products.length(w) <= tau, w, shrink.two_msign_clip(w, tau, ns_steps))
    if method == "matmul":
        sigma, _, warm = top.top_triplet(w, jnp.zeros_like(w[0]), 0, "krylov")
        w = _approach(w, sigma, tau, _MCLIP_REACH)
    else:
        warm = top.measure_several(w, k).v
    cut = functools.partial(excess, tau=tau)
    return w - shrink.shrink(w, cut, warm, 1, method, "krylov", ns_steps).removed
