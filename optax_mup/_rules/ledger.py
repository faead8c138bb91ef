"""The recipe's clip, which costs next to nothing while the weights are inside their bound.

No step is longer than a known length. So each hidden matrix keeps a ceiling on its norm, and adds
that length to it at every step. Only when a ceiling passes its bound are the matrices measured, and
only those that are really near it are cut. docs/bounds.md gives the argument.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._engine import Fields, Job, MatrixRule, run_jobs
from optax_mup._linalg import ceiling as ceilings
from optax_mup._linalg import top
from optax_mup._linalg.products import working_dtype
from optax_mup._linalg.routes import Route
from optax_mup._linalg.seldom import repeat_while
from optax_mup._rules import arrival, norms, packing
from optax_mup._rules.constraint import constraint, radius_bound
from optax_mup._rules.first_step import warn_if_far
from optax_mup._rules.flat import FlatTransformation, Model, at, none
from optax_mup._rules.post_clip import NAME, clip_rule
from optax_mup._rules.shrinking import Shrinking
from optax_mup._rules.stacking import as_scanned, stacks_of
from optax_mup._rules.states import LedgerState, SpectralState
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays, flatten

# From a leaf, the step count and a bound on its norms, to a bound on the norms of its step.
LongestStep = Callable[[ParamSpec, Array, Array], Array]

# A cut leaves room for this many of the longest steps, but no more than this share of the bound.
_ROOM_STEPS, _MOST_ROOM = 4, 0.08
_SPECTRAL = SpectralState._fields[1:]


class _Rounds(NamedTuple):
    """Where a step stands after so many `rounds` of measuring and cutting."""

    steps: Arrays
    ceilings: Arrays
    # The norms of the weights before the step, where those may be above their bound.
    arrived: Arrays
    rounds: Array


def _fingerprint(model: Model, path: str, x: Array) -> Array:
    """One for each parameter."""
    return arrival.fingerprint(x, tuple(range(path in model.stacks, x.ndim)))


def _has_changed(model: Model, path: str, row: Fields) -> Array:
    """Whether these are other weights than the last step led to, in the shape of the norms."""
    other = _fingerprint(model, path, model.weights[path]) != row["fingerprint"]
    return jnp.expand_dims(other, range(other.ndim, row["ceiling"].ndim))


def _lower(
    route: Route, weight: Array, update: Array, ceiling: Array, target: Array, unknown: Array
) -> Fields:
    """Weights that are `unknown` are only measured, without their step."""
    w, target = jnp.where(unknown, weight, weight + update), jnp.where(unknown, jnp.inf, target)
    removed, ceiling, norm = ceilings.lowered(route, w, ceiling, target, unknown != 0)
    return {"update": update - removed, "ceiling": ceiling, "norm": norm}


def _follow_top(weight: Array, update: Array, u: Array, seed: Array, **_: Array) -> Fields:
    """Only the diagnostics read this. The bound does not rest on it."""
    sigma, u, v = top.power_step(weight, weight + update, u, seed)
    return {"norm": sigma, "u": u, "v": v}


_LOWER = MatrixRule(_lower, either_way=True, padding=arrival.PADDING)
_FOLLOW = MatrixRule(_follow_top, entrywise=True, sided=True)


def _matrices(model: Model) -> list[ParamSpec]:
    """Not those of a half type, whose rounding would use up a ceiling at nearly every step."""
    return [s for s in model.specs if s.hidden and s.bounded and s.path not in model.halves]


def _rounding(spec: ParamSpec, dtype: Any) -> float:
    """Rounding moves each entry by a share of itself, and `‖W‖_F ≤ √rank ‖W‖₂`."""
    return float(jnp.finfo(dtype).eps) * math.sqrt(min(sum(spec.in_sizes), sum(spec.out_sizes)))


def _unpacked(state: LedgerState, index: packing.Index, model: Model) -> dict[str, Fields]:
    rows = packing.unpack(state, wanted=packing.wanted_by(model, index, NAME))
    for path, row in rows.items():
        # One float64 parameter widens the packed arrays for all.
        dtype = working_dtype(model.weight(path, NAME).dtype)
        row |= {name: x.astype(dtype) for name, x in row.items() if name != "fingerprint"}
    return rows


def ledger_clip(
    radius: Radius, default: float, longest_step: LongestStep, ns_dtype: jnp.dtype | None
) -> FlatTransformation:
    _checks.radius(radius)

    def numbers(spec: ParamSpec, row: Fields, count: Array) -> dict[str, Any]:
        return {"bound": radius_bound(at(radius, count), spec, row, False, default)}

    def other_work(model: Model) -> FlatTransformation:
        """It gives post clip to all that has no ceiling, and follows the norms of the rest."""
        clip, with_ceiling = clip_rule(Shrinking()), {spec.path for spec in _matrices(model)}

        def rule(spec: ParamSpec) -> MatrixRule:
            return _FOLLOW if spec.path in with_ceiling else clip(spec)

        def watches(spec: ParamSpec) -> bool:
            return spec.path not in with_ceiling

        return constraint(NAME, SpectralState, rule, numbers, ns_dtype=ns_dtype, watches=watches)

    def init(model: Model) -> LedgerState:
        count, scanned = jnp.zeros((), jnp.int32), as_scanned(model, stacks_of(model))
        specs, index = [s for s in scanned.specs if s.bounded], packing.index_of(model.specs)
        rows = norms.measure(scanned.weights, specs, none, None, ns_dtype)
        for spec in specs:
            row = rows[spec.path]
            row["bound"] = jnp.broadcast_to(numbers(spec, row, count)["bound"], spec.norm_shape)
            if spec.hidden:
                row["ceiling"] = row["norm"]
                row["fingerprint"] = _fingerprint(scanned, spec.path, scanned.weights[spec.path])
        arrays = packing.pack(rows, index)
        state = LedgerState(count, **arrays, shapes=packing.written(index, model.tree))
        each = packing.unpack(state, ("norm", "bound"))
        warn_if_far(NAME, [spec for spec in model.specs if spec.bounded], each, none, none)
        return state

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, LedgerState]:
        specs, count, index = _matrices(model), state.count, packing.read(state)
        weights = {spec.path: model.weight(spec.path, NAME) for spec in specs}
        rows = _unpacked(state, index, model)
        bounds = {spec.path: numbers(spec, rows[spec.path], count)["bound"] for spec in specs}
        changed = {path: _has_changed(model, path, rows[path]) for path in weights}
        steps = {path: updates[path].astype(weight.dtype) for path, weight in weights.items()}

        def raised(spec: ParamSpec, known: Array) -> Array:
            step = longest_step(spec, count, known)
            rounding = _rounding(spec, weights[spec.path].dtype) * (known + step)
            return (known + step + jnp.where(step > 0, rounding, 0)).astype(known.dtype)

        def any_above(now: _Rounds) -> Array:
            # Cuts bring a ceiling below this, even if a schedule gives 0.
            limits = {path: jnp.maximum(x * (1 + 1e-5), 1e-20) for path, x in bounds.items()}
            above = (jnp.any(x > limits[path]) for path, x in now.ceilings.items())
            return functools.reduce(jnp.logical_or, above, jnp.bool_(False))

        def lower_all(now: _Rounds) -> _Rounds:
            unknown = {path: x & (now.rounds == 0) for path, x in changed.items()}

            def job(spec: ParamSpec) -> Job:
                path, step = spec.path, longest_step(spec, count, rows[spec.path]["ceiling"])
                # Weights that start on their bound must not lose much more than a step at once.
                room = jnp.fmin(jnp.minimum(count, _ROOM_STEPS) * step, _MOST_ROOM * bounds[path])
                fields = {"weight": weights[path], "update": now.steps[path]}
                fields |= {"ceiling": now.ceilings[path], "target": bounds[path] - room}
                return Job(_LOWER, spec, fields | {"unknown": unknown[path]})

            found = run_jobs(list(map(job, specs)), ns_dtype)
            new = _Rounds({}, {}, {}, now.rounds + 1)
            for spec in specs:
                path, own = spec.path, found[spec.path]
                new.steps[path] = own["update"].astype(steps[path].dtype)
                ceiling = own["ceiling"]
                new.ceilings[path] = jnp.where(unknown[path], raised(spec, ceiling), ceiling)
                new.arrived[path] = jnp.where(unknown[path], own["norm"], now.arrived[path])
            return new

        start = _Rounds(steps, {}, {}, jnp.uint32(0))
        for spec in specs:
            path, known = spec.path, rows[spec.path]["ceiling"]
            start.ceilings[path] = jnp.where(changed[path], jnp.inf, raised(spec, known))
            # The first ceiling is the norm itself. Later ones are within the bound.
            start.arrived[path] = jnp.where(count == 0, known, 0)
        end = repeat_while("measure", any_above, lower_all, start)

        # The constraint's states have a 0 for the vectors of other roles.
        fields = ({p: row.get(name, 0.0) for p, row in rows.items()} for name in _SPECTRAL)
        last, rest = SpectralState(count, *fields), other_work(model)
        updates, inner = rest.update(updates | end.steps, last, model)
        for name in _SPECTRAL:
            for path, x in flatten(getattr(inner, name)).arrays.items():
                rows[path][name] = x
        any_changed = functools.reduce(jnp.logical_or, map(jnp.any, changed.values()), False)
        for spec in specs:
            path, weight, row = spec.path, weights[spec.path], rows[spec.path]
            row["norm"] = arrival.told(row["norm"], end.arrived[path], last.bound[path])
            # A cut is rounded too. After many, so much may be lost that the next step must measure.
            rounded = end.ceilings[path] * (1 + _rounding(spec, weight.dtype))
            row["ceiling"] = jnp.where(end.rounds > 0, rounded, end.ceilings[path])
            spoilt = (end.rounds > 1 + jnp.uint32(any_changed)).astype(jnp.uint32)
            row["fingerprint"] = _fingerprint(model, path, weight + end.steps[path]) + spoilt
        return updates, state._replace(count=inner.count, **packing.pack(rows, index))

    return FlatTransformation(init, update)
