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
from optax_mup._rules.arrival import reported_norm
from optax_mup._rules.constraint import Constraint, is_given, radius_bound
from optax_mup._rules.flat import FlatTransformation, Selector, Transformation, at, on_trees
from optax_mup._rules.post_clip import clip_blocks
from optax_mup._rules.states import HiddenRmsState, SpectralState
from optax_mup._spec import LayoutLike, ParamSpec, as_layout

Norm = Literal["spectral", "rms"]

# Two measurements of one matrix agree to this share of its norm, on any route.
_MEASURED_TO = 1e-4


def sphere_numbers(radius: Radius, spec: ParamSpec, row: Fields, rms: bool) -> dict[str, Any]:
    """The `bound`, and the `gap`: how far below it the last step ended, as a share of it.

    A matrix with a gap takes plain steps. A given radius allows none, so it lands there at once.
    """
    bound = radius_bound(radius, spec, row, rms)
    return {"bound": bound, "gap": 0.0 if is_given(radius, spec) else 1 - row["norm"] / bound}


def given_a_radius(radius: Radius) -> Selector:
    """Selects the hidden matrices whose radius the user has named."""
    return lambda spec: spec.hidden and is_given(radius, spec)


def is_growing(gap: Array, precision: Any = 0.0, **_: Array) -> Array:
    """Whether a matrix has yet to reach the sphere. Once it has, its stored norm is the bound."""
    return gap > _MEASURED_TO + precision / 4


def _land(
    weight: Array, update: Array, moved: Array, bound: Array, precision: Any = 0.0, **rest: Array
) -> Fields:
    """The update that takes `weight + update`, whose norm is `moved`, to the bound."""
    short = is_growing(precision=precision, **rest) & (moved < bound)
    growth = products.divide(bound - moved, moved)
    # Chasing the rounding error of the norm would move weights that are not being trained.
    noise = jnp.abs(growth) <= clip.noise_floor(moved) + precision / 4
    update += jnp.where(short | noise, 0, growth) * (weight + update)
    return {"update": update, "norm": jnp.where(short, moved, jnp.sign(moved) * bound)}


def retract(
    estimator: Estimator,
    route: Route,
    weight: Array,
    update: Array,
    v: Array,
    seed: Array,
    **rest: Array,
) -> Fields:
    sigma, u, v = top.top_triplet(route, weight + update, v, seed, estimator)
    return _land(weight, update, sigma, **rest) | {"u": u, "v": v}


def retract_rms(weight: Array, update: Array, **rest: Array) -> Fields:
    landed = _land(weight, update, blocks.rms(weight + update), **rest)
    return landed | {"norm": reported_norm(landed["norm"], blocks.rms(weight), rest["last_bound"])}


def rescale(
    radius: Radius, norm: Norm, estimator: Estimator = "krylov", ns_dtype: DTypeLike | None = None
) -> FlatTransformation:
    _checks.radius(radius)
    _checks.choice("norm", norm, get_args(Norm))
    _checks.choice("estimator", estimator, get_args(Estimator))
    rms = norm == "rms"
    spectral = MatrixRule(retract, (estimator,), padding=SOLVER_PADDING)
    hidden = MatrixRule(retract_rms, entrywise=True) if rms else spectral

    def numbers(spec: ParamSpec, row: Fields, count: Array) -> dict[str, Any]:
        return sphere_numbers(at(radius, count), spec, row, rms and spec.hidden)

    def rule(spec: ParamSpec) -> MatrixRule:
        return hidden if spec.hidden else MatrixRule(clip_blocks)

    return Constraint(
        "renormalize",
        HiddenRmsState if rms else SpectralState,
        rule,
        numbers,
        ns_dtype=_checks.ns_dtype(ns_dtype),
        scales_up=given_a_radius(radius),
    ).transformation()


def renormalize(
    radius: Radius = None,
    *,
    norm: Norm = "spectral",
    estimator: Estimator = "krylov",
    ns_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Rescales each hidden matrix to `radius` units after its step, and clips the other roles.

    It goes last in a chain, after `optax.scale_by_learning_rate`, and needs `params`.

    Args:
      radius: as for `spectral_sphere_retract`.
      norm: "spectral" or "rms", for hidden matrices. Other roles are clipped in their own norms.
      estimator: "krylov" or "power", the warm-started search for the top singular vectors.
      ns_dtype: the storage type of that search, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.
    """
    rule = rescale(radius, norm, estimator, ns_dtype)
    return on_trees(rule, as_layout(layout), by_params=True)
