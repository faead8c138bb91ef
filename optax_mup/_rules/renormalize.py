"""Renormalising: `W ← (W + ΔW) × radius × unit / ‖W + ΔW‖`."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._engine.job import SOLVER_PADDING, Fields, MatrixRule
from optax_mup._spec.param import DEFAULT_RADIUS, Leaf
from optax_mup._spec.rules import LayoutLike, as_layout
from optax_mup._linalg import blocks, clip, products, top
from optax_mup._linalg.routes import Route
from optax_mup._linalg.top import Estimator
from optax_mup._rules.constraint import Link, constraint, radius_bound
from optax_mup._rules.post_clip import clip_blocks
from optax_mup._rules.states import HiddenRmsState, SpectralState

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


def _retract_rms(weight: Array, update: Array, bound: Array, **_: Array) -> Fields:
    return _land(weight, update, blocks.rms(weight + update), bound)


def renormalize(
    radius: Radius = DEFAULT_RADIUS,
    *,
    norm: Norm = "spectral",
    estimator: Estimator = "krylov",
    ns_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Link:
    """Rescales each hidden matrix to `radius` units after its step, and clips the other roles.

    It goes last in a chain, after `optax.scale_by_learning_rate`, and needs `params`.

    Args:
      radius: the norm in units, or "initial" for each parameter's norm at `init`.
      norm: "spectral" or "rms", for hidden matrices. Other roles are clipped in their own norms.
      estimator: "krylov" or "power", the warm-started search for the top singular vectors.
      ns_dtype: the storage type of that search, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.
    """
    _checks.radius(radius)
    _checks.choice("norm", norm, get_args(Norm))
    _checks.choice("estimator", estimator, get_args(Estimator))
    rms = norm == "rms"
    spectral = MatrixRule(retract, (estimator,), padding=SOLVER_PADDING)
    hidden = MatrixRule(_retract_rms, entrywise=True) if rms else spectral

    def numbers(leaf: Leaf, state: Fields, _: Array) -> dict[str, Any]:
        return {"bound": radius_bound(radius, leaf, state, rms and leaf.hidden)}

    return constraint(
        "renormalize",
        HiddenRmsState if rms else SpectralState,
        as_layout(layout),
        lambda leaf: hidden if leaf.hidden else MatrixRule(clip_blocks),
        numbers,
        ns_dtype=_checks.ns_dtype(ns_dtype),
    )
