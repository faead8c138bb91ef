"""The recipe's clip, which costs next to nothing while the weights are inside their bound.

No step is longer than a known length. So each hidden matrix keeps a ceiling on its norm, and adds
that length to it at every step. Only when a ceiling passes its bound are the matrices measured, and
only those that are really near it are cut. docs/optimizers.md gives the argument.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._engine import Fields, Job, MatrixRule, run_jobs
from optax_mup._linalg import ceiling as ceilings
from optax_mup._linalg import top
from optax_mup._linalg.routes import Route
from optax_mup._linalg.seldom import repeat_while
from optax_mup._rules.constraint import constraint, no_entry, radius_bound
from optax_mup._rules.flat import FlatTransformation, Model, at
from optax_mup._rules.post_clip import NAME, clip_blocks
from optax_mup._rules.states import LedgerState, SpectralState
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays, flatten

# From a leaf, the step count and a bound on its norms, to a bound on the norms of its step.
LongestStep = Callable[[ParamSpec, Array, Array], Array]
# The steps, the ceilings, and how often the matrices have been measured in this step.
_Carry = tuple[Arrays, Arrays, Array]

# A cut leaves room for this many of the longest steps, but no more than this share of the bound.
_ROOM_STEPS, _MOST_ROOM = 4, 0.08
# Matrices are seldom measured, so compiling fewer shapes is worth much padding.
_PADDING = 2**28


@jax.jit
def _fingerprint(x: Array) -> Array:
    """A sum of hashes of each entry's bits and place. No order of summing changes it."""
    wide = x.astype(jnp.float32) if x.dtype == jnp.float64 else x
    bits = lax.bitcast_convert_type(wide, f"uint{8 * wide.dtype.itemsize}").astype(jnp.uint32)
    for axis, n in enumerate(x.shape):
        places = jnp.arange(n, dtype=jnp.uint32).reshape(n, *[1] * (x.ndim - 1 - axis))
        bits += places * jnp.uint32(pow(0x9E3779B1, axis + 1, 2**32))
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return jnp.sum(bits ^ (bits >> 13), dtype=jnp.uint32)


def _lower(route: Route, weight: Array, update: Array, ceiling: Array, target: Array) -> Fields:
    removed, ceiling = ceilings.lowered(route, weight + update, ceiling, target)
    return {"update": update - removed, "ceiling": ceiling}


def _follow_top(weight: Array, update: Array, u: Array, seed: Array, **_: Array) -> Fields:
    """Only the diagnostics read this. The bound does not rest on it."""
    sigma, u, v = top.power_step(weight, weight + update, u, seed)
    return {"norm": sigma, "u": u, "v": v}


def _matrices(model: Model) -> list[ParamSpec]:
    return [spec for spec in model.specs if spec.hidden and spec.bounded]


def _rounding(spec: ParamSpec, dtype: Any) -> float:
    """Rounding moves each entry by a share of itself, and `‖W‖_F ≤ √rank ‖W‖₂`."""
    return float(jnp.finfo(dtype).eps) * math.sqrt(min(sum(spec.in_sizes), sum(spec.out_sizes)))


def ledger_clip(
    radius: Radius, longest_step: LongestStep, ns_dtype: jnp.dtype | None
) -> FlatTransformation:
    _checks.radius(radius)

    def numbers(spec: ParamSpec, row: Fields, count: Array) -> dict[str, Any]:
        return {"bound": radius_bound(at(radius, count), spec, row, rms=False)}

    follow = MatrixRule(_follow_top, entrywise=True, sided=True)

    def rule(spec: ParamSpec) -> MatrixRule:
        return follow if spec.hidden else MatrixRule(clip_blocks)

    rest = constraint(NAME, SpectralState, rule, numbers, ns_dtype=ns_dtype)

    def init(model: Model) -> LedgerState:
        inner = rest.init(model)
        norms, paths = flatten(inner.norm).arrays, [spec.path for spec in _matrices(model)]
        return LedgerState(
            inner,
            # A copy, since one buffer cannot be donated twice.
            model.tree.mirror({path: jnp.copy(norms[path]) for path in paths}),
            model.tree.mirror({path: _fingerprint(model.weights[path]) for path in paths}),
        )

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, LedgerState]:
        specs, count = _matrices(model), state.inner.count
        weights = {spec.path: model.weight(spec.path, NAME) for spec in specs}
        known, prints, old_bounds = (
            flatten(x).arrays for x in (state.ceiling, state.fingerprint, state.inner.bound)
        )
        raised, limits, targets = {}, {}, {}
        for spec in specs:
            path = spec.path
            if path not in known:
                raise no_entry(NAME, path)
            row = {"norm": known[path], "bound": old_bounds[path]}
            bound = numbers(spec, row, count)["bound"]
            # Cuts bring a ceiling below this, even if a schedule gives 0.
            limits[path] = jnp.maximum(bound * (1 + 1e-5), 1e-20)
            step = longest_step(spec, count, known[path])
            rounding = _rounding(spec, weights[path].dtype) * (known[path] + step)
            rise = (step + jnp.where(step > 0, rounding, 0)).astype(known[path].dtype)
            # Of weights that something else has changed, nothing is known.
            same = _fingerprint(weights[path]) == prints[path]
            raised[path] = jnp.where(same, known[path] + rise, jnp.inf)
            targets[path] = bound - jnp.fmin(_ROOM_STEPS * step, _MOST_ROOM * bound)

        def any_above(carry: _Carry) -> Array:
            above = (jnp.any(x > limits[path]) for path, x in carry[1].items())
            return functools.reduce(jnp.logical_or, above, jnp.bool_(False))

        def lower_all(carry: _Carry) -> _Carry:
            steps, now, rounds = carry

            def job(spec: ParamSpec) -> Job:
                each = {"weight": weights, "update": steps, "ceiling": now, "target": targets}
                fields = {name: arrays[spec.path] for name, arrays in each.items()}
                return Job(MatrixRule(_lower, either_way=True, padding=_PADDING), spec, fields)

            found = run_jobs([job(spec) for spec in specs], ns_dtype)
            return (
                {path: found[path]["update"].astype(x.dtype) for path, x in steps.items()},
                {path: found[path]["ceiling"] for path in now},
                rounds + 1,
            )

        steps = {path: updates[path].astype(weight.dtype) for path, weight in weights.items()}
        start = (steps, raised, jnp.uint32(0))
        steps, raised, rounds = repeat_while("measure", any_above, lower_all, start)
        updates, inner = rest.update(updates | steps, state.inner, model)
        for spec in specs:
            path, weight = spec.path, weights[spec.path]
            # A cut is rounded too. After many, so much may be lost that the next step must measure.
            rounded = raised[path] * (1 + _rounding(spec, weight.dtype))
            raised[path] = jnp.where(rounds > 0, rounded, raised[path])
            prints[path] = _fingerprint(weight + steps[path]) + (rounds > 1).astype(jnp.uint32)
        return updates, LedgerState(inner, model.tree.mirror(raised), model.tree.mirror(prints))

    return FlatTransformation(init, update)
