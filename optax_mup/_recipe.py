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
    FlatTransformation,
    Model,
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
from optax_mup._trees import Arrays

# The best peak rate, and the best decay with it, go as these powers of a run's sizes.
_EXPONENTS = {"steps": -0.4, "batch_size": 0.3}
# The default peak rate is this at so many steps and tokens in a batch, and never above the cap.
_RATE, _RATE_STEPS, _RATE_TOKENS, _RATE_CAP = 0.026, 1000, 1024, 0.08
# Past some size a batch's gradient is as good as exact, and the best rate stops rising.
_MOST_FOR_BATCH = 2.0
_DECAY_OVER_RATE = 3.0
_WARMUP = 0.02
# A plateau raises the mean rate, and the best peak falls as this power of that rise.
_PLATEAU_EXPONENT = -0.75
# The share of the peak to which the rate returns if the run outlasts its `steps`.
_OVERTIME = 0.1
# The default bounds, in the recipe's units. Adam drives the rows of rare tokens far out, which
# gains nothing and spoils a table that is quantised.
_RADIUS, _EMBEDDING_RADIUS = 4.0, 2.0
# The first weights leave room to grow. A random head is noise that Adam is slow to unlearn, so it
# starts nearly at 0. At 0 itself, no other layer would have a gradient.
_FIRST_RADIUS, _FIRST_HEAD_SHARE = 1.0, 0.1
# A gain starts at 1, and steps 3 times as far as the rate. Past this rate, or the default one if
# that is higher, its steps are mostly noise.
_MOST_FOR_GAINS = 1 / 30
_ADAM_B1, _ADAM_B2 = 0.7, 0.95


def _in_own_units(spec: ParamSpec) -> ParamSpec:
    """With the units of the column "recipe" of `describe`."""
    # A radius from a `Rule` is in the plain units, so it is divided to leave that bound as it is.
    radius = spec.radius / spec.recipe_factor if isinstance(spec.radius, float) else spec.radius
    return dataclasses.replace(spec, scale=spec.scale * spec.recipe_factor, radius=radius)


def _default_radius(spec: ParamSpec) -> float:
    return _EMBEDDING_RADIUS if spec.role == "embedding" else _RADIUS


def _after_capping_gains(
    rate: optax.Schedule, most: float, rule: FlatTransformation
) -> FlatTransformation:
    """`rule` lends its step count, so that the state needs no other."""

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        share = most / jnp.maximum(jnp.abs(rate(state.count)), most)
        gains = (spec.path for spec in model.specs if spec.role == "gain" and spec.trained)
        return rule.update(updates | {path: share * updates[path] for path in gains}, state, model)

    return rule._replace(update=update)


def decayed(spec: ParamSpec) -> bool:
    return spec.hidden or spec.decay_multiplier is not None


def defaults(steps: int, batch_tokens: int | None = None, cooldown: Any = None) -> dict[str, Any]:
    """The peak rate and the decay, as arguments of `recipe`."""
    batch = max((batch_tokens or 1) / _RATE_TOKENS, 1) ** _EXPONENTS["batch_size"]
    rate = _RATE * (steps / _RATE_STEPS) ** _EXPONENTS["steps"] * min(batch, _MOST_FOR_BATCH)
    rate = min(rate, _RATE_CAP)
    # The mean rate, over that with no plateau.
    mean = 1 if cooldown is None else 2 - _WARMUP - cooldown
    peak = rate * mean**_PLATEAU_EXPONENT
    return {"learning_rate": peak, "weight_decay": _DECAY_OVER_RATE * rate}


def first_radii(bound: Any = None) -> dict[str, Any]:
    """As arguments of `initialize`. Under a lower bound, weights start at the same share of it."""
    share = min(bound / _RADIUS, 1) if isinstance(bound, int | float) else 1
    radius = _FIRST_RADIUS * share
    return {"radius": radius, "head_radius": _FIRST_HEAD_SHARE * radius}


def rise_and_fall(steps: int, peak: Any, cooldown: Any = None) -> optax.Schedule:
    share = 1 - _WARMUP if cooldown is None else cooldown

    def rate(count: Any) -> Array:
        rise, fall = (count + 1) / (_WARMUP * steps), (steps - count) / (share * steps)
        # It comes back as slowly as it fell, so that a few steps too many hardly move the weights.
        overtime = jnp.minimum((count + 1 - steps) / steps, _OVERTIME)
        return peak * jnp.where(count < steps, jnp.clip(jnp.minimum(rise, fall), 0, 1), overtime)

    return rate


def _check_cooldown(cooldown: Any, learning_rate: Any) -> None:
    if cooldown is None:
        return
    if callable(learning_rate):
        raise ValueError(
            "`cooldown` shapes the recipe's own schedule. Leave it out, or give `learning_rate` "
            "as a number."
        )
    if isinstance(cooldown, bool):
        raise TypeError("`cooldown` is a share of the steps, such as 0.2, or None.")
    if (share := _checks.known("cooldown", cooldown)) is not None and not 0 < share <= 1:
        raise ValueError(
            f"`cooldown` is a share of the steps, above 0 and at most 1. Got {share:g}."
        )


