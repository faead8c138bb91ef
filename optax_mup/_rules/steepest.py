"""Gives each parameter's direction its muP size."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._engine.pieces import piece_index
from optax_mup._engine.job import Fields, Job, MatrixRule
from optax_mup._engine.run import run_jobs
from optax_mup._spec.param import Leaf
from optax_mup._spec.resolve import resolve, resolve_at_init
from optax_mup._spec.rules import Layout, LayoutLike, as_layout
from optax_mup._trees import flatten
from optax_mup._linalg import blocks
from optax_mup._linalg.msign import DEFAULT_STEPS, msign
from optax_mup._linalg.routes import Route
from optax_mup._rules.constraint import Link, Selector, every


def _sign_matrix(ns_steps: int, route: Route, update: Array, **_: Array) -> Fields:
    return {"update": msign(route, update, ns_steps)}


def _sign_blocks(update: Array, **_: Array) -> Fields:
    return {"update": blocks.sign(update)}


def steepest_job(leaf: Leaf, direction: Array, rate: Any, ns_steps: int) -> Job:
    """The job that takes `direction` to its sign, `rate` units long."""
    hidden = MatrixRule(_sign_matrix, (ns_steps,), either_way=True, padding=0, scale_free=True)
    lengths = np.array([piece.step for piece in leaf.pieces])[piece_index(leaf)]
    rule = hidden if leaf.hidden else MatrixRule(_sign_blocks)
    return Job(rule, leaf, {"update": direction}, factor=rate * lengths)


def scale_to_units(
    ns_steps: int | None,
    ns_dtype: DTypeLike | None,
    layout: Layout,
    steepest: Selector,
    adam: Selector = lambda _: False,
) -> Link:
    """Takes the sign of the `steepest` leaves, and multiplies the `adam` ones by muP's factor."""
    steps = _checks.count("ns_steps", ns_steps, DEFAULT_STEPS)
    storage = _checks.ns_dtype(ns_dtype)

    def init(params: optax.Params) -> optax.EmptyState:
        resolve_at_init(flatten(params), layout)
        return optax.EmptyState()

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **_: Any
    ) -> tuple[optax.Updates, optax.EmptyState]:
        flat = flatten(updates)
        new, jobs = dict(flat.arrays), []
        for leaf in resolve(flat, layout):
            if leaf.frozen:
                new[leaf.path] = jnp.zeros(leaf.shape, float_or(new[leaf.path].dtype))
            elif leaf.trained and adam(leaf):
                new[leaf.path] *= leaf.adam_factor
            elif leaf.trained and steepest(leaf):
                jobs.append(steepest_job(leaf, new[leaf.path], 1.0, steps))
        signs = run_jobs(jobs, storage)
        new |= {path: found["update"].astype(new[path].dtype) for path, found in signs.items()}
        return flat.replace(new), state

    return Link(init, update)


def float_or(dtype: Any) -> Any:
    """The gradient of an integer leaf has the dtype `float0`, which supports no arithmetic."""
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32


def scale_by_msign(
    *, ns_steps: int | None = None, ns_dtype: DTypeLike | None = None, layout: LayoutLike = None
) -> Link:
    """Replaces each update by the steepest direction in its role's norm, one unit long.

    That is `sqrt(out / in) UVᵀ` for a hidden matrix, and rows, columns or entries of fixed size for
    the other roles. It has no momentum and does not flip the sign.

    Args:
      ns_steps: Newton-Schulz steps. None is 5.
      ns_dtype: the storage type of the iterations, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> grads, link = {"scale": jnp.array([-3.0, 1e-4])}, mup.scale_by_msign()
      >>> print(link.update(grads, link.init(grads))[0]["scale"])
      [-1.  1.]
    """
    return scale_to_units(ns_steps, ns_dtype, as_layout(layout), every)
