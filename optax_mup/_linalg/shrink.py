"""Ways to lower the top of a spectrum. Clip and decay differ only in how far they ask for.

Each takes a matrix, and `cut`, which maps σ₁ to the fraction of it to remove. Only the "matmul"
method takes wide matrices. `u` is always of the long side.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products, routes, top, top_k
from optax_mup._linalg.msign import msign
from optax_mup._linalg.products import tall
from optax_mup._linalg.routes import Route, widen
from optax_mup._linalg.top import Effort, Estimator, Top

Method = Literal["matmul", "svd", "two_msign", "top_k", "top_1_repeated"]
TOP_K_METHODS = ("top_k", "top_1_repeated")
Cut = Callable[[Array], Array]

_SQUARINGS = 5


class Shrunk(NamedTuple):
    """What to subtract, and the input's top triplets.

    The difference is returned rather than the result because a decay of 1e-5 would lose most of
    its digits if it were recovered by subtraction.
    """

    removed: Array
    top: Top


class Gram(NamedTuple):
    """`X = W / unit`, stored, and its Gram matrix `A` on the short side."""

    x: Array
    unit: Array
    a: Array


def gram_of(route: Route, w: Array, unit: Array, precise: bool) -> Gram:
    """`precise` costs a second product. Without it, a cut of a flat spectrum can fall 4% short."""
    high, low = route.split(w * products.divide(1.0, unit))
    if not precise:
        return Gram(high, unit, route.gram(tall(high)))
    return Gram(high, unit, route.precise_gram(tall(high), None if low is None else tall(low)))


def _gram_powers(route: Route, a: Array) -> list[tuple[Array, Array]]:
    """`A, A², A⁴ … A³²`. Each is divided by its largest entry, and paired with that entry."""
    # An error in one power doubles with each later squaring, so in bfloat16 only the last few may
    # round. The three further bits of float16 let all of them.
    precise, powers = 3 if route.coarse else 0, []
    for i in range(1 + _SQUARINGS):
        largest = top.largest_entry(a)
        power = products.divide(widen(a), largest)
        high, low = route.split(power) if i < precise else (route.store(power), None)
        powers.append((high, largest))
        if i < _SQUARINGS:
            a = route.precise_gram(high, low) if i < precise else route.gram(high)
    return powers


def by_gram_powers(
    route: Route,
    terms: Sequence[Array],
    gram: Gram,
    cut: Cut,
    warm: Array,
    seed: Array | int,
    estimator: Estimator,
) -> Shrunk:
    """Takes `ε (σ/σ₁)^2N` of each σ, with matmuls only.

    While `ε (2N + 1) ≤ 1` this keeps the singular values in order, so lowering σ₁ bounds them all,
    however crowded they are. The largest such N spares the rest of the spectrum best. It is made
    by blending the two nearest powers of `WᵀW`, which keeps the result continuous in ε.

    `W` is given as a sum of `terms`, so that XLA need not write it to memory. It may be wide.
    """
    w, powers = functools.reduce(operator.add, terms), _gram_powers(route, gram.a)
    last = powers[-1][0]
    # The search needs no squarings of its own: `A³²` has widened the gaps below σ₁ 64-fold.
    effort = Effort(0, 32 if route.frugal else 16)
    rows = top.candidates(route, last, warm, seed, effort, estimator)
    images = (products.exact(tall(x), rows.T) for x in terms)
    triplet = top.best_image(functools.reduce(operator.add, images), rows)
    fraction = cut(triplet.sigma)

    exponents = jnp.asarray([0] + [2**i for i in range(len(powers))], w.dtype)
    wanted = (1 / jnp.maximum(fraction, 1e-3) - 1) / 2
    position = jnp.interp(wanted, exponents, jnp.arange(len(exponents), dtype=w.dtype))
    weights = jnp.maximum(1 - jnp.abs(position - jnp.arange(len(exponents), dtype=w.dtype)), 0)

    # A Rayleigh quotient is at most the top eigenvalue, so its error can only deepen the cut.
    eigenvalue = jnp.sum(triplet.v * route.apply(triplet.v[None], last)[0])
    blend = jnp.zeros_like(last, w.dtype)
    for weight, (power, largest) in zip(weights[:0:-1], powers[::-1], strict=True):
        blend += products.divide(weight, eigenvalue) * widen(power)
        eigenvalue = jnp.sqrt(eigenvalue * largest)
    both = (route.store(blend), gram.x) if w.shape[0] < w.shape[1] else (gram.x, route.store(blend))
    filtered = gram.unit * widen(route.store(route.product(*both)))
    return Shrunk(fraction * (weights[0] * w + filtered), triplet)


def _trim(triplets: Top, cut: Cut) -> Array:
    """The part of these triplets that lies above the lowered σ₁."""
    sigma, u, v = triplets
    excess = jnp.maximum(sigma - sigma[0] + cut(sigma[0]) * sigma[0], 0)
    return products.exact(u * excess, v.T)


def by_svd(route: Route, w: Array, cut: Cut) -> Shrunk:
    """The exact clip."""
    triplets = top_k.svd(route, w)
    return Shrunk(_trim(triplets, cut), Top(*(part[..., 0] for part in triplets)))


def by_top_k(
    route: Route, w: Array, cut: Cut, warm: Array, seed: Array | int, estimator: Estimator
) -> Shrunk:
    """Clips as many singular values as `warm` has columns, and leaves the rest."""
    triplets = top_k.top_triplets(route, w, warm, seed, estimator)
    return Shrunk(_trim(triplets, cut), triplets)


def by_repeated_top_1(
    route: Route, w: Array, cut: Cut, warm: Array, seed: Array | int, estimator: Estimator
) -> Shrunk:
    """Clips the largest singular value, once for each column of `warm`."""

    def clip_one(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple, Top]:
        removed, peak = carry
        start, i = inputs
        sigma, u, v = triplet = top.top_triplet(route, w - removed, start, seed + i, estimator)
        peak = jnp.where(i == 0, sigma, peak)
        excess = jnp.maximum(sigma - peak + cut(peak) * peak, 0)
        return (removed + excess * jnp.outer(u, v), peak), triplet

    start = (jnp.zeros_like(w), jnp.zeros_like(w, shape=()))
    rounds = (warm.T, jnp.arange(warm.shape[1], dtype=jnp.int32))
    (removed, _), found = lax.scan(clip_one, start, rounds)
    return Shrunk(removed, Top(found.sigma, found.u.T, found.v.T))


def two_msign_clip(route: Route, w: Array, tau: Array, ns_steps: int) -> Array:
    """The clip as an identity in two msigns. It is only as exact as they are."""
    sign = widen(msign(route, w, ns_steps))
    gap = tau * sign - w
    # The identity's (τI − W signᵀ) msign(gap) is regrouped to keep its square factor the small one.
    gap_sign = widen(msign(route, gap, ns_steps))
    folded = tau * gap_sign - products.exact(w, products.exact(sign.T, gap_sign))
    return (w + tau * sign - folded) / 2


def shrink(
    route: Route,
    w: Array,
    cut: Cut,
    warm: Array,
    seed: Array | int,
    method: Method,
    estimator: Estimator,
    ns_steps: int,
) -> Shrunk:
    """Lowers σ₁ by the fraction `cut(σ₁)`, by the named method."""
    if min(w.shape) == 1 and method not in TOP_K_METHODS:
        triplet = top.measure(route, tall(w))
        return Shrunk(cut(triplet.sigma) * w, triplet)
    match method:
        case "matmul":
            unit = lax.stop_gradient(jnp.max(jnp.abs(w))) / routes.fitted_peak(max(w.shape))
            gram = gram_of(route, w, unit, precise=True)
            return by_gram_powers(route, [w], gram, cut, warm, seed, estimator)
        case "svd":
            return by_svd(route, w, cut)
        case "top_k":
            return by_top_k(route, w, cut, warm, seed, estimator)
        case "top_1_repeated":
            return by_repeated_top_1(route, w, cut, warm, seed, estimator)
        case "two_msign":
            triplet = top.top_triplet(route, w, warm, seed, estimator)
            fraction = cut(triplet.sigma)
            clipped = two_msign_clip(route, w, (1 - fraction) * triplet.sigma, ns_steps)
            return Shrunk(jnp.where(fraction == 0, 0, w - clipped), triplet)
