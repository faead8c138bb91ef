"""Ordinary weight decay that honours the layout's rules, which Optax's own cannot see."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_mup import _checks
from optax_mup._spec.resolve import resolve
from optax_mup._spec.rules import Layout, is_function, is_under
from optax_mup._trees import flatten, path_of
from optax_mup._rules.constraint import Link, Selector, at, require_params


def _switches(mask: Any, params: Any) -> dict[str, Any]:
    """An Optax mask by path prefix."""
    mask = True if mask is None else mask(params) if is_function(mask) else mask
    return {path_of(keys): on for keys, on in jax.tree.leaves_with_path(mask)}


def add_weight_decay(
    weight_decay: optax.ScalarOrSchedule, mask: Any, layout: Layout, applies: Selector, alone: bool
) -> Link:
    """Adds `λW`. If decay is `alone` in bounding the weights, a rule's radius is 1 / λ."""
    off = _checks.rate("weight_decay", weight_decay) == 0

    def init(params: optax.Params) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **_: Any
    ) -> tuple[optax.Updates, optax.ScaleByScheduleState]:
        counted = optax.ScaleByScheduleState(optax.safe_increment(state.count))
        if off:
            return updates, counted
        require_params("weight_decay", params)
        flat, steps, switches = flatten(params), flatten(updates), _switches(mask, params)
        decay, new = at(weight_decay, state.count), {}
        for leaf in (leaf for leaf in resolve(flat, layout) if leaf.bounded and applies(leaf)):
            on = [on for prefix, on in switches.items() if is_under(prefix, leaf.path)]
            if not on:
                raise ValueError(f"`mask` has no entry for {leaf.path!r}. Make it from the params.")
            own = (decay > 0) / leaf.radius if alone and isinstance(leaf.radius, float) else decay
            step = steps.arrays[leaf.path]
            rate = jnp.asarray(on[0] * own * leaf.lr_multiplier, step.dtype)
            new[leaf.path] = step + rate * flat.arrays[leaf.path].astype(step.dtype)
        return steps.replace(new), counted

    return Link(init, update)
