"""Symmetric matrices held as their upper blocks, whose products cost a CPU 3/4 or 5/8 as much."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from optax_mup._linalg import products

# By block row and block column.
Upper = dict[tuple[int, int], Array]

# The shortest sides that are cut into two blocks and into four. Below them, copies cost too much.
BLOCKED_SIDE, _FOUR_BLOCKS = 384, 512


def split(x: Array) -> list[Array]:
    """The block rows of `x`, or of `xᵀ` if it is tall."""
    count = 4 if min(x.shape) >= _FOUR_BLOCKS else 2 if min(x.shape) >= BLOCKED_SIDE else 1
    if x.shape[0] <= x.shape[1]:
        return jnp.array_split(x, count)
    # Transposed after the cut, each block folds into its product.
    return [block.T for block in jnp.array_split(x, count, axis=1)]


def product(a: Sequence[Array], b: Sequence[Array]) -> Upper:
    """`ABᵀ` at full precision, from block rows, where it is known to be symmetric."""
    return {(i, j): products.exact(a[i], b[j].T) for i in range(len(a)) for j in range(i, len(b))}


def rows(upper: Upper) -> list[Array]:
    """The whole matrix, as block rows."""
    span = range(max(upper)[0] + 1)
    blocks = {(j, i): x.T for (i, j), x in upper.items()} | upper
    return [jnp.concatenate([blocks[i, j] for j in span], axis=1) for i in span]


def sum_of_squares(upper: Upper) -> Array:
    return sum(
        (jnp.sum(x * x) * (1 if i == j else 2) for (i, j), x in upper.items()),
        start=jnp.zeros((), upper[0, 0].dtype),
    )


def identity_like(upper: Upper) -> Upper:
    return {
        (i, j): jnp.eye(len(x), dtype=x.dtype) if i == j else jnp.zeros_like(x)
        for (i, j), x in upper.items()
    }


def gram(x: Array) -> Array:
    """`XᵀX` of a tall or square matrix, whole."""
    parts = split(x.T if x.shape[0] == x.shape[1] else x)
    return jnp.concatenate(rows(product(parts, parts)))
