"""Norm, sign and clip of embeddings, heads, gains and biases, which need no iteration.

Each is treated as a block-diagonal matrix whose blocks are vectors, such as an embedding's rows.
The functions take one block in each row.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optax_mup._linalg import products
from optax_mup._linalg.clip import excess

Rows = Array


def norm(rows: Rows) -> Array:
    """The spectral norm, which is that of the largest block."""
    return jnp.max(products.length(rows, axis=1))


def sign(rows: Rows) -> Rows:
    return products.normalize(rows, axis=1)


def above(rows: Rows, tau: Array) -> Rows:
    """What a clip at `tau` removes."""
    return rows * excess(products.length(rows, axis=1), tau)


def top_fraction(rows: Rows, fraction: Array, tie: ArrayLike) -> Rows:
    """What a clip at `1 - fraction` of the norm removes, to full precision for tiny fractions.

    A row that is within the share `tie` of the longest loses as much as that does.
    """
    lengths = products.length(rows, axis=1)
    peak = jnp.max(lengths)
    behind = jnp.maximum(peak - lengths - tie * peak, 0)
    return rows * products.divide(jnp.clip(fraction * peak - behind, 0, lengths), lengths)


def rms(x: Array) -> Array:
    return products.length(x) / x.size**0.5
