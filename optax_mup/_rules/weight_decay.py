"""Ordinary weight decay that honours the layout's rules, which Optax's own cannot see."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_mup import _checks
from optax_mup._engine import layer_factors
from optax_mup._rules.flat import FlatTransformation, Model, Selector, at
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays, is_function, path_of, prefixes


def decay_factors(spec: ParamSpec, of_norms: bool = False) -> Any:
    """What a leaf's rules multiply the decay by."""
    own = 1.0 if spec.decay_multiplier is None else spec.decay_multiplier
    return own * spec.lr_multiplier * layer_factors(spec, of_norms)


def add_weight_decay(
    weight_decay: optax.ScalarOrSchedule, mask: Any, applies: Selector, alone: bool
) -> FlatTransformation:
    """Adds `λW`. If it is `alone`, with no constraint after it, a rule's radius is 1 / λ."""
    off = _checks.rate("weight_decay", weight_decay) == 0

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        counted = optax.ScaleByScheduleState(optax.safe_increment(state.count))
        if off:
            return updates, counted
        tree = mask(model.tree.replace(model.weights)) if is_function(mask) else mask
        leaves = jax.tree.leaves_with_path(True if mask is None else tree)
        switches = {path_of(keys): on for keys, on in leaves}
        decay, new = at(weight_decay, state.count), dict(updates)
        for spec in (spec for spec in model.specs if spec.bounded and applies(spec)):
            on = [switches[prefix] for prefix in prefixes(spec.path) if prefix in switches]
            if not on:
                raise ValueError(f"`mask` has no entry for {spec.path!r}. Make it from the params.")
            own = (decay > 0) / spec.radius if alone and isinstance(spec.radius, float) else decay
            step, weight = updates[spec.path], model.weight(spec.path, "weight_decay")
            rate = jnp.asarray(on[0] * own * decay_factors(spec), step.dtype)
            new[spec.path] = step + rate * weight.astype(step.dtype)
        return new, counted

    return FlatTransformation(
        lambda _: optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)), update
    )
