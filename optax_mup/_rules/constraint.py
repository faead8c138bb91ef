"""What every constraint shares: its state, its bounds, and running its matrix rule over a model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from optax_mup._checks import Radius
from optax_mup._engine import VECTORS, Fields, Job, MatrixRule, run_jobs
from optax_mup._rules import arrival, norms, rounding
from optax_mup._rules.first_step import warn_if_far
from optax_mup._rules.flat import FlatTransformation, Model, Selector, at, every, none, zero_frozen
from optax_mup._rules.idle import has_gradient
from optax_mup._rules.states import State, in_rms, no_entry
from optax_mup._spec import DEFAULT_RADIUS, ParamSpec
from optax_mup._trees import Arrays, flatten

# A state by path. Each row has one parameter's `bound`, `norm` and other fields.
Rows = dict[str, Fields]
# A constraint names its inputs and results in the jaxpr, with this prefix, for `check_chain` to
# find. The names compile to nothing.
LABEL = "optax_mup:"


def is_given(radius: Radius, spec: ParamSpec) -> bool:
    """Whether the user has named a number. Otherwise the bound comes from the first weights."""
    return not isinstance(radius if spec.radius is None else spec.radius, str | None)


def radius_bound(
    radius: Radius, spec: ParamSpec, row: Fields, rms: bool, default: float = DEFAULT_RADIUS
) -> Any:
    """The absolute bound for a radius. At `init`, `row` holds the norm but no bound yet."""
    radius = radius if spec.radius is None else spec.radius
    if is_given(radius, spec):
        return jnp.asarray(radius, row["norm"].dtype) * norms.unit(spec, rms)
    if "bound" in row:
        return row["bound"]
    if radius is None:
        return jnp.maximum(row["norm"], default * norms.unit(spec, rms))
    # A bound of 0 would pin a zero-initialised bias or projection for good.
    return jnp.where(row["norm"] == 0, DEFAULT_RADIUS * norms.unit(spec, rms), row["norm"])


def _like_norm(bound: Any, spec: ParamSpec, row: Fields) -> Array:
    return jnp.broadcast_to(jnp.asarray(bound, row["norm"].dtype), spec.norm_shape)


@dataclasses.dataclass(frozen=True)
class Constraint:
    """Replaces each update with the one that lands on the constrained weights."""

    # The public name, for messages.
    name: str
    state_type: type[State]
    # A leaf's rule. It gets the `weight`, the `update`, the leaf's row and `numbers`, a `seed`, the
    # `last_bound`, and for weights of a half type their `precision`, which is that type's epsilon.
    # It returns whatever it changes of the `update` and the row.
    rule: Callable[[ParamSpec], MatrixRule]
    # The `bound` and any other numbers for the rule, from a leaf, its row and the step count. One
    # named `length` is the length of the step, and is set to 0 where there is no gradient.
    numbers: Callable[[ParamSpec, Fields, Array], dict[str, Any]]
    # The leaves to constrain. The others' updates pass through.
    applies: Selector = every
    # How many singular vectors the state holds, for the top-k forms.
    k: int | None = None
    ns_dtype: jnp.dtype | None = None
    # Its own learning rate, if it has one, for `check_chain` to compare with the chain's.
    rate: optax.ScalarOrSchedule | None = None
    # The leaves that its first step scales up to their bound, however far that is.
    scales_up: Selector = none
    # The matrices that `arrival.py` checks for changes made outside this constraint.
    watches: Selector = every
    # False for a method that may leave a matrix above its bound. Then every step measures them.
    keeps_bound: bool = True

    def transformation(self) -> FlatTransformation:
        return FlatTransformation(self._init, self._update)

    def first_rows(self, model: Model) -> Rows:
        """Each constrained leaf's measured `norm`, its `bound`, and any singular vectors."""
        rms, count = functools.partial(in_rms, self.state_type), jnp.zeros((), jnp.int32)
        rows = norms.measure(model.weights, self._specs(model), rms, self.k, self.ns_dtype)
        for spec in self._specs(model):
            row = rows[spec.path]
            row["bound"] = _like_norm(self.numbers(spec, row, count)["bound"], spec, row)
        return rows

    def step(self, updates: Arrays, old: Rows, count: Array, model: Model) -> tuple[Arrays, Rows]:
        """`update`, on a state that is already in rows."""
        weights = {path: model.weight(path, self.name) for path in updates}
        if self.rate is not None:
            checkpoint_name(jnp.asarray(at(self.rate, count)), f"{LABEL}{self.name}:rate:")
        rows, jobs = {}, []
        for spec in self._specs(model):
            if (path := spec.path) not in old:
                raise no_entry(self.name, path)
            row, numbers = old[path], self.numbers(spec, old[path], count)
            rows[path] = row | {"bound": _like_norm(numbers["bound"], spec, row)}
            fields = {
                name: row[name] for name in self._fields if spec.hidden or name not in VECTORS
            }
            fields |= numbers
            if "length" in fields:
                fields["length"] *= has_gradient(spec, model, of_norms=True)
            if path in model.halves:
                fields["precision"] = float(jnp.finfo(weights[path].dtype).eps)
            update = checkpoint_name(updates[path], f"{LABEL}{self.name}:before:{path}")
            fields |= {"weight": weights[path], "update": update, "last_bound": row["bound"]}
            jobs.append(Job(self.rule(spec), spec, fields))
        results = run_jobs(jobs, self.ns_dtype, seed=count)
        watched = [job for job in jobs if "u" in job.fields and self.watches(job.spec)]
        results |= arrival.checked(watched, results, not self.keeps_bound, self.ns_dtype)

        changed = {path: x.pop("update") for path, x in results.items() if "update" in x}
        new = zero_frozen(updates, model) | changed
        new = rounding.rounded(new, model.halves, count, rounding.CONSTRAINT)
        new = {path: x.astype(weights[path].dtype) for path, x in new.items()}
        for path, row in rows.items():
            row |= {name: x.astype(row[name].dtype) for name, x in results[path].items()}
            new[path] = checkpoint_name(new[path], f"{LABEL}{self.name}:after:{path}")
        for path in (job.spec.path for job in watched):
            row, moved = rows[path], weights[path] + new[path]
            row |= arrival.with_fingerprint(*lax.stop_gradient((row["u"], row["v"], moved)))
        return new, rows

    @property
    def _fields(self) -> tuple[str, ...]:
        """Those of the state that mirror the parameters, which is all but `count`."""
        return self.state_type._fields[1:]

    def _specs(self, model: Model) -> list[ParamSpec]:
        return [spec for spec in model.specs if spec.bounded and self.applies(spec)]

    def _state(self, count: Any, rows: Rows, model: Model) -> State:
        columns = ({path: row[name] for path, row in rows.items()} for name in self._fields)
        return self.state_type(count, *map(model.tree.mirror, columns))

    def _init(self, model: Model) -> State:
        rows, rms = self.first_rows(model), functools.partial(in_rms, self.state_type)
        warn_if_far(self.name, self._specs(model), rows, rms, self.scales_up)
        for row in rows.values():
            # Each field gets zeros of its own, since one buffer cannot be donated twice.
            for name in (name for name in self._fields if name not in row):
                row[name] = jnp.zeros_like(row["norm"], shape=() if name in VECTORS else None)
        return self._state(jnp.zeros((), jnp.int32), rows, model)

    def _update(self, updates: Arrays, state: Any, model: Model) -> tuple[Arrays, State]:
        columns = {name: flatten(getattr(state, name)).arrays for name in self._fields}
        rows = {path: {name: x[path] for name, x in columns.items()} for path in columns["norm"]}
        updates, rows = self.step(updates, rows, state.count, model)
        return updates, self._state(optax.safe_increment(state.count), rows, model)
