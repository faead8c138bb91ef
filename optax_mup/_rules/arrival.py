"""Keeps the diagnostics true when something else changes the weights between two steps.

A constraint reports the norm of `params + update`. If a later transformation changes the update, or
the user edits the weights, other weights arrive at the next step, and may be above the bound.
Measuring every spectral norm to find out would double the cost of a step. So a constraint keeps a
hash of the weights that it expects, and measures only if those that arrive have another.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._engine import Fields, Job, MatrixRule, run_jobs
from optax_mup._linalg import ceiling, clip
from optax_mup._linalg.routes import Route
from optax_mup._linalg.seldom import only_if
from optax_mup._linalg.workarounds import false_after, sum_fused, zeros_if
from optax_mup._rules.rounding import places
from optax_mup._trees import Arrays

# Matrices are seldom measured, so compiling fewer shapes is worth much padding.
PADDING = 2**28


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


@functools.partial(jax.jit, static_argnums=1)
def fingerprint(x: Array, axes: tuple[int, ...]) -> Array:
    """A 32-bit hash of `x` over `axes`. It is a sum of integers, so sharding cannot change it."""
    bits = _bits(x.astype(jnp.float32) if x.dtype == jnp.float64 else x).astype(jnp.uint32)
    for i, axis in enumerate(axes):
        bits += places(x.shape, axis) * jnp.uint32(pow(0x9E3779B1, i + 1, 2**32))
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return sum_fused(bits ^ (bits >> 13), axes)


@jax.jit
def with_fingerprint(u: Array, v: Array, weight: Array) -> Fields:
    """The longer of `u` and `v`, by name, with the hash of `weight` in each entry's last four bits.

    Those bits are only rounding error. A field for the hash would give users nothing, and they
    would have to upgrade the saved state of every constraint for it.
    """
    name, x = ("u", u) if u.size >= v.size else ("v", v)
    shifts = 4 * (places(x.shape, x.ndim - 1) % 8)
    digits = (fingerprint(weight, tuple(range(weight.ndim))) >> shifts) & 15
    return {name: lax.bitcast_convert_type(_bits(x) >> 4 << 4 | digits, x.dtype)}


@jax.jit
def _has_changed(u: Array, v: Array, weight: Array) -> Array:
    ((name, now),) = with_fingerprint(u, v, weight).items()
    return jnp.any(_bits(now) != _bits(u if name == "u" else v))


def reported_norm(norm: Array, arrived: Array, last_bound: Array) -> Array:
    """`norm`, or that of the weights that `arrived` if they were above their bound, or NaN."""
    kept = arrived <= last_bound * (1 + clip.noise_floor(norm))
    return jnp.where(kept, norm, jnp.maximum(norm, arrived))


def _measured(route: Route, weight: Array, norm: Array, last_bound: Array) -> Fields:
    # `norm` is carried by the loop of `only_if`. Unless the weight depends on it, XLA moves the
    # work on the weight out of that loop, and does it at every step.
    w, no_limit = zeros_if(false_after(norm), weight), jnp.full_like(norm, jnp.inf)
    _, _, arrived = ceiling.lowered(route, w, no_limit, no_limit, jnp.bool_(True))
    return {"norm": reported_norm(norm, arrived, last_bound)}


_MEASURE = MatrixRule(_measured, either_way=True, padding=PADDING)


def checked(
    jobs: Sequence[Job], results: dict[str, Fields], always: bool, ns_dtype: jnp.dtype | None
) -> dict[str, Fields]:
    """The `results` of a constraint's `jobs`, with each norm replaced by its `reported_norm`.

    The weights are measured only if any has changed, unless `always` is true.
    """
    if not jobs:
        return {}
    given: dict[str, Fields] = lax.stop_gradient({job.spec.path: job.fields for job in jobs})

    def measure(norms: Arrays) -> Arrays:
        measuring = []
        for spec in (job.spec for job in jobs):
            fields = {name: given[spec.path][name] for name in ("weight", "last_bound")}
            measuring.append(Job(_MEASURE, spec, fields | {"norm": norms[spec.path]}))
        return {path: found["norm"] for path, found in run_jobs(measuring, ns_dtype).items()}

    changed = (_has_changed(own["u"], own["v"], own["weight"]) for own in given.values())
    needed = functools.reduce(jnp.logical_or, changed, jnp.bool_(always))
    norms = lax.stop_gradient({path: results[path]["norm"] for path in given})
    norms = only_if("arrival", needed, measure, norms)
    # The updates depend on the measurement, so that it comes first. Otherwise XLA would have to
    # copy the weights for it before the updates overwrite them.
    after = false_after(jnp.max(norms[jobs[0].spec.path]))
    return {
        path: results[path] | {"norm": x, "update": zeros_if(after, results[path]["update"])}
        for path, x in norms.items()
    }
