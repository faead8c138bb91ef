"""The best bounded optimizer that we know, and how its settings follow the size of a run.

docs/fewer-steps.md has the runs behind every constant here.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._optimizers import averages, descend
from optax_mup._rules.flat import (
    FlatTransformation,
    Transformation,
    chain,
    from_optax,
    none,
    not_hidden,
    on_trees,
    with_specs,
    zero_frozen,
)
from optax_mup._rules.post_clip import post_clip
from optax_mup._rules.pre_decay import check_decay
from optax_mup._rules.shrinking import Shrinking
from optax_mup._rules.steepest import scale_to_units
from optax_mup._rules.whitening import whiten
from optax_mup._spec import LayoutLike, ParamSpec, as_layout

# The best peak rate goes as these powers of a run's sizes.
_EXPONENTS = {"steps": -0.5, "batch_size": 0.25, "layers": 0.0}
# The default peak rate is this at so many steps, and never above the cap.
_RATE, _RATE_STEPS, _RATE_CAP = 0.026, 1000, 0.08
_WARMUP = 0.02
_ADAM = {"adam_b1": 0.7, "adam_b2": 0.95}
_SCALES = {"embedding": 1.5, "gain": 3.0}
_MOST_FOR_MANY_INPUTS = 2.0


def _rescaled(spec: ParamSpec) -> ParamSpec:
    """With the recipe's own factor on the step and the bound."""
    factor = _SCALES.get(spec.role, 1.0)
    if spec.hidden and spec.trained and spec.step_scaling == "mup":
        # A step's rank is at most its outputs, so it reaches only a part of a longer input side.
        aspect = sum(spec.in_sizes) / sum(spec.out_sizes)
        factor = min(max(aspect, 1.0) ** 0.5, _MOST_FOR_MANY_INPUTS)
    # A rule's radius stays in the units that `describe` shows.
    radius = spec.radius / factor if isinstance(spec.radius, float) else spec.radius
    return dataclasses.replace(spec, scale=spec.scale * factor, radius=radius)


def _decayed(spec: ParamSpec) -> bool:
    return spec.hidden or spec.decay_multiplier is not None


def _clip_gradients(most: ArrayLike | None) -> FlatTransformation:
    if most is None:
        return from_optax(optax.identity())
    _checks.positive("max_grad_norm", most)
    clip = from_optax(optax.clip_by_global_norm(most))
    return clip._replace(
        update=lambda grads, state, model: clip.update(zero_frozen(grads, model), state, model)
    )


def _default_rate(steps: int) -> float:
    return min(_RATE * (steps / _RATE_STEPS) ** _EXPONENTS["steps"], _RATE_CAP)


def _schedule(steps: int, peak: Any) -> optax.Schedule:
    def rate(count: Any) -> Array:
        rise, fall = (count + 1) / (_WARMUP * steps), (steps - count) / ((1 - _WARMUP) * steps)
        return peak * jnp.clip(jnp.minimum(rise, fall), 0, 1)

    return rate


def recipe(
    steps: int,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    radius: Radius = 4.0,
    weight_decay: optax.ScalarOrSchedule = 0.05,
    momentum: optax.ScalarOrSchedule = 0.9,
    max_grad_norm: ArrayLike | None = 1.0,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """DOC"""
    steps = _checks.count("steps", steps)
    peak = _default_rate(steps) if learning_rate is None else learning_rate
    check_decay(peak, weight_decay)
    rate = peak if callable(peak) else _schedule(steps, peak)
    given = {"momentum": momentum, "nesterov": True, "mu_dtype": mu_dtype, **_ADAM}
    rules = chain(
        _clip_gradients(max_grad_norm),
        averages(given, not_hidden),
        whiten(ns_steps, ns_dtype),
        scale_to_units(None, None, none, adam=not_hidden),
        *descend(rate, weight_decay, None, _decayed, alone=False),
        post_clip(radius, Shrinking(ns_dtype=_checks.ns_dtype(ns_dtype))),
    )
    return on_trees(with_specs(_rescaled, rules), as_layout(layout))


def _pair(name: str, given: Any) -> tuple[int, int]:
    if not (isinstance(given, Sequence) and len(given) == 2):
        raise TypeError(f"`{name}` must be a pair: the small run's and the large's. Got {given!r}.")
    return _checks.count(name, given[0]), _checks.count(name, given[1])


def transfer(
    learning_rate: float | None,
    *,
    steps: Sequence[int],
    batch_size: Sequence[int] = (1, 1),
    layers: Sequence[int] = (1, 1),
) -> dict[str, Any]:
    """DOC2"""
    given = {"steps": steps, "batch_size": batch_size, "layers": layers}
    sizes = {name: _pair(name, pair) for name, pair in given.items()}
    rate = _default_rate(sizes["steps"][0]) if learning_rate is None else learning_rate
    _checks.positive("learning_rate", rate)
    for name, (small, large) in sizes.items():
        rate *= (large / small) ** _EXPONENTS[name]
    return {"steps": sizes["steps"][1], "learning_rate": rate}
