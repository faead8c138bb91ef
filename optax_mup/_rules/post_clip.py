"""Post clip: `W ← mclip(W + ΔW; radius × unit)`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._engine import Fields, MatrixRule
from optax_mup._linalg import blocks, clip
from optax_mup._linalg.routes import Route
from optax_mup._linalg.top import Estimator
from optax_mup._rules import shrinking
from optax_mup._rules.arrival import reported_norm
from optax_mup._rules.constraint import Constraint, radius_bound
from optax_mup._rules.flat import FlatTransformation, Selector, Transformation, at, every, on_trees
from optax_mup._rules.shrinking import Method, Shrinking
from optax_mup._spec import LayoutLike, ParamSpec, as_layout

NAME = "spectral_post_clip"


def _clip_matrix(
    how: Shrinking,
    route: Route,
    weight: Array,
    update: Array,
    bound: Array,
    v: Array,
    seed: Array,
    **_: Array,
) -> Fields:
    options = (how.warm(v), seed, how.method, how.estimator, how.ns_steps)
    update, top = clip.clip_step(route, weight, update, bound, *options)
    found = how.found(top)
    return found | {"update": update, "norm": jnp.minimum(found["norm"], bound)}


def clip_blocks(
    weight: Array, update: Array, bound: Array, last_bound: Array, **_: Array
) -> Fields:
    moved = weight + update
    norm = reported_norm(jnp.minimum(blocks.norm(moved), bound), blocks.norm(weight), last_bound)
    return {"update": update - blocks.above(moved, bound), "norm": norm}


def _clip_rms(weight: Array, update: Array, bound: Array, last_bound: Array, **_: Array) -> Fields:
    moved = weight + update
    norm = blocks.rms(moved)
    update -= clip.excess(norm, bound) * moved
    return {
        "update": update,
        "norm": reported_norm(jnp.minimum(norm, bound), blocks.rms(weight), last_bound),
    }


def clip_rule(how: Shrinking) -> Callable[[ParamSpec], MatrixRule]:
    return how.rule(_clip_matrix, clip_blocks, _clip_rms)


def post_clip(radius: Radius, how: Shrinking, applies: Selector = every) -> FlatTransformation:
    _checks.radius(radius)

    def bound(spec: ParamSpec, row: Fields, count: Array) -> Any:
        return radius_bound(at(radius, count), spec, row, how.rms)

    return clip_at(bound, how, applies)


def clip_at(
    bound: Callable[[ParamSpec, Fields, Array], Any], how: Shrinking, applies: Selector = every
) -> FlatTransformation:
    """`bound` gives a leaf's absolute bound, from its row of the state and the step count."""
    return Constraint(
        NAME,
        how.state_type,
        clip_rule(how),
        lambda spec, row, count: {"bound": bound(spec, row, count)},
        applies=applies,
        k=how.k,
        ns_dtype=how.ns_dtype,
        keeps_bound=how.method in ("matmul", "svd"),
    ).transformation()


def spectral_post_clip(
    radius: Radius = None,
    *,
    method: Method = "matmul",
    k: int | None = None,
    estimator: Estimator = "krylov",
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Clips each parameter's singular values at `radius` units, after its step.

    It goes last in a chain, after `optax.scale_by_learning_rate`, and needs `params`. A step that
    stays inside the bound passes unchanged.

    Args:
      radius: the bound in units, a schedule, or "initial" for each parameter's norm at `init`.
        None is 2, or that norm where it is larger.
      method: "matmul" and "svd" keep the bound. "rms" keeps it in the RMS norm only. "top_k",
        "top_1_repeated" and "two_msign" promise nothing: a Muon step raises every singular value
        at once, and the two-msign identity is only as exact as its msigns.
      k: how many singular values the top-k forms clip. None is 1.
      estimator: "krylov" or "power", the warm-started search for the top singular vectors.
      ns_steps: Newton-Schulz steps of "two_msign". None is 5.
      ns_dtype: the storage type of the iterations, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> params, tx = {"w": jnp.eye(2)}, mup.spectral_post_clip(2.0)
      >>> step = {"w": jnp.diag(jnp.array([4.0, 0.5]))}
      >>> updates, _ = tx.update(step, tx.init(params), params)
      >>> print(jnp.diag(params["w"] + updates["w"]).round(2))
      [2.  1.5]
    """
    how = shrinking.checked(method, k, estimator, ns_steps, ns_dtype)
    return on_trees(post_clip(radius, how), as_layout(layout), by_params=True)