def recipe(
    steps: int,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    cooldown: ArrayLike | None = None,
    batch_tokens: int | None = None,
    radius: Radius = None,
    weight_decay: optax.ScalarOrSchedule | None = None,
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
    and everything is kept within its bound. Start from
    `mup.initialize(..., radius=1.0, head_radius=0.1)`. After `steps` updates the params are the
    ones to keep. If more follow, the rate climbs back to a tenth of its peak and stays there. To
    extend a run properly, build the recipe again with more `steps`, and go on with the same state.

    A gradient whose global norm is not finite in float32 is skipped: the update is zero, and the
    state and the schedule stay as they were. `scalar_diagnostics` counts those as `skipped_steps`.

    Some steps, and their bounds, are larger than the layout's unit: 1.5 times for embeddings, 3 for
    gains, and up to 2 each for a matrix with more inputs than outputs and for the end of a residual
    branch in a deep model. `describe` shows these units in its column "recipe". A gain's rate stops
    at 1/30, or at the default rate if that is higher. The other arguments are those of `muon`, but
    `ns_steps` is 3.

    Args:
      steps: the number of updates in the whole run.
      learning_rate: the peak of a rise over 2% of the steps and a straight fall to 0. None is
        `0.026 (steps / 1000)^-0.4`, times `(batch_tokens / 1024)^0.3` held between 1 and 2, and at
        most 0.08. A schedule replaces the rise and the fall too. Under `optax.inject_hyperparams`,
        which turns a schedule into a number, name it in `static_args`.
      cooldown: the share of the steps over which the rate falls, after a plateau at its peak. The
        default peak is then lower: 0.65 times as high for 0.2. None has no plateau.
      batch_tokens: the tokens, patches or rows that one update learns from, on all devices and in
        all micro-batches together. None is the size of the batch that the layout was read with.
      radius: the bound in units, a schedule, or "initial" for each parameter's norm at `init`.
        None is 4, and 2 for embeddings, or that norm where it is larger.
      weight_decay: of hidden matrices, and of any parameter whose rule has a `decay_multiplier`.
        None is 3 times the default rate of a run with no plateau.
      max_logit: the ceiling on attention logits, as for `logit_ceiling`. None sets none. "auto"
        acts wherever the layout shows that one can be proved.
      max_grad_norm: gradients are first clipped to this global norm. None leaves them alone.

    Example:
      >>> import jax, jax.numpy as jnp, optax, optax_mup as mup
      >>> params = mup.initialize(jax.random.key(0), {"kernel": jnp.zeros((8, 8))}, radius=1.0)
      >>> tx = mup.recipe(1000)
      >>> updates, state = tx.update(params, tx.init(params), params)
      >>> print(f"{mup.norm_report(optax.apply_updates(params, updates), state).worst:.2f}")
      0.25
    """
    steps, layout = _checks.count("steps", steps), as_layout(layout)
    _check_cooldown(cooldown, learning_rate)
    tokens = _checks.count("batch_tokens", batch_tokens, layout.batch_tokens or 1)
    own = defaults(steps, tokens, cooldown)
    peak = own["learning_rate"] if learning_rate is None else learning_rate
    decay = own["weight_decay"] if weight_decay is None else weight_decay
    check_decay(peak, decay)
    rate: Any = peak if callable(peak) else rise_and_fall(steps, peak, cooldown)

    def longest(spec: ParamSpec, count: Array, norm: Array) -> Array:
        shrink = jnp.abs(at(decay, count)) * decay_factors(spec, of_norms=True)
        return jnp.abs(at(rate, count)) * (longest_step(spec) + shrink * norm)

    ceiling = None if max_logit is None else under_ceiling(max_logit, layout)
    most_for_gains = max(_MOST_FOR_GAINS, defaults(steps, tokens)["learning_rate"])
    add_decay, go_down = descend(rate, decay, None, decayed, alone=False)
    rules = chain(
        averages(momentum, True, _ADAM_B1, _ADAM_B2, mu_dtype, not_hidden),
        whiten(ns_steps, ns_dtype),
        # `whiten` has sized the matrices' steps. This sizes those of Adam.
        scale_to_units(None, None, none, adam=not_hidden),
        _after_capping_gains(rate, most_for_gains, add_decay),
        go_down,
        ledger_clip(radius, _default_radius, longest, _checks.ns_dtype(ns_dtype), ceiling),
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
    weight_decay: float | None = None,
) -> dict[str, Any]:
    """Carries the settings of a tuned small run to a large one, as arguments for `recipe`.

    Each size is a pair: the small run's, then the large run's. The rate follows a power of each,
    fitted on small language models, but the batch moves it by a factor of 2 at most. Width and
    depth change nothing, as long as each model has its own layout from `infer_layout`.

    Args:
      learning_rate: the small run's best peak rate. None is the recipe's default for its steps,
        at a batch of up to 1,024 tokens.
      steps: the numbers of updates.
      batch_size: in tokens or examples, counted alike for both.
      weight_decay: the small run's, if you chose it. It moves in proportion to the rate, as the
        default does.

    Example:
      >>> import optax_mup as mup
      >>> large = mup.transfer(0.04, steps=(500, 16_000), batch_size=(1024, 32_768))
      >>> print(large["steps"], f"{large['learning_rate']:.3f}")
      16000 0.020
      >>> tx = mup.recipe(**large)
    """
    given = {"steps": steps, "batch_size": batch_size}
    sizes = {name: _pair(name, pair) for name, pair in given.items()}
    rate = defaults(sizes["steps"][0])["learning_rate"] if learning_rate is None else learning_rate
    _checks.positive("learning_rate", rate)
    length, batch = ((large / small) ** _EXPONENTS[x] for x, (small, large) in sizes.items())
    factor = length * min(max(batch, 1 / _MOST_FOR_BATCH), _MOST_FOR_BATCH)
    found = {"steps": sizes["steps"][1], "learning_rate": rate * factor}
    if weight_decay is not None:
        _checks.rate("weight_decay", _checks.known("weight_decay", weight_decay))
        found["weight_decay"] = weight_decay * factor
    return found
