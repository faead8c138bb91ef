"""Pre decay: `W ← mclip(W; (1 − ηλ)‖W‖₂) + ΔW`."""

from numbers import Real
from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._engine import Fields, layer_factors, per_piece
from optax_mup._linalg import blocks, clip, products, shrink
from optax_mup._linalg.routes import Route
from optax_mup._linalg.top import Estimator
from optax_mup._rules import norms, shrinking
from optax_mup._rules.constraint import Constraint, radius_bound
from optax_mup._rules.flat import (
    FlatTransformation,
    Selector,
    Transformation,
    at,
    every,
    none,
    on_trees,
)
from optax_mup._rules.shrinking import Method, Shrinking
from optax_mup._spec import DEFAULT_RADIUS, LayoutLike, ParamSpec, as_layout


def _decayed(update: Array, found: Fields, bound: Array, least_bound: Array, **_: Array) -> Fields:
    """The result. Its bound follows the norm down, as far as `least_bound`.

    That holds since, from any step on, no norm passes the larger of its value then and `step / λ`.
    """
    return found | {
        "update": update,
        "bound": jnp.fmax(least_bound, jnp.fmin(bound, found["norm"])),
    }


def _cut(sigma: Array, fraction: Array, bound: Array, **rest: Array) -> Array:
    """The share of the norm to remove, which is `fraction` unless the weights are of a half type.

    At the bound a decay only just balances the step, so their rounding errors would add up. There
    it also removes any excess over the bound, up to the size of one rounding.
    """
    if "precision" not in rest:
        return fraction
    excess = jnp.minimum(clip.excess(sigma, bound), rest["precision"])
    return fraction + (1 - fraction) * jnp.where(bound > 0, excess, 0)


def _decay_matrix(
    how: Shrinking,
    route: Route,
    weight: Array,
    update: Array,
    v: Array,
    seed: Array,
    **rest: Array,
) -> Fields:
    options = (how.warm(v), seed, how.method, how.estimator, how.ns_steps)
    removed, top = shrink.shrink(route, weight, lambda sigma: _cut(sigma, **rest), *options)
    return _decayed(update - removed, how.found(top), **rest)


def _decay_blocks(weight: Array, update: Array, **rest: Array) -> Fields:
    # In a half type, blocks whose lengths differ only by rounding count as equal. Otherwise only
    # the longest would decay, and the rest would wait until its rounding had gone down.
    norm, tie = blocks.norm(weight), 2 * rest.get("precision", 0.0) / weight.shape[1] ** 0.5
    removed = blocks.top_fraction(weight, _cut(norm, **rest), tie)
    return _decayed(update - removed, {"norm": norm}, **rest)


def _decay_rms(weight: Array, update: Array, fraction: Array, **rest: Array) -> Fields:
    return _decayed(update - fraction * weight, {"norm": blocks.rms(weight)}, **rest)


def check_decay(learning_rate: optax.ScalarOrSchedule, weight_decay: Any) -> None:
    rate = _checks.rate("learning_rate", learning_rate)
    decay = _checks.rate("weight_decay", weight_decay)
    if rate is not None and decay is not None and rate * decay >= 1:
        raise ValueError(
            f"`learning_rate` × `weight_decay` is {rate:g} × {decay:g} = {rate * decay:g}, which "
            "would erase the weights at every step. Lower either one (the radius is "
            "1 / `weight_decay`) until the product is below 1."
        )


def pre_decay(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule | Literal["initial"] | None,
    how: Shrinking,
    applies: Selector = every,
) -> FlatTransformation:
    """With "initial", each parameter decays at the rate that makes its first norm the bound.

    With None only those do that start above the default radius.
    """
    known = 1 / DEFAULT_RADIUS if weight_decay is None else weight_decay
    check_decay(learning_rate, 0.0 if isinstance(known, str) else known)

    def numbers(spec: ParamSpec, row: Fields, count: Array) -> dict[str, Any]:
        dtype = row["norm"].dtype
        # The step at learning rate 1, in the norm that is bounded.
        growth = per_piece(spec, "step") / per_piece(spec, "unit") * norms.unit(spec, how.rms)
        growth = jnp.asarray(growth / spec.lr_multiplier, dtype)
        if isinstance(spec.radius, float):
            fastest = spec.lr_multiplier * max(spec.layer_multipliers, default=1)
            check_decay(learning_rate, fastest / spec.radius)
            decay = jnp.asarray(1 / spec.radius, dtype)
        elif spec.radius == "initial" or isinstance(weight_decay, str):
            decay = growth / radius_bound("initial", spec, row, how.rms)
        elif weight_decay is None:
            first = jnp.maximum(row["norm"], DEFAULT_RADIUS * growth)
            decay = growth / row.get("bound", first)
        else:
            decay = jnp.asarray(at(weight_decay, count), dtype)
        # Step and decay balance at the norm `growth / decay`. With no decay, 0 stands for no bound.
        earlier = row.get("bound", 0)
        earlier = jnp.where(earlier == 0, row["norm"], earlier)
        balance = products.divide(growth, decay)
        bound = jnp.where(decay == 0, 0, jnp.maximum(earlier, balance))
        # A fixed decay promises max(‖W₀‖, step / λ) for good. One that may rise lets the bound
        # follow the norm down, or else the first step of a warm-up would set it.
        least = bound if isinstance(weight_decay, Real | str | None) else balance
        rate = jnp.asarray(at(learning_rate, count), dtype) * spec.lr_multiplier
        rate *= layer_factors(spec, of_norms=True)
        return {"bound": bound, "least_bound": least, "fraction": jnp.clip(rate * decay, 0, 1)}

    return Constraint(
        "spectral_pre_decay",
        how.state_type,
        how.rule(_decay_matrix, _decay_blocks, _decay_rms),
        numbers,
        applies=applies,
        k=how.k,
        ns_dtype=how.ns_dtype,
        rate=learning_rate,
        watches=none,  # It measures the weights that arrive in any case.
    ).transformation()


def spectral_pre_decay(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    *,
    method: Method = "matmul",
    k: int | None = None,
    estimator: Estimator = "krylov",
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Lowers each parameter's largest singular values by the fraction `ηλ`, before its step.

    With steps of at most `η` units, as from `scale_by_msign`, no norm passes `1 / λ` units or its
    initial value, whichever is larger. Ordinary weight decay promises the same, but shrinks the
    whole spectrum. Unlike Optax's decay, this goes last, after `optax.scale_by_learning_rate`.

    Args:
      learning_rate: η, the same number or schedule that scales the step.
      weight_decay: λ, a number or schedule. `ηλ` must be below 1.
      method: "matmul" and "svd" keep the bound. "rms" is ordinary weight decay. "top_k",
        "top_1_repeated" and "two_msign" promise nothing.
      k: how many singular values the top-k forms decay. None is 1.
      estimator: "krylov" or "power", the warm-started search for the top singular vectors.
      ns_steps: Newton-Schulz steps of "two_msign". None is 5.
      ns_dtype: the storage type of the iterations, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> params, tx = {"w": jnp.diag(jnp.array([2.0, 1.0]))}, mup.spectral_pre_decay(0.1, 0.5)
      >>> updates, _ = tx.update({"w": jnp.zeros((2, 2))}, tx.init(params), params)
      >>> print(jnp.diag(params["w"] + updates["w"]).round(2))
      [1.9 1. ]
    """
    _checks.rate("weight_decay", weight_decay)
    how = shrinking.checked(method, k, estimator, ns_steps, ns_dtype)
    return on_trees(pre_decay(learning_rate, weight_decay, how), as_layout(layout), by_params=True)
