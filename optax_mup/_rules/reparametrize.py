"""Reparametrizing: the model sees `radius × unit × W / ‖W‖`, and gradients flow through it."""

from typing import Any, TypeVar, get_args

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._engine import SOLVER_PADDING, Fields, Job, MatrixRule, run_jobs
from optax_mup._linalg import blocks, products, top
from optax_mup._linalg.routes import Route
from optax_mup._rules import norms
from optax_mup._rules.flat import with_offsets
from optax_mup._rules.renormalize import Norm
from optax_mup._spec import DEFAULT_RADIUS, LayoutLike, as_layout, specs_of
from optax_mup._trees import flatten, replace_in_model

Params = TypeVar("Params")


def _to_spectral_norm(route: Route, weight: Array, bound: Array) -> Fields:
    # The derivative of σ₁ is u₁v₁ᵀ, so the search for the vectors need not be differentiated.
    _, u, v = top.measure(route, lax.stop_gradient(weight))
    return {"weight": weight * products.divide(bound, jnp.sum(u * products.exact(weight, v)))}


TO_SPECTRAL_NORM = MatrixRule(_to_spectral_norm, padding=SOLVER_PADDING)


def _to_rms(weight: Array, bound: Array) -> Fields:
    return {"weight": weight * products.divide(bound, blocks.rms(weight))}


def _blocks_within(weight: Array, bound: Array) -> Fields:
    return {"weight": weight * (bound / jnp.maximum(products.length(weight, axis=1), bound))}


def check_radius(name: str, radius: Any) -> None:
    if isinstance(radius, str):
        raise ValueError(
            f"`{name}` needs a number for `radius`, got {radius!r}. Pretrained weights keep their "
            f"norms with `radius='initial'` on the optimizer, and need no `{name}`."
        )
    _checks.positive("radius", radius)


def reparametrize(
    params: Params,
    radius: ArrayLike = DEFAULT_RADIUS,
    *,
    norm: Norm = "spectral",
    layout: LayoutLike = None,
) -> Params:
    """The parameters that the model should see: hidden matrices rescaled to `radius` units.

    Call it inside the loss, since gradients flow through the norm, and again for inference. Other
    roles are clipped in their own norms. It keeps no state, so each call searches for the top
    singular vectors afresh, at about the cost of a Muon step.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> seen = mup.reparametrize({"w": jnp.diag(jnp.array([8.0, 2.0]))}, 2.0)
      >>> print(jnp.diag(seen["w"]).round(2))
      [2.  0.5]
    """
    check_radius("reparametrize", radius)
    _checks.choice("norm", norm, get_args(Norm))
    flat, jobs = flatten(params), []
    specs = specs_of(flat, as_layout(layout))
    weights = with_offsets(flat.arrays, specs)
    for spec in specs:
        if spec.bounded and spec.radius != "initial":
            rms = norm == "rms" and spec.hidden
            hidden = MatrixRule(_to_rms, entrywise=True) if rms else TO_SPECTRAL_NORM
            rule = hidden if spec.hidden else MatrixRule(_blocks_within)
            bound = (radius if spec.radius is None else spec.radius) * norms.unit(spec, rms)
            jobs.append(Job(rule, spec, {"weight": weights[spec.path], "bound": bound}))
    found, seen = run_jobs(jobs), {}
    for spec in (job.spec for job in jobs):
        weight = found[spec.path]["weight"] - spec.offset
        seen[spec.path] = weight.astype(flat.arrays[spec.path].dtype)
    return replace_in_model(params, flat, seen)
