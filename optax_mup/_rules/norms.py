"""Measures parameters with no warm start, in their roles' norms or in RMS."""

from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._engine.pieces import per_piece
from optax_mup._engine.job import Fields, Job, MatrixRule
from optax_mup._engine.run import run_jobs
from optax_mup._spec.param import Leaf
from optax_mup._trees import Flat
from optax_mup._linalg import blocks, top, top_k
from optax_mup._linalg.routes import Route

# Norms are measured seldom, so compiling fewer shapes is worth much padding.
_PADDING = 2**27

# Says which leaves are measured in RMS.
InRms = Callable[[Leaf], bool]


def _spectral(k: int | None, route: Route, weight: Array) -> Fields:
    if k is None:
        sigma, u, v = top.measure(route, weight)
        return {"norm": sigma, "u": u, "v": v}
    _, u, v = top_k.measure_several(route, weight, k)
    return {"norm": top.measure(route, weight).sigma, "u": widen(u, k), "v": widen(v, k)}


def widen(vectors: Array, k: int) -> Array:
    """Pads to `k` columns, so that pieces with fewer singular values share one state array."""
    return jnp.pad(vectors, ((0, 0), (0, k - vectors.shape[1])))


def _largest_block(weight: Array) -> Fields:
    return {"norm": blocks.norm(weight)}


def _rms(weight: Array) -> Fields:
    return {"norm": blocks.rms(weight)}


def measure(
    flat: Flat,
    leaves: Iterable[Leaf],
    in_rms: InRms = lambda _: False,
    k: int | None = None,
    ns_dtype: np.dtype | None = None,
) -> dict[str, Fields]:
    """Each leaf's `norm`, and for a spectral norm of a hidden matrix the top `u` and `v`."""

    def rule(leaf: Leaf) -> MatrixRule:
        if in_rms(leaf):
            return MatrixRule(_rms, entrywise=True)
        return (
            MatrixRule(_spectral, (k,), padding=None if k else _PADDING)
            if leaf.hidden
            else MatrixRule(_largest_block)
        )

    return run_jobs(
        [Job(rule(leaf), leaf, {"weight": flat.arrays[leaf.path]}) for leaf in leaves], ns_dtype
    )


def unit(leaf: Leaf, rms: bool) -> np.ndarray:
    return per_piece(leaf, "rms_unit" if rms else "unit")
