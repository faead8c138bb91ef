"""Finds out whether the weights that reach a constraint are within its bound.

A constraint bounds `params + update`. If something changes its update or edits the weights, other
weights come back, and the norm that it has worked out is not theirs. A closed form is cheap to take
again. A spectral norm is measured only if the matrix has another hash than the last step led to.

That hash is kept in the last four bits of each entry of `u` or `v`, which are only rounding error.
A field of its own would keep saved states from restoring as they are.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._engine import Fields, Job, MatrixRule, run_jobs
from optax_mup._linalg import ceiling, clip
from optax_mup._linalg.routes import Route
from optax_mup._linalg.seldom import never, only_if, zeros_if
from optax_mup._rules.rounding import places
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays

# Matrices are seldom measured, so compiling fewer shapes is worth much padding.
PADDING = 2**28


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


@functools.partial(jax.jit, static_argnums=1)
def fingerprint(x: Array, axes: tuple[int, ...]) -> Array:
    """A sum of hashes of the entries' bits and places along `axes`, the same in whatever order."""
    bits = _bits(x.astype(jnp.float32) if x.dtype == jnp.float64 else x).astype(jnp.uint32)
    for i, axis in enumerate(axes):
        bits += places(x.shape, axis) * jnp.uint32(pow(0x9E3779B1, i + 1, 2**32))
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits ^= bits >> 13

    def whole(bits: Array) -> Array:
        return jnp.sum(bits, axes, jnp.uint32)

    def in_halves(bits: Array) -> Array:
        """XLA on a CPU would write all the hashes out first, unless it sums two arrays at once."""
        halves, zeros = (bits & 0xFFFF, bits >> 16), (jnp.uint32(0),) * 2
        low, high = lax.reduce(halves, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)
        return low + (high << 16)

    if not jax.typeof(x).sharding.mesh.empty:
        return whole(bits)
    return lax.platform_dependent(bits, cpu=in_halves, default=whole)


def told(norm: Array, arrived: Array, last_bound: Array) -> Array:
    """The norm for the diagnostics. NaN weights keep no bound."""
    kept = arrived <= last_bound * (1 + clip.noise_floor(norm))
    return jnp.where(kept, norm, jnp.maximum(norm, arrived))


@jax.jit
def stamped(u: Array, v: Array, weight: Array) -> Fields:
    """The longer vector by name, with the hash of `weight` in it."""
    name, x = ("u", u) if u.size >= v.size else ("v", v)
    shifts = 4 * (places(x.shape, x.ndim - 1) % 8)
    digits = (fingerprint(weight, tuple(range(weight.ndim))) >> shifts) & 15
    return {name: lax.bitcast_convert_type(_bits(x) >> 4 << 4 | digits, x.dtype)}


@jax.jit
def _is_other(u: Array, v: Array, weight: Array) -> Array:
    ((name, now),) = stamped(u, v, weight).items()
    return jnp.any(_bits(now) != _bits(u if name == "u" else v))


def _measured(route: Route, weight: Array, norm: Array, last_bound: Array) -> Fields:
    # Without this tie to the loop, XLA would prepare the weights at every step.
    w, no_limit = zeros_if(never(norm), weight), jnp.full_like(norm, jnp.inf)
    _, _, arrived = ceiling.lowered(route, w, no_limit, no_limit, jnp.bool_(True))
    return {"norm": told(norm, arrived, last_bound)}


_MEASURE = MatrixRule(_measured, either_way=True, padding=PADDING)


def checked(
    specs: Sequence[ParamSpec],
    given: dict[str, Fields],
    results: dict[str, Fields],
    always: bool,
    ns_dtype: jnp.dtype | None,
) -> dict[str, Fields]:
    """`results`, with the norm of each of these matrices that was `given` above its bound."""
    if not specs:
        return results
    fixed: dict[str, Fields] = lax.stop_gradient({spec.path: given[spec.path] for spec in specs})

    def measure(norms: Arrays) -> Arrays:
        def job(spec: ParamSpec) -> Job:
            fields = {name: fixed[spec.path][name] for name in ("weight", "last_bound")}
            return Job(_MEASURE, spec, fields | {"norm": norms[spec.path]})

        found = run_jobs(list(map(job, specs)), ns_dtype)
        return {path: found[path]["norm"] for path in norms}

    others = (_is_other(own["u"], own["v"], own["weight"]) for own in fixed.values())
    needed = functools.reduce(jnp.logical_or, others, jnp.bool_(always))
    norms = lax.stop_gradient({path: results[path]["norm"] for path in fixed})
    norms = only_if("arrival", needed, measure, norms)
    # The updates wait for the loop, or XLA would copy the weights before it overwrites them.
    after = never(jnp.max(norms[specs[0].path]))
    return results | {
        path: results[path] | {"norm": x, "update": zeros_if(after, results[path]["update"])}
        for path, x in norms.items()
    }
