"""Renormalising: `W ← (W + ΔW) × radius × unit / ‖W + ΔW‖`."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._engine import SOLVER_PADDING, Fields, MatrixRule
from optax_mup._linalg import blocks, clip, products, top
from optax_mup._linalg.routes import Route
from optax_mup._linalg.top import Estimator
from optax_mup._rules.constraint import constraint, radius_bound
from optax_mup._rules.flat import FlatTransformation, Transformation, at, on_trees
from optax_mup._rules.post_clip import clip_blocks
from optax_mup._rules.states import HiddenRmsState, SpectralState
from optax_mup._spec import DEFAULT_RADIUS, LayoutLike, ParamSpec, as_layout

Norm = Literal["spectral", "rms"]


def _land(weight: Array, update: Array, norm: Array, bound: Array) -> Fields:
    """The update that takes `weight + update`, whose norm is `norm`, to the bound."""
    growth = products.divide(bound - norm, norm)
    # Chasing the rounding error of the norm would move weights that are not being trained.
    growth = jnp.where(jnp.abs(growth) <= clip.noise_floor(norm), 0, growth)
    return {"update": update + growth * (weight + update), "norm": jnp.sign(norm) * bound}


def retract(
    estimator: Estimator,
    route: Route,
    weight: Array,
    update: Array,
    bound: Array,
    v: Array,
    seed: Array,
    **_: Array,
) -> Fields:
    sigma, u, v = top.top_triplet(route, weight + update, v, seed, estimator)
    return _land(weight, update, sigma, bound) | {"u": u, "v": v}


def retract_rms(weight: Array, update: Array, bound: Array, **_: Array) -> Fields:
    return _land(weight, update, blocks.rms(weight + update), bound)


def rescale(
    radius: Radius, norm: Norm, estimator: Estimator = "krylov", ns_dtype: DTypeLike | None = None
) -> FlatTransformation:
    _checks.radius(radius)
    _checks.choice("norm", norm, get_args(Norm))
    _checks.choice("estimator", estimator, get_args(Estimator))
    rms = norm == "rms"
    spectral = MatrixRule(retract, (estimator,), padding=SOLVER_PADDING)
    hidden = MatrixRule(retract_rms, entrywise=True) if rms else spectral

    def numbers(spec: ParamSpec, state: Fields, count: Array) -> dict[str, Any]:
        return {"bound": radius_bound(at(radius, count), spec, state, rms and spec.hidden)}

    def rule(spec: ParamSpec) -> MatrixRule:
        return hidden if spec.hidden else MatrixRule(clip_blocks)

    state = HiddenRmsState if rms else SpectralState
    storage = _checks.ns_dtype(ns_dtype)
    return constraint("renormalize", state, rule, numbers, ns_dtype=storage, fixes_norm=True)


def renormalize(
    radius: Radius = DEFAULT_RADIUS,
    *,
    norm: Norm = "spectral",
    estimator: Estimator = "krylov",
    ns_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Rescales each hidden matrix to `radius` units after its step, and clips the other roles.

    It goes last in a chain, after `optax.scale_by_learning_rate`, and needs `params`.

    Args:
      radius: the norm in units, a schedule, or "initial" for each parameter's norm at `init`.
      norm: "spectral" or "rms", for hidden matrices. Other roles are clipped in their own norms.
      estimator: "krylov" or "power", the warm-started search for the top singular vectors.
      ns_dtype: the storage type of that search, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.
    """
    rule = rescale(radius, norm, estimator, ns_dtype)
    return on_trees(rule, as_layout(layout), by_params=True)
