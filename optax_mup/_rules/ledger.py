"""The recipe's clip, which costs next to nothing while the weights are inside their bound.

No step is longer than a known length. So each hidden matrix keeps a ceiling, an upper bound on its
norm, and adds that length to it at every step, as in a ledger. Only when a ceiling passes its bound
are the matrices measured, and only those that are really near it are cut (`_linalg/ceiling.py`).
A ceiling is void if the weights' hash shows that something else has changed them (`arrival.py`).
docs/bounds.md gives the argument.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._engine import Fields, Job, MatrixRule, run_jobs
from optax_mup._linalg import ceiling as ceilings
from optax_mup._linalg import top
from optax_mup._linalg.products import working_dtype
from optax_mup._linalg.routes import Route
from optax_mup._linalg.seldom import repeat_while
from optax_mup._rules import arrival, packing
from optax_mup._rules.constraint import Constraint, radius_bound
from optax_mup._rules.first_step import warn_if_far
from optax_mup._rules.flat import FlatTransformation, Model, at, none
from optax_mup._rules.post_clip import NAME, clip_rule
from optax_mup._rules.shrinking import Shrinking
from optax_mup._rules.stacking import as_scanned, stacks_of
from optax_mup._rules.states import LedgerState, SpectralState
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays

# From a leaf, the step count and a bound on its norms, to a bound on the norms of its step.
LongestStep = Callable[[ParamSpec, Array, Array], Array]

# A cut aims below the bound, so that the next steps need no measurement: by the length of four
# steps, but by no more than 8% of the bound.
_ROOM_STEPS, _MOST_ROOM = 4, 0.08


class _Rounds(NamedTuple):
    """Where a step stands after so many `rounds` of measuring and cutting."""

    steps: Arrays
    ceilings: Arrays
    # The norms of the weights before the step, where those may be above their bound.
    arrived: Arrays
    rounds: Array


def _fingerprint(model: Model, path: str, x: Array) -> Array:
    """The hash of `x`, or one for each of its parameters if it is a stack."""
    first_axis = 1 if path in model.stacks else 0
    return arrival.fingerprint(x, tuple(range(first_axis, x.ndim)))


def _has_changed(model: Model, path: str, row: Fields) -> Array:
    """Whether these are other weights than the last step led to, in the shape of the norms."""
    other = _fingerprint(model, path, model.weights[path]) != row["fingerprint"]
    return jnp.expand_dims(other, range(other.ndim, row["ceiling"].ndim))


def _lower(
    route: Route, weight: Array, update: Array, ceiling: Array, target: Array, unknown: Array
) -> Fields:
    """Measures `weight + update`, and cuts it towards `target`.

    Where the weight is `unknown`, it is measured without the update, and the next round cuts.
    """
    w, target = jnp.where(unknown, weight, weight + update), jnp.where(unknown, jnp.inf, target)
    removed, ceiling, norm = ceilings.lowered(route, w, ceiling, target, unknown != 0)
    return {"update": update - removed, "ceiling": ceiling, "norm": norm}


def _follow_top(weight: Array, update: Array, u: Array, seed: Array, **_: Array) -> Fields:
    """A cheap estimate of the norm, for the diagnostics. The bound does not rest on it."""
    sigma, u, v = top.power_step(weight, weight + update, u, seed)
    return {"norm": sigma, "u": u, "v": v}


_LOWER = MatrixRule(_lower, either_way=True, padding=arrival.PADDING)
_FOLLOW = MatrixRule(_follow_top, entrywise=True, sided=True)


def _with_ceiling(model: Model) -> list[ParamSpec]:
    """Not half-precision matrices, whose rounding would call for a measurement at every step."""
    return [s for s in model.specs if s.hidden and s.bounded and s.path not in model.halves]


def _rounding(spec: ParamSpec, dtype: Any) -> float:
    """The most that rounding the entries adds to a norm, as a share: `ε‖W‖_F ≤ ε √rank ‖W‖₂`."""
    return float(jnp.finfo(dtype).eps) * math.sqrt(min(sum(spec.in_sizes), sum(spec.out_sizes)))


def _unpacked(state: LedgerState, index: packing.Index, model: Model) -> dict[str, Fields]:
    rows = packing.unpack(state, wanted=packing.wanted_by(model, index, NAME))
    for path, row in rows.items():
        # One float64 parameter widens the packed arrays for all.
        dtype = working_dtype(model.weight(path, NAME).dtype)
        row |= {name: x.astype(dtype) for name, x in row.items() if name != "fingerprint"}
    return rows


def ledger_clip(
    radius: Radius,
    default: Callable[[ParamSpec], float],
    longest_step: LongestStep,
    ns_dtype: jnp.dtype | None,
    shrink: FlatTransformation | None,
) -> FlatTransformation:
    """`default` gives the radius where `radius` is None.

    `shrink` is a last rule with no state, which only makes entries smaller, column by column. That
    leaves the ceilings true. It runs in here so that the hashes are those of its result.
    """
    _checks.radius(radius)

    def numbers(spec: ParamSpec, row: Fields, count: Array) -> dict[str, Any]:
        return {"bound": radius_bound(at(radius, count), spec, row, False, default(spec))}

    def plain_clip(model: Model) -> Constraint:
        """Post clip for the leaves with no ceiling. For the others it only estimates the norm."""
        clip, with_ceiling = clip_rule(Shrinking()), {spec.path for spec in _with_ceiling(model)}
        return Constraint(
            NAME,
            SpectralState,
            lambda spec: _FOLLOW if spec.path in with_ceiling else clip(spec),
            numbers,
            ns_dtype=ns_dtype,
            watches=lambda spec: spec.path not in with_ceiling,
        )

    def init(model: Model) -> LedgerState:
        scanned, index = as_scanned(model, stacks_of(model)), packing.index_of(model.specs)
        rows = plain_clip(scanned).first_rows(scanned)
        for path in (spec.path for spec in scanned.specs if spec.hidden and spec.bounded):
            rows[path]["ceiling"] = rows[path]["norm"]
            rows[path]["fingerprint"] = _fingerprint(scanned, path, scanned.weights[path])
        arrays, shapes = packing.pack(rows, index), packing.written(index, model.tree)
        state = LedgerState(jnp.zeros((), jnp.int32), **arrays, shapes=shapes)
        each = packing.unpack(state, ("norm", "bound"))
        warn_if_far(NAME, [spec for spec in model.specs if spec.bounded], each, none, none)
        if shrink:
            shrink.init(model)
        return state

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, LedgerState]:
        specs, count, index = _with_ceiling(model), state.count, packing.read(state)
        weights = {spec.path: model.weight(spec.path, NAME) for spec in specs}
        rows = _unpacked(state, index, model)
        bounds = {spec.path: numbers(spec, rows[spec.path], count)["bound"] for spec in specs}
        changed = {path: _has_changed(model, path, rows[path]) for path in weights}
        steps = {path: updates[path].astype(weight.dtype) for path, weight in weights.items()}

        def raised(spec: ParamSpec, known: Array) -> Array:
            """The ceiling after this step, from one that is `known` before it."""
            step = longest_step(spec, count, known)
            rounding = _rounding(spec, weights[spec.path].dtype) * (known + step)
            return (known + step + jnp.where(step > 0, rounding, 0)).astype(known.dtype)

        def any_above(now: _Rounds) -> Array:
            # With this slack the loop ends, even if a schedule takes the bound to 0.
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

        # Raise every ceiling by this step, then measure and cut until none is above its bound.
        start = _Rounds(steps, {}, {}, jnp.uint32(0))
        for spec in specs:
            path, known = spec.path, rows[spec.path]["ceiling"]
            start.ceilings[path] = jnp.where(changed[path], jnp.inf, raised(spec, known))
            # Unchanged weights can be above their bound only at step 0, whose ceiling is exact.
            start.arrived[path] = jnp.where(count == 0, known, 0)
        end = repeat_while("measure", any_above, lower_all, start)

        updates, new = plain_clip(model).step(updates | end.steps, rows, count, model)
        updates = shrink.update(updates, optax.EmptyState(), model)[0] if shrink else updates
        any_changed = functools.reduce(jnp.logical_or, map(jnp.any, changed.values()), False)
        for spec in specs:
            path, weight, row = spec.path, weights[spec.path], new[spec.path]
            row["norm"] = arrival.reported_norm(row["norm"], end.arrived[path], rows[path]["bound"])
            # The ceiling allows for the rounding of one cut. After more than one it may be false,
            # so a wrong hash is stored, which makes the next step measure.
            rounded = end.ceilings[path] * (1 + _rounding(spec, weight.dtype))
            row["ceiling"] = jnp.where(end.rounds > 0, rounded, end.ceilings[path])
            many_cuts = (end.rounds > 1 + jnp.uint32(any_changed)).astype(jnp.uint32)
            row["fingerprint"] = _fingerprint(model, path, weight + updates[path]) + many_cuts
        arrays = packing.pack(new, index)
        return updates, state._replace(count=optax.safe_increment(count), **arrays)

    return FlatTransformation(init, update)
