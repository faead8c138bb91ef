"""Gives each parameter's direction its muP size."""

from typing import Any

import optax
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._engine import Fields, Job, MatrixRule, adam_factors, run_jobs, step_factors
from optax_mup._linalg import blocks
from optax_mup._linalg.msign import DEFAULT_STEPS, msign
from optax_mup._linalg.routes import Route
from optax_mup._rules.flat import (
    FlatTransformation,
    Model,
    Selector,
    Transformation,
    every,
    none,
    on_trees,
    zero_frozen,
)
from optax_mup._rules.idle import has_gradient
from optax_mup._spec import LayoutLike, ParamSpec, as_layout
from optax_mup._trees import Arrays


def _sign_matrix(ns_steps: int, route: Route, update: Array, **_: Array) -> Fields:
    return {"update": msign(route, update, ns_steps)}


def _sign_blocks(update: Array, **_: Array) -> Fields:
    return {"update": blocks.sign(update)}


def steepest_job(spec: ParamSpec, direction: Array, rate: Any, ns_steps: int) -> Job:
    """The job that takes `direction` to its sign, `rate` units long."""
    hidden = MatrixRule(_sign_matrix, (ns_steps,), either_way=True, padding=0, scale_free=True)
    rule = hidden if spec.hidden else MatrixRule(_sign_blocks)
    return Job(rule, spec, {"update": direction}, factor=rate * step_factors(spec))


def scale_to_units(
    ns_steps: int | None, ns_dtype: DTypeLike | None, steepest: Selector, adam: Selector
) -> FlatTransformation:
    """Takes the sign of the `steepest` leaves, and multiplies the `adam` ones by muP's factor."""
    steps, storage = _checks.count("ns_steps", ns_steps, DEFAULT_STEPS), _checks.ns_dtype(ns_dtype)

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        new, jobs = zero_frozen(updates, model), []
        for spec in model.specs:
            if spec.trained and adam(spec):
                new[spec.path] = new[spec.path] * adam_factors(spec)
            elif spec.trained and steepest(spec):
                jobs.append(steepest_job(spec, new[spec.path], has_gradient(spec, model), steps))
        signs = run_jobs(jobs, storage)
        return new | {p: sign["update"].astype(new[p].dtype) for p, sign in signs.items()}, state

    return FlatTransformation(lambda _: optax.EmptyState(), update)


def scale_by_msign(
    *, ns_steps: int | None = None, ns_dtype: DTypeLike | None = None, layout: LayoutLike = None
) -> Transformation:
    """Replaces each update by the steepest direction in its role's norm, one unit long.

    That is `sqrt(out / in) UVᵀ` for a hidden matrix, and rows, columns or entries of fixed size for
    the other roles. It has no momentum and does not flip the sign.

    Args:
      ns_steps: Newton-Schulz steps. None is 5.
      ns_dtype: the storage type of the iterations, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> grads, tx = {"scale": jnp.array([-3.0, 1e-4])}, mup.scale_by_msign()
      >>> print(tx.update(grads, tx.init(grads))[0]["scale"])
      [-1.  1.]
    """
    return on_trees(scale_to_units(ns_steps, ns_dtype, every, none), as_layout(layout))
