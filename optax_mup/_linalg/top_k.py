"""Several singular triplets at once, by QR and SVD. No default path comes here."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products, top
from optax_mup._linalg.routes import Route
from optax_mup._linalg.top import Estimator, Top
from optax_mup._linalg.workarounds import unbatched_lapack

_DEPTH = 8
_COLD_RESTARTS = 4
# Noise lets the search leave a warm start of zeros. It is small, since it dies away only slowly.
_NOISE = 1e-3


def svd(route: Route, w: Array) -> Top:
    """Every triplet, largest first."""
    u, sigma, vt = unbatched_lapack(lambda w: jnp.linalg.svd(w, full_matrices=False), w, route.cpu)
    return Top(sigma, u, vt.T)


def _orthonormal_columns(route: Route, x: Array) -> Array:
    return unbatched_lapack(lambda x: jnp.linalg.qr(x)[0], x, route.cpu)


@functools.partial(jax.jit, static_argnames=("route", "estimator"))
def top_triplets(
    route: Route,
    w: Array,
    warm: Array,
    seed: Array | int,
    estimator: Estimator,
) -> Top:
    """As many triplets as `warm` has columns, by block iteration."""
    k = warm.shape[1]
    if k == 1:
        only = top.top_triplet(route, w, warm[:, 0], seed, estimator)
        return jax.tree.map(lambda a: a[..., None], only)
    x, _ = products.rescale(w)

    def iterate(block: Array, _: None) -> tuple[Array, Array]:
        block = _orthonormal_columns(route, products.exact(x.T, products.exact(x, block)))
        return block, block

    start = products.finite(warm) + _NOISE * products.normalize_rows(top.noise(seed, k, w[0])).T
    basis, blocks = lax.scan(iterate, start, length=_DEPTH)
    if estimator == "krylov":
        basis = _orthonormal_columns(route, jnp.concatenate(blocks[::-1], axis=1))
    sigma, u, v = svd(route, products.exact(w, basis))
    return Top(sigma[:k], u[:, :k], products.exact(basis, v[:, :k]))


@functools.partial(jax.jit, static_argnames=("route", "k"))
def measure_several(route: Route, w: Array, k: int) -> Top:
    """The top `k` triplets, or all that there are, with no warm start."""
    k = min(k, w.shape[1])
    cold = Top(*(jnp.zeros_like(w, shape=(*side, k)) for side in ((), w.shape[:1], w.shape[1:])))
    return lax.fori_loop(
        0, _COLD_RESTARTS, lambda seed, found: top_triplets(route, w, found.v, seed, "krylov"), cold
    )
