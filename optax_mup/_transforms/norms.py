"""Measures parameters with no warm start, in their roles' norms or in RMS."""

from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._layout.batching import Job, run_jobs
from optax_mup._layout.kernels import Kernel
from optax_mup._layout.leaf import Leaf
from optax_mup._layout.pieces import Fields, per_piece
from optax_mup._layout.trees import Flat
from optax_mup._linalg import blocks, top

# Says which leaves are measured in RMS.
InRms = Callable[[Leaf], bool]


def _spectral(k: int | None, weight: Array) -> Fields:
    if k is None:
        sigma, u, v = top.measure(weight)
        return {"norm": sigma, "u": u, "v": v}
    _, u, v = top.measure_several(weight, k)
    return {"norm": top.measure(weight).sigma, "u": widen(u, k), "v": widen(v, k)}


def widen(vectors: Array, k: int) -> Array:
    """Pads to `k` columns, so that pieces with fewer singular values share one state array."""
    return jnp.pad(vectors, ((0, 0), (0, k - vectors.shape[1])))


def _largest_block(weight: Array) -> Fields:
    return {"norm": blocks.norm(weight)}


def _rms(weight: Array) -> Fields:
    return {"norm": blocks.rms(weight)}


def measure(
    flat: Flat, leaves: Iterable[Leaf], in_rms: InRms = lambda _: False, k: int | None = None
) -> dict[str, Fields]:
    """Each leaf's `norm`, and for a spectral norm of a hidden matrix the top `u` and `v`."""

    def kernel(leaf: Leaf) -> Kernel:
        if in_rms(leaf):
            return Kernel(_rms, entrywise=True)
        return Kernel(_spectral, (k,)) if leaf.hidden else Kernel(_largest_block)

    return run_jobs(
        [Job(kernel(leaf), leaf, {"weight": flat.arrays[leaf.path]}) for leaf in leaves]
    )


def unit(leaf: Leaf, rms: bool) -> np.ndarray:
    return per_piece(leaf, "rms_unit" if rms else "unit")
