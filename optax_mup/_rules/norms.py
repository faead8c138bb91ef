"""Measures parameters with no warm start, in their roles' norms or in RMS."""

from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._engine import Fields, Job, MatrixRule, per_piece, run_jobs
from optax_mup._linalg import blocks, top, top_k
from optax_mup._linalg.routes import Route
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays

# Norms are measured seldom, so compiling fewer shapes is worth much padding.
_PADDING = 2**31


def _spectral(k: int | None, route: Route, weight: Array) -> Fields:
    if k is None:
        sigma, u, v = top.measure(route, weight)
        return {"norm": sigma, "u": u, "v": v}
    _, u, v = top_k.measure_several(route, weight, k)
    return {
        "norm": top.measure(route, weight).sigma,
        "u": pad_columns(u, k),
        "v": pad_columns(v, k),
    }


def pad_columns(vectors: Array, k: int) -> Array:
    """Pads to `k` columns, so that pieces with fewer singular values share one state array."""
    return jnp.pad(vectors, ((0, 0), (0, k - vectors.shape[1])))


def _largest_block(weight: Array) -> Fields:
    return {"norm": blocks.norm(weight)}


def _rms(weight: Array) -> Fields:
    return {"norm": blocks.rms(weight)}


def measure(
    weights: Arrays,
    specs: Iterable[ParamSpec],
    in_rms: Callable[[ParamSpec], bool],
    k: int | None = None,
    ns_dtype: np.dtype | None = None,
) -> dict[str, Fields]:
    """Each leaf's `norm`, and for a spectral norm of a hidden matrix the top `u` and `v`."""

    def rule(spec: ParamSpec) -> MatrixRule:
        if in_rms(spec):
            return MatrixRule(_rms, entrywise=True)
        spectral = MatrixRule(_spectral, (k,), padding=None if k else _PADDING)
        return spectral if spec.hidden else MatrixRule(_largest_block)

    jobs = [Job(rule(spec), spec, {"weight": weights[spec.path]}) for spec in specs]
    return run_jobs(jobs, ns_dtype)


def unit(spec: ParamSpec, rms: bool) -> np.ndarray:
    """The norm that a radius of 1 stands for."""
    return per_piece(spec, "rms_unit" if rms else "unit")
