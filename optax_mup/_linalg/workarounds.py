"""Workarounds for XLA. None changes a result, only the program that is compiled for it.

Each says what goes wrong without it, as seen in JAX 0.10. Those that show on a CPU have a test in
`tests/linalg/test_workarounds.py`. For the others, `make h100` compiles for a GPU, and needs none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap


def false_after(x: Array) -> Array:
    """Always False. XLA does not notice that, so whatever uses the result depends on `x`.

    `lax.optimization_barrier` is meant for this, but on a CPU XLA drops it too early.
    """
    return (x > 1) & (x < 0)


def zeros_if(condition: Array, x: Array) -> Array:
    """`jnp.where(condition, 0, x)`, with the zero computed from `condition`.

    On a GPU, XLA would merge constant zeros with those that the gradient of a scanned layer starts
    from, and hold that array in memory through the whole training step.
    """
    return jnp.where(condition, (~condition).astype(x.dtype), x)


def computed_once(x: Array) -> Array:
    """`x`, written to memory. On a GPU, XLA would compute it again for each of its uses."""
    return lax.optimization_barrier(x)


def before_any_transpose(x: Array) -> Array:
    """`x`, written to memory as it is. On a GPU, XLA would move a transpose up to its inputs."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


@jax.jit
def concatenate_unfused(parts: Sequence[Array]) -> Array:
    """The flattened `parts`, end to end. On a GPU, XLA fails if it fuses in what computed them."""
    return jnp.concatenate(lax.optimization_barrier(list(map(jnp.ravel, parts))))


def sum_fused(bits: Array, axes: tuple[int, ...]) -> Array:
    """`jnp.sum` of uint32. On a CPU, XLA would first write all of `bits` to memory.

    It does fuse a reduction of two arrays, so there the upper and lower 16 bits are summed apart.
    """

    def whole(bits: Array) -> Array:
        return jnp.sum(bits, axes, jnp.uint32)

    def in_halves(bits: Array) -> Array:
        halves, zeros = (bits & 0xFFFF, bits >> 16), (jnp.uint32(0),) * 2
        low, high = lax.reduce(halves, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)
        return low + (high << 16)

    if not jax.typeof(bits).sharding.mesh.empty:
        return whole(bits)
    return lax.platform_dependent(bits, cpu=in_halves, default=whole)


@jax.jit
def unstack_with_one_kernel(x: Array) -> list[Array]:
    """`jnp.unstack`. On a CPU, XLA would compile a kernel for each slice, at 20 ms apiece.

    Slices share a kernel if their indices are not constants, so the indices pass through a loop.
    """

    def by_index(x: Array) -> list[Array]:
        indices = list(np.arange(len(x), dtype=np.int32))
        indices = lax.fori_loop(0, 2, lambda _, i: i[::-1], indices)
        take = lax.dynamic_index_in_dim
        return [take(x, i, keepdims=False, allow_negative_indices=False) for i in indices]

    if len(x) < 4:
        return list(jnp.unstack(x))
    return lax.platform_dependent(x, cpu=by_index, default=lambda x: list(jnp.unstack(x)))


def unbatched_lapack(function: Callable[[Array], Any], x: Array, cpu: bool) -> Any:
    """`function(x)`, as a loop under `vmap`. On a CPU, batched LAPACK calls can deadlock."""
    return (sequential_vmap(function) if cpu else function)(x)
