"""The largest singular values of a tall or square matrix, with their vectors."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Float

from optax_mup._linalg import krylov, products, symmetric
from optax_mup._linalg.krylov import Estimator

STEPS = 32
_SQUARINGS = 5
# Rounding in a power of the Gram matrix doubles with each later squaring, so only the last few
# squarings can afford low precision.
_EXACT_SQUARINGS = 3
_POWERED_STEPS = 16
_BLOCK_DEPTH = 8
COLD_RESTARTS = 4


class Top(NamedTuple):
    """`uᵀWv = sigma`. For several triplets `u` and `v` have one column each."""

    sigma: Array
    u: Array
    v: Array


# Batched LAPACK calls can deadlock jaxlib's CPU thread pool, so these run one matrix at a time.
@sequential_vmap
def svd(w: Array) -> Top:
    """Every triplet, largest first."""
    u, sigma, vt = jnp.linalg.svd(w, full_matrices=False)
    return Top(sigma, u, vt.T)


@sequential_vmap
def _orthonormal_columns(x: Array) -> Array:
    return jnp.linalg.qr(x)[0]


def triplet_from(w: Float[Array, "m n"], v: Float[Array, " n"]) -> Top:
    """The triplet that `v` implies. Its `sigma` never exceeds the true σ₁."""
    image = products.exact(w, v)
    return Top(products.length(image), products.normalize(image), v)


@functools.partial(jax.jit, static_argnames=("estimator", "steps"))
def top_triplet(
    w: Float[Array, "m n"], warm: Array, seed: Array | int, estimator: Estimator, steps: int = STEPS
) -> Top:
    """The top triplet from matrix-vector products alone."""
    if w.shape[1] == 1:
        return triplet_from(w, jnp.ones_like(w[0]))
    x, _ = products.rescale(w)

    def gram(v: Array) -> Array:
        return products.exact(products.exact(x, v), x)

    return triplet_from(w, krylov.top_eigenvector(gram, warm, seed, steps, estimator))


def _whole_powers(x: Array) -> list[Array]:
    powers = [products.exact(x.T, x)]
    for i in range(_SQUARINGS):
        matmul = products.exact if i < _EXACT_SQUARINGS else products.fast
        power, _ = products.rescale(powers[-1])
        powers.append(matmul(power, power))
    return powers


def _blocked_powers(x: Array) -> list[Array]:
    rows, powers = symmetric.split(x.T if x.shape[0] == x.shape[1] else x), []
    for _ in range(1 + _SQUARINGS):
        power = symmetric.product(rows, rows)
        # No entry of a positive semidefinite matrix exceeds the largest on its diagonal.
        peak = jnp.max(jnp.concatenate([jnp.diagonal(power[i, i]) for i in range(len(rows))]))
        rows = symmetric.rows({at: products.divide(block, peak) for at, block in power.items()})
        powers.append(jnp.concatenate(rows))
    return powers


def gram_powers(w: Float[Array, "m n"]) -> list[Float[Array, "n n"]]:
    """`A, A², A⁴ … A³²` for `A = WᵀW`, each at an arbitrary positive scale."""
    x, _ = products.rescale(w)
    if w.shape[1] < symmetric.BLOCKED_SIDE:
        return _whole_powers(x)
    return products.by_platform(x, _blocked_powers, _whole_powers)


def powered_top_vector(power: Array, warm: Array, seed: Array | int, estimator: Estimator) -> Array:
    """The top right singular vector from `A³²`, in which a crowded top is spread 64-fold."""
    apply = functools.partial(products.exact, power)
    return krylov.top_eigenvector(apply, warm, seed, _POWERED_STEPS, estimator)


@jax.jit
def measure(w: Float[Array, "m n"]) -> Top:
    """The top triplet with no warm start: dearer than `top_triplet`, and far more accurate."""
    if w.shape[1] == 1:
        return triplet_from(w, jnp.ones_like(w[0]))
    power = gram_powers(w)[-1]
    v = lax.fori_loop(
        0,
        COLD_RESTARTS,
        lambda seed, v: powered_top_vector(power, v, seed, "krylov"),
        jnp.zeros_like(w[0]),
    )
    return triplet_from(w, v)


@functools.partial(jax.jit, static_argnames="estimator")
def top_triplets(
    w: Float[Array, "m n"], warm: Float[Array, "n k"], seed: Array | int, estimator: Estimator
) -> Top:
    """As many triplets as `warm` has columns, by block iteration with QR."""
    k = warm.shape[1]
    if k == 1:
        return jax.tree.map(lambda a: a[..., None], top_triplet(w, warm[:, 0], seed, estimator))
    x, _ = products.rescale(w)

    def iterate(block: Array, _: None) -> tuple[Array, Array]:
        block = _orthonormal_columns(products.exact(x.T, products.exact(x, block)))
        return block, block

    start = krylov.finite(warm) + krylov.POWER_NOISE * krylov.fresh_noise(seed, warm)
    basis, blocks = lax.scan(iterate, start, length=_BLOCK_DEPTH)
    if estimator == "krylov":
        basis = _orthonormal_columns(jnp.concatenate(blocks[::-1], axis=1))
    sigma, u, v = svd(products.exact(w, basis))
    return Top(sigma[:k], u[:, :k], products.exact(basis, v[:, :k]))


@functools.partial(jax.jit, static_argnames="k")
def measure_several(w: Float[Array, "m n"], k: int) -> Top:
    """The top `k` triplets, or all that there are, with no warm start."""
    k = min(k, w.shape[1])
    cold = Top(*(jnp.zeros_like(w, shape=(*side, k)) for side in ((), w.shape[:1], w.shape[1:])))
    return lax.fori_loop(
        0, COLD_RESTARTS, lambda seed, top: top_triplets(w, top.v, seed, "krylov"), cold
    )
