"""The best bounded optimizer that we know, and how its settings follow the size of a run.

docs/results.md has the runs behind every constant here.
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
    Transformation,
    at,
    chain,
    none,
    not_hidden,
    on_trees,
    with_specs,
)
from optax_mup._rules.guard import guarded
from optax_mup._rules.ledger import ledger_clip
from optax_mup._rules.logit_ceiling import MaxLogit, under_ceiling
from optax_mup._rules.pre_decay import check_decay
from optax_mup._rules.stacking import with_stacks
from optax_mup._rules.steepest import scale_to_units
from optax_mup._rules.weight_decay import decay_factors
from optax_mup._rules.whitening import longest_step, whiten
from optax_mup._spec import LayoutLike, ParamSpec, as_layout

# The best peak rate goes as these powers of a run's sizes.
_EXPONENTS = {"steps": -0.4, "batch_size": 0.1}
# The default peak rate is this at so many steps, and never above the cap.
_RATE, _RATE_STEPS, _RATE_CAP = 0.026, 1000, 0.08
_WARMUP = 0.02
# The share of the peak to which the rate returns if the run outlasts its `steps`.
_OVERTIME = 0.1
_RADIUS = 4.0
_ADAM_B1, _ADAM_B2 = 0.7, 0.95


def _in_own_units(spec: ParamSpec) -> ParamSpec:
    """With the units of the column "recipe" of `describe`."""
    # A radius from a `Rule` is in the plain units, so it is divided to leave that bound as it is.
    radius = spec.radius / spec.recipe_factor if isinstance(spec.radius, float) else spec.radius
    return dataclasses.replace(spec, scale=spec.scale * spec.recipe_factor, radius=radius)


def decayed(spec: ParamSpec) -> bool:
    return spec.hidden or spec.decay_multiplier is not None


def _default_rate(steps: int) -> float:
    return min(_RATE * (steps / _RATE_STEPS) ** _EXPONENTS["steps"], _RATE_CAP)


def rise_and_fall(steps: int, peak: Any) -> optax.Schedule:
    def rate(count: Any) -> Array:
        rise, fall = (count + 1) / (_WARMUP * steps), (steps - count) / ((1 - _WARMUP) * steps)
        # It comes back as slowly as it fell, so that a few steps too many hardly move the weights.
        overtime = jnp.minimum((count + 1 - steps) / steps, _OVERTIME)
        return peak * jnp.where(count < steps, jnp.clip(jnp.minimum(rise, fall), 0, 1), overtime)

    return rate


def recipe(
    steps: int,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    radius: Radius = None,
    weight_decay: optax.ScalarOrSchedule = 0.05,
    momentum: optax.ScalarOrSchedule = 0.9,
    max_logit: MaxLogit | None = "auto",
    max_grad_norm: ArrayLike | None = 1.0,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """The best bounded optimizer that we know, with its schedule. It needs no tuning to start.

    Hidden matrices take `scale_by_whitened_msign` and weight decay, the other roles take muP Adam,
    and everything is kept within its bound. Start from `mup.initialize(..., radius=1.0)`. After
    `steps` updates the params are the ones to keep. If more follow, the rate climbs back to a tenth
    of its peak and stays there.

    A gradient whose global norm is not finite in float32 is skipped: the update is zero, and the
    state and the schedule stay as they were. `scalar_diagnostics` counts those as `skipped_steps`.

    Some steps, and their bounds, are larger than the layout's unit: 1.5 times for embeddings, 3 for
    gains, and up to 2 each for a matrix with more inputs than outputs and for the end of a residual
    branch in a deep model. `describe` shows these units in its column "recipe". The other arguments
    are those of `muon`, but `ns_steps` is 3.

    Args:
      steps: the number of updates in the whole run.
      learning_rate: the peak of a rise over 2% of the steps and a straight fall to 0. None is
        `0.026 (steps / 1000)^-0.4`, and at most 0.08. A schedule replaces all of that. Under
        `optax.inject_hyperparams`, which turns a schedule into a number, name it in `static_args`.
      radius: the bound in units, a schedule, or "initial" for each parameter's norm at `init`.
        None is 4, or that norm where it is larger.
      weight_decay: of hidden matrices, and of any parameter whose rule has a `decay_multiplier`.
      max_grad_norm: gradients are first clipped to this global norm. None leaves them alone.

    Example:
      >>> import jax, jax.numpy as jnp, optax, optax_mup as mup
      >>> params = mup.initialize(jax.random.key(0), {"kernel": jnp.zeros((8, 8))}, radius=1.0)
      >>> tx = mup.recipe(1000)
      >>> updates, state = tx.update(params, tx.init(params), params)
      >>> print(f"{mup.norm_report(optax.apply_updates(params, updates), state).worst:.2f}")
      0.25
    """
    steps = _checks.count("steps", steps)
    peak = _default_rate(steps) if learning_rate is None else learning_rate
    check_decay(peak, weight_decay)
    rate = peak if callable(peak) else rise_and_fall(steps, peak)

    def longest(spec: ParamSpec, count: Array, norm: Array) -> Array:
        decay = jnp.abs(at(weight_decay, count)) * decay_factors(spec, of_norms=True)
        return jnp.abs(at(rate, count)) * (longest_step(spec) + decay * norm)

    layout = as_layout(layout)
    ceiling = None if max_logit is None else under_ceiling(max_logit, layout)
    rules = chain(
        averages(momentum, True, _ADAM_B1, _ADAM_B2, mu_dtype, not_hidden),
        whiten(ns_steps, ns_dtype),
        # `whiten` has sized the matrices' steps. This sizes those of Adam.
        scale_to_units(None, None, none, adam=not_hidden),
        *descend(rate, weight_decay, None, decayed, alone=False),
        ledger_clip(radius, _RADIUS, longest, _checks.ns_dtype(ns_dtype), ceiling),
    )
    rules = with_stacks(guarded(max_grad_norm, rules))
    return on_trees(with_specs(_in_own_units, rules), layout)


def _pair(name: str, given: Any) -> tuple[int, int]:
    if not (isinstance(given, Sequence) and len(given) == 2):
        raise TypeError(f"`{name}` must be a pair: the small run's and the large's. Got {given!r}.")
    return _checks.count(name, given[0]), _checks.count(name, given[1])


def transfer(
    learning_rate: float | None,
    *,
    steps: Sequence[int],
    batch_size: Sequence[int] = (1, 1),
) -> dict[str, Any]:
    """Carries the settings of a tuned small run to a large one, as arguments for `recipe`.

    Each size is a pair: the small run's, then the large run's. The rate follows a power of each,
    fitted on small language models. Width and depth change nothing, as long as each model has its
    own layout from `infer_layout`. The other settings stay as they are.

    Args:
      learning_rate: the small run's best peak rate. None is the recipe's default for its steps.
      steps: the numbers of updates.
      batch_size: in tokens or examples, counted alike for both.

    Example:
      >>> import optax_mup as mup
      >>> large = mup.transfer(0.04, steps=(500, 16_000), batch_size=(1024, 32_768))
      >>> print(large["steps"], f"{large['learning_rate']:.3f}")
      16000 0.014
      >>> tx = mup.recipe(**large)
    """
    given = {"steps": steps, "batch_size": batch_size}
    sizes = {name: _pair(name, pair) for name, pair in given.items()}
    rate = _default_rate(sizes["steps"][0]) if learning_rate is None else learning_rate
    _checks.positive("learning_rate", rate)
    for name, (small, large) in sizes.items():
        rate *= (large / small) ** _EXPONENTS[name]
    return {"steps": sizes["steps"][1], "learning_rate": rate}
