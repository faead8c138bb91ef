"""The wiring that every constraint shares. A constraint itself is a matrix rule and its numbers."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from optax_mup._checks import Radius
from optax_mup._engine import Fields, Job, MatrixRule, run_jobs
from optax_mup._rules import arrival, norms, rounding
from optax_mup._rules.first_step import warn_if_far
from optax_mup._rules.flat import FlatTransformation, Model, Selector, at, every, none, zero_frozen
from optax_mup._rules.idle import is_busy
from optax_mup._rules.states import State, in_rms
from optax_mup._spec import DEFAULT_RADIUS, ParamSpec
from optax_mup._trees import Arrays, flatten

# From a leaf, its state and the step count to the numbers for its rule, `bound` among them.
Numbers = Callable[[ParamSpec, Fields, Array], dict[str, Any]]
# Begins the names that a constraint gives its values in a jaxpr. They compile to nothing.
LABEL = "optax_mup:"


def is_given(radius: Radius, spec: ParamSpec) -> bool:
    """Whether the user has named a number. Otherwise the bound comes from the first weights."""
    return not isinstance(radius if spec.radius is None else spec.radius, str | None)


def radius_bound(
    radius: Radius, spec: ParamSpec, state: Fields, rms: bool, default: float = DEFAULT_RADIUS
) -> Any:
    """The absolute bound for a radius. At `init`, `state` holds the norm but no bound yet."""
    radius = radius if spec.radius is None else spec.radius
    if is_given(radius, spec):
        return jnp.asarray(radius, state["norm"].dtype) * norms.unit(spec, rms)
    if "bound" in state:
        return state["bound"]
    if radius is None:
        return jnp.maximum(state["norm"], default * norms.unit(spec, rms))
    # A bound of 0 would pin a zero-initialised bias or projection for good.
    return jnp.where(state["norm"] == 0, DEFAULT_RADIUS * norms.unit(spec, rms), state["norm"])


def no_entry(name: str, path: str) -> ValueError:
    return ValueError(
        f"The state of `{name}` has no entry for {path!r}. Call `init` on the same parameters, "
        "with the same layout."
    )


def constraint(
    name: str,
    state_type: type[State],
    rule: Callable[[ParamSpec], MatrixRule],
    numbers: Numbers,
    applies: Selector = every,
    k: int | None = None,
    ns_dtype: jnp.dtype | None = None,
    rate: optax.ScalarOrSchedule | None = None,
    free: Callable[[ParamSpec, Array, Array], Job] | None = None,
    scales_up: Selector = none,
    watches: Selector = every,
    exact: bool = True,
) -> FlatTransformation:
    """Replaces each update with the one that lands on the constrained weights.

    Beside its `numbers` and its state, a rule gets the `last_bound`, and the `precision` of weights
    of a half type. If it sets the step's `length` itself, that is 0 for a parameter that is idle.

    `rate` is its own learning rate, if it has one, for `check_chain` to compare with the chain's.
    Unconstrained leaves pass, unless `free` makes a job of their update and the step count.
    `scales_up` tells the leaves that its first step takes up to their bound, however far.
    The matrices that it `watches` are measured if they are not those that its last step led to, and
    at every step unless its method is `exact` enough to keep the bound.
    """
    quantities = state_type._fields[1:]

    def pack(model: Model, count: Any, rows: dict[str, Fields]) -> State:
        columns = ({path: row[quantity] for path, row in rows.items()} for quantity in quantities)
        return state_type(count, *map(model.tree.mirror, columns))

    def shaped(spec: ParamSpec, value: Any, like: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(value, like.dtype), spec.norm_shape)

    def init(model: Model) -> State:
        count = jnp.zeros((), jnp.int32)
        specs = [spec for spec in model.specs if spec.bounded and applies(spec)]
        rms = functools.partial(in_rms, state_type)
        rows = norms.measure(model.weights, specs, rms, k, ns_dtype)
        for spec in specs:
            row, norm = rows[spec.path], rows[spec.path]["norm"]
            # Each field gets its own buffer, since one buffer cannot be donated twice.
            blank = {q: jnp.zeros_like(norm, shape=() if q in "uv" else None) for q in quantities}
            bound = shaped(spec, numbers(spec, row, count)["bound"], norm)
            rows[spec.path] = blank | row | {"bound": bound}
        warn_if_far(name, specs, rows, rms, scales_up)
        return pack(model, count, rows)

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, State]:
        stored = {quantity: flatten(getattr(state, quantity)).arrays for quantity in quantities}
        weights = {path: model.weight(path, name) for path in updates}
        if rate is not None:
            checkpoint_name(jnp.asarray(at(rate, state.count)), f"{LABEL}{name}:rate:")
        rows, jobs = {}, []
        for spec in model.specs:
            path = spec.path
            if spec.bounded and applies(spec):
                if path not in stored["norm"]:
                    raise no_entry(name, path)
                row = {quantity: stored[quantity][path] for quantity in quantities}
                given = numbers(spec, row, state.count)
                rows[path] = row | {"bound": shaped(spec, given["bound"], row["norm"])}
                fields = {q: x for q, x in row.items() if spec.hidden or q not in "uv"} | given
                if "length" in fields:
                    fields["length"] *= is_busy(spec, model, of_norms=True)
                if path in model.halves:
                    fields["precision"] = float(jnp.finfo(weights[path].dtype).eps)
                step = checkpoint_name(updates[path], f"{LABEL}{name}:before:{path}")
                fields |= {"weight": weights[path], "update": step, "last_bound": row["bound"]}
                jobs.append(Job(rule(spec), spec, fields))
            elif free is not None and spec.trained and not spec.constrained:
                jobs.append(free(spec, updates[path], state.count))
        results = run_jobs(jobs, ns_dtype, seed=state.count)
        hashed = [job.spec for job in jobs if "u" in job.fields and watches(job.spec)]
        inputs = {job.spec.path: job.fields for job in jobs}
        results = arrival.checked(hashed, inputs, results, not exact, ns_dtype)

        new = zero_frozen(updates, model) | {
            path: found.pop("update") for path, found in results.items() if "update" in found
        }
        new = rounding.rounded(new, model.halves, state.count, rounding.CONSTRAINT)
        new = {path: x.astype(weights[path].dtype) for path, x in new.items()}
        for path, row in rows.items():
            row |= {q: x.astype(row[q].dtype) for q, x in results[path].items()}
            new[path] = checkpoint_name(new[path], f"{LABEL}{name}:after:{path}")
        for path in (spec.path for spec in hashed):
            row, moved = rows[path], weights[path] + new[path]
            row |= arrival.stamped(*lax.stop_gradient((row["u"], row["v"], moved)))
        return new, pack(model, optax.safe_increment(state.count), rows)

    return FlatTransformation(init, update)
