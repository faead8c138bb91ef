"""Singular-value clipping at a fixed threshold, from any distance."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products, shrink, top, top_k
from optax_mup._linalg.msign import exact_msign
from optax_mup._linalg.routes import Route
from optax_mup._linalg.seldom import only_if
from optax_mup._linalg.shrink import Method
from optax_mup._linalg.top import Estimator, Top

# A pass of `_clip_in_passes` lowers σ₁ at most 30-fold, which takes 13 Newton-Schulz steps.
_PASS_RATIO = 30
_PASS_STEPS = 13
# `by_gram_powers` is cheap, but a cut by the share ε also takes up to 0.4ε from singular values
# just under the threshold. Past these ratios σ₁/τ, the costly and accurate passes are used instead.
# In training, an ordinary step never gets that far.
_MCLIP_REACH = 1.02
_TRAINING_REACH = 1.25
# The safety factor on the bound from `top.probe`, for rounding to a half type.
_PROBE_ROUNDING = 1.01
# float16 holds the Gram matrix of any matrix with less than twice this norm.
_SCALED_BOUND = 2.0**7


def excess(norm: Array, tau: Array) -> Array:
    """The share of `norm` above `tau`. It ignores rounding error, so a second clip does nothing."""
    return jnp.where(norm <= tau * (1 + noise_floor(norm)), 0, 1 - products.divide(tau, norm))


def noise_floor(norm: Array) -> float:
    """The relative amount by which two computations of one norm can differ."""
    return 32 * float(jnp.finfo(norm.dtype).eps)


def _clip_in_passes(
    x: Array, weight_of: Callable[[Array], Array], start: Array, tau: Array
) -> Array:
    """Clips `weight_of(x)`, whose norm is about `start`, to `tau`. If those are equal it is free.

    `x` is the weight or an update to it. The result is `x` minus what was clipped off.
    """

    def clip_pass(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, level = carry
        w, level = weight_of(x), jnp.maximum(tau, level / _PASS_RATIO)
        wide, w = w.shape[0] < w.shape[1], products.tall(w)
        sign = exact_msign(products.normalize(w).T, _PASS_STEPS).T
        identity = jnp.eye(w.shape[1], dtype=w.dtype)
        stretch = products.exact(sign.T, w)
        gap = products.normalize((stretch + stretch.T) / 2 - level * identity)
        above = (identity + exact_msign(gap, _PASS_STEPS)) / 2
        over = w - level * sign
        return x - (products.exact(above.T, over.T) if wide else products.exact(over, above)), level

    # The level falls geometrically from a finite start to a positive end, so the loop ends.
    return lax.while_loop(lambda carry: carry[1] > tau, clip_pass, (x, start))[0]


@functools.partial(jax.jit, static_argnames=("route", "method", "estimator", "ns_steps"))
def clip_step(
    route: Route,
    weight: Array,
    update: Array,
    tau: Array,
    warm: Array,
    seed: Array | int,
    method: Method,
    estimator: Estimator,
    ns_steps: int,
) -> tuple[Array, Top]:
    """The update that lands on the clipped weight, and the top triplets before the clip."""
    w, cut = weight + update, functools.partial(excess, tau=tau)
    if method != "matmul" or min(w.shape) == 1:
        removed, found = shrink.shrink(route, w, cut, warm, seed, method, estimator, ns_steps)
        return update - removed, found
    # Scaling by the bound saves a pass over the weight to find its size. If that overflows, the
    # weight is far above the bound and `clip_far` takes over. Only bfloat16 needs `precise`.
    gram = shrink.gram_of(route, w, tau / _SCALED_BOUND, precise=route.coarse)

    def clip_near(carry: tuple[Array, Top]) -> tuple[Array, Top]:
        step, _ = carry
        given = (gram, cut, warm, seed, estimator)
        removed, found = shrink.by_gram_powers(route, [weight, step], *given)
        far = ~(found.sigma <= _TRAINING_REACH * tau) & (tau > 0)

        def clip_far(carry: tuple[Array, Top]) -> tuple[Array, Top]:
            step, (sigma, u, v) = carry
            sigma = jnp.where(jnp.isfinite(sigma), sigma, products.length(weight + step))
            start = jnp.where(far & jnp.isfinite(sigma), sigma, tau)
            step = _clip_in_passes(step, lambda step: weight + step, start, tau)
            return step, Top(sigma, products.finite(u), products.finite(v))

        return only_if("far", far, clip_far, (jnp.where(far, step, step - removed), found))

    # A cheap upper bound on the norm lets a weight that is well inside skip the clip.
    eigenvalue, v = top.probe(route, route.store(gram.a), warm, seed)
    inside = (_PROBE_ROUNDING * jnp.sqrt(eigenvalue) <= _SCALED_BOUND) & (tau > 0)
    image = route.apply(v[None], products.tall(gram.x).T)[0]
    rough = Top(gram.unit * products.length(image), products.normalize(image), v)
    return only_if("clip", ~inside, clip_near, (update, rough))


@functools.partial(jax.jit, static_argnames=("route", "method", "k", "ns_steps"))
def mclip(route: Route, w: Array, tau: Array, method: Method, k: int, ns_steps: int) -> Array:
    """`U min(Σ, τ) Vᵀ` of a tall or square matrix, with no warm start."""
    if w.shape[1] == 1:
        return w * jnp.minimum(1, products.divide(tau, products.length(w)))
    if method == "svd":
        sigma, u, v = top_k.svd(route, w)
        return jnp.where(sigma[0] <= tau, w, products.exact(u * jnp.minimum(sigma, tau), v.T))
    if method == "two_msign":
        clipped = shrink.two_msign_clip(route, w, tau, ns_steps)
        # If τ ≥ ‖W‖_F there is nothing to clip, and the identity would only add its own error.
        return jnp.where(products.length(w) <= tau, w, clipped)
    if method == "matmul":
        sigma, _, warm = top.top_triplet(route, w, jnp.zeros_like(w[0]), 0, "krylov")
        far = (sigma > _MCLIP_REACH * tau) & jnp.isfinite(sigma) & (tau > 0)
        w = _clip_in_passes(w, lambda w: w, jnp.where(far, sigma, tau), tau)
    else:
        warm = top_k.measure_several(route, w, k).v
    cut = functools.partial(excess, tau=tau)
    return w - shrink.shrink(route, w, cut, warm, 1, method, "krylov", ns_steps).removed
