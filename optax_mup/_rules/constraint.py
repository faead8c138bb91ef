"""The wiring that every constraint shares. A constraint itself is a matrix rule and its numbers."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from optax_mup._checks import Radius
from optax_mup._engine.job import Fields, Job, MatrixRule
from optax_mup._engine.run import run_jobs
from optax_mup._spec.param import DEFAULT_RADIUS, Leaf
from optax_mup._spec.resolve import resolve, resolve_at_init
from optax_mup._spec.rules import Layout
from optax_mup._trees import flatten
from optax_mup._rules import norms
from optax_mup._rules.states import State, in_rms

Link = optax.GradientTransformationExtraArgs
Selector = Callable[[Leaf], bool]
# From a leaf, its state and the step count to the numbers for its rule, `bound` among them.
Numbers = Callable[[Leaf, Fields, Array], dict[str, Any]]
# The keyword argument of `update` by which `check_chain` asks to see what passes through.
WATCHER = "optax_mup_watcher"


def every(_: Leaf) -> bool:
    return True


def at(value: optax.ScalarOrSchedule, count: Array) -> Any:
    return value(count) if callable(value) else value


def radius_bound(radius: Radius, leaf: Leaf, state: Fields, rms: bool) -> Any:
    """The absolute bound for a radius. At `init`, `state` holds the norm but no bound yet."""
    radius = radius if leaf.radius is None else leaf.radius
    if not isinstance(radius, str):
        return jnp.asarray(radius, state["norm"].dtype) * norms.unit(leaf, rms)
    if "bound" in state:
        return state["bound"]
    # A bound of 0 would pin a zero-initialised bias or projection for good.
    return jnp.where(state["norm"] == 0, DEFAULT_RADIUS * norms.unit(leaf, rms), state["norm"])


def require_params(name: str, params: Any) -> None:
    if params is None:
        raise ValueError(f"`{name}` needs the weights: call `update(grads, state, params)`.")


def constraint(
    name: str,
    state_type: type[State],
    layout: Layout,
    rule: Callable[[Leaf], MatrixRule],
    numbers: Numbers,
    applies: Selector = every,
    k: int | None = None,
    free: Callable[[Leaf, Array, Array], Job] | None = None,
    learning_rate: optax.ScalarOrSchedule | None = None,
    ns_dtype: jnp.dtype | None = None,
) -> Link:
    """A link that replaces each update with the one that lands on the constrained weights.

    Unconstrained leaves pass, unless `free` makes a job of their update and the step count.
    """
    quantities = state_type._fields[1:]

    def pack(flat: Any, count: Array, rows: dict[Leaf, Fields]) -> State:
        def tree(quantity: str) -> Any:
            return flat.mirror({leaf.path: row[quantity] for leaf, row in rows.items()})

        return state_type(count, *map(tree, quantities))

    def shaped(leaf: Leaf, value: Any, like: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(value, like.dtype), leaf.norm_shape)

    def init(params: optax.Params) -> State:
        flat, count = flatten(params), jnp.zeros((), jnp.int32)
        leaves = [leaf for leaf in resolve_at_init(flat, layout) if leaf.bounded and applies(leaf)]
        measured = norms.measure(flat, leaves, functools.partial(in_rms, state_type), k, ns_dtype)
        rows = {}
        for leaf in leaves:
            row = measured[leaf.path]
            norm = row["norm"]
            # Each field gets its own buffer, since one buffer cannot be donated twice.
            blank = {q: jnp.zeros_like(norm, shape=() if q in "uv" else None) for q in quantities}
            bound = shaped(leaf, numbers(leaf, row, count)["bound"], norm)
            rows[leaf] = blank | row | {"bound": bound}
        return pack(flat, count, rows)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, State]:
        require_params(name, params)
        flat, steps = flatten(params), flatten(updates)
        stored = {quantity: flatten(getattr(state, quantity)).arrays for quantity in quantities}
        leaves = resolve(flat, layout)
        rows, jobs = {}, []
        for leaf in (leaf for leaf in leaves if leaf.bounded and applies(leaf)):
            if leaf.path not in stored["norm"]:
                raise ValueError(
                    f"The state of `{name}` has no entry for {leaf.path!r}. Call `init` on the "
                    "same parameters, with the same layout."
                )
            row = {quantity: stored[quantity][leaf.path] for quantity in quantities}
            given = numbers(leaf, row, state.count)
            rows[leaf] = row | {"bound": shaped(leaf, given["bound"], row["norm"])}
            fields = {q: x for q, x in row.items() if leaf.hidden or q not in "uv"} | given
            fields |= {"weight": flat.arrays[leaf.path], "update": steps.arrays[leaf.path]}
            jobs.append(Job(rule(leaf), leaf, fields))
        if free is not None:
            unbound = [leaf for leaf in leaves if leaf.trained and not leaf.constrained]
            jobs += [free(leaf, steps.arrays[leaf.path], state.count) for leaf in unbound]
        results = run_jobs(jobs, ns_dtype, seed=state.count)

        new = steps.arrays | {path: result.pop("update") for path, result in results.items()}
        new |= {leaf.path: jnp.zeros_like(flat.arrays[leaf.path]) for leaf in leaves if leaf.frozen}
        for leaf, row in rows.items():
            row |= {q: x.astype(row[q].dtype) for q, x in results[leaf.path].items()}
        new = {path: x.astype(flat.arrays[path].dtype) for path, x in new.items()}
        if WATCHER in extra:
            rate = None if learning_rate is None else at(learning_rate, state.count)
            passed = {leaf.path: (steps.arrays[leaf.path], new[leaf.path]) for leaf in rows}
            extra[WATCHER](name, rate, passed)
        return steps.replace(new), pack(flat, jnp.asarray(optax.safe_increment(state.count)), rows)

    return Link(init, update)
