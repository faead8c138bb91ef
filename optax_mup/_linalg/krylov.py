"""Krylov bases, and the top eigenvector of an operator from a warm start."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from optax_mup._linalg import products

Estimator = Literal["krylov", "power"]
Operator = Callable[[Array], Array]

# Enough to tell apart eigenvalues that differ by 1e-5 of their size.
_SMALL_SQUARINGS = 16
# Power iteration cannot shed noise quickly, so it gets just enough to leave a dead start.
POWER_NOISE = 1e-3
# With only as many steps as a Krylov space has vectors, it misses a crowded top by over 1%.
_POWER_REPEATS = 4


def fresh_noise(seed: Array | int, like: Array) -> Array:
    """Random columns of length 1. They depend on `seed` and the shape, not on the batch."""
    key = jax.random.fold_in(jax.random.key(0x5EED), seed)
    return products.normalize(jax.random.uniform(key, like.shape, like.dtype, -1, 1), axis=0)


def finite(warm: Array) -> Array:
    """A warm start without the NaNs of an earlier step, which would otherwise stay for good."""
    return jnp.where(jnp.isfinite(warm), warm, 0)


def _orthonormalize(x: Array, basis: Array) -> Array:
    """The part of `x` outside the rows of `basis` at length 1, or 0 if that is only rounding."""
    for floor in (0.0, 0.5):
        x = x - products.exact(products.exact(basis, x), basis)
        size = jnp.sqrt(jnp.sum(x * x))
        x = jnp.where(size <= floor, 0, x / size)
    return x


def krylov_basis(
    apply: Operator, starts: Float[Array, "block n"], size: int, last: Array | None = None
) -> tuple[Float[Array, "size n"], Float[Array, "size n"]]:
    """Orthonormal rows spanning the block Krylov space of `starts`, and `apply` of each row.

    Rows are 0 once the space is exhausted. `last`, if given, is taken in as the final row.
    """
    block = len(starts)

    def extend(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, queue = carry
        candidate = queue[i] if last is None else jnp.where(i == size - 1, last, queue[i])
        row = _orthonormalize(candidate, basis)
        return basis.at[i].set(row), queue.at[i + block].set(apply(row))

    basis = jnp.zeros_like(starts, shape=(size, starts.shape[1]))
    basis, queue = lax.fori_loop(0, size, extend, (basis, jnp.concatenate([starts, basis])))
    return basis, queue[block:]


def _small_top_eigenvector(t: Float[Array, "k k"]) -> Float[Array, " k"]:
    """By repeated squaring: `eigh` is slow on TPUs and can deadlock when batched on CPUs."""

    def square(_: Array, t: Array) -> Array:
        t, _ = products.rescale(t)
        return products.exact(t, t)

    t = lax.fori_loop(0, _SMALL_SQUARINGS, square, (t + t.T) / 2)
    return t[jnp.argmax(jnp.diagonal(t))]


def top_eigenvector(
    apply: Operator, warm: Float[Array, " n"], seed: Array | int, steps: int, estimator: Estimator
) -> Float[Array, " n"]:
    """The top eigenvector of a positive semidefinite operator, from `steps` applications of it."""
    warm = finite(warm)
    noise = fresh_noise(seed, warm)
    # Pointing the noise along the warm vector keeps the two from cancelling.
    noise = jnp.where(jnp.sum(noise * warm) < 0, -noise, noise)
    if estimator == "power":
        start = products.normalize(warm + POWER_NOISE * noise)
        return lax.fori_loop(
            0, _POWER_REPEATS * steps, lambda _, v: products.normalize(apply(v)), start
        )
    # Constraints crowd the top of the spectrum, so the new top is often orthogonal to the old one.
    # The noise finds it, and the warm vector as a row of its own means that no ground is lost.
    size = min(steps, len(warm) + 1)
    basis, images = krylov_basis(apply, (warm + noise)[None], size, last=warm)
    weights = _small_top_eigenvector(products.exact(basis, images.T))
    return products.normalize(products.exact(weights, basis))
