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
from optax_mup._linalg.products import working_dtype
from optax_mup._linalg.routes import Route
from optax_mup._linalg.seldom import repeat_while
from optax_mup._rules import norms, packing
from optax_mup._rules.constraint import constraint, radius_bound
from optax_mup._rules.first_step import warn_if_far
from optax_mup._rules.flat import FlatTransformation, Model, at, none
from optax_mup._rules.post_clip import NAME, clip_blocks
from optax_mup._rules.stacking import as_scanned, stacks_of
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
_SPECTRAL = SpectralState._fields[1:]


@functools.partial(jax.jit, static_argnums=1)
def _hash(x: Array, axes: tuple[int, ...]) -> Array:
    wide = x.astype(jnp.float32) if x.dtype == jnp.float64 else x
    bits = lax.bitcast_convert_type(wide, f"uint{8 * wide.dtype.itemsize}").astype(jnp.uint32)
    for i, axis in enumerate(axes):
        places = jnp.arange(x.shape[axis], dtype=jnp.uint32).reshape(-1, *[1] * (x.ndim - 1 - axis))
        bits += places * jnp.uint32(pow(0x9E3779B1, i + 1, 2**32))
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


def _fingerprint(model: Model, path: str, x: Array) -> Array:
    """For each parameter, a sum of hashes of its entries' bits and places, in whatever order."""
    return _hash(x, tuple(range(path in model.stacks, x.ndim)))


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


def _unpacked(state: LedgerState, index: packing.Index, model: Model) -> dict[str, Fields]:
    rows = packing.unpack(state, wanted=packing.wanted_by(model, index, NAME))
    for path, row in rows.items():
        # One float64 parameter widens the packed arrays for all.
        dtype = working_dtype(model.weight(path, NAME).dtype)
        row |= {name: x.astype(dtype) for name, x in row.items() if name != "fingerprint"}
    return rows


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
        warn_if_far(NAME, [spec for spec in model.specs if spec.bounded], each, none, False)
        return state

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, LedgerState]:
        specs, count, index = _matrices(model), state.count, packing.read(state)
        weights = {spec.path: model.weight(spec.path, NAME) for spec in specs}
        rows = _unpacked(state, index, model)
        raised, limits, targets = {}, {}, {}
        for spec in specs:
            path, row = spec.path, rows[spec.path]
            known, bound = row["ceiling"], numbers(spec, row, count)["bound"]
            # Cuts bring a ceiling below this, even if a schedule gives 0.
            limits[path] = jnp.maximum(bound * (1 + 1e-5), 1e-20)
            step = longest_step(spec, count, known)
            rounding = _rounding(spec, weights[path].dtype) * (known + step)
            rise = (step + jnp.where(step > 0, rounding, 0)).astype(known.dtype)
            # Of weights that something else has changed, nothing is known.
            same = _fingerprint(model, path, weights[path]) == row["fingerprint"]
            same = jnp.expand_dims(same, range(same.ndim, known.ndim))
            raised[path] = jnp.where(same, known + rise, jnp.inf)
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
        # The constraint's states have a 0 for the vectors of other roles.
        fields = ({p: row.get(name, 0.0) for p, row in rows.items()} for name in _SPECTRAL)
        updates, inner = rest.update(updates | steps, SpectralState(count, *fields), model)
        for name in _SPECTRAL:
            for path, x in flatten(getattr(inner, name)).arrays.items():
                rows[path][name] = x
        for spec in specs:
            path, weight = spec.path, weights[spec.path]
            # A cut is rounded too. After many, so much may be lost that the next step must measure.
            rounded = raised[path] * (1 + _rounding(spec, weight.dtype))
            rows[path]["ceiling"] = jnp.where(rounds > 0, rounded, raised[path])
            spoilt = (rounds > 1).astype(jnp.uint32)
            rows[path]["fingerprint"] = _fingerprint(model, path, weight + steps[path]) + spoilt
        return updates, state._replace(count=inner.count, **packing.pack(rows, index))

    return FlatTransformation(init, update)
