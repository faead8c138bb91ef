"""Momentum and Adam's moments, each for its own parameters, by Optax's own transformations.

A sign ignores its input's size. So a parameter that no longer gets a gradient, such as an expert
that no token is routed to, would move at full speed until its momentum underflows, some 800 steps
later. Such a momentum is set to zero.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_mup._engine import piece_index
from optax_mup._rules.flat import FlatTransformation, Model, Selector, widened
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays, flatten

# The state has no field in which to count a parameter's idle steps, so all are checked at once this
# often. A gradient that is skipped between two checks costs no momentum. The period is a prime, so
# that a parameter that is trained in turns with others is not idle at every check.
_PERIOD = 31


def _has_gradient(spec: ParamSpec, gradient: Array) -> Array:
    """For each slice and piece, in a shape that broadcasts to the leaf's."""
    index, sides = piece_index(spec), spec.in_axes + spec.out_axes
    cut = tuple(axis for axis in sides if index.shape[axis] > 1)
    found = jnp.any(gradient != 0, tuple(axis for axis in sides if axis not in cut), keepdims=True)
    if not cut:
        return found
    # With masks and not a reshape, since the cut axes may be sharded.
    member = index[..., None] == np.arange(len(spec.pieces))
    return jnp.any(jnp.any(found[..., None] & member, cut, keepdims=True) & member, -1)


def _drop_idle(momenta: Any, grads: Arrays, model: Model, count: Array) -> Any:
    """At every `_PERIOD`th step, zeroes the momentum of each slice whose gradient is all zeros."""
    flat, kept, waiting = flatten(momenta), {}, count % _PERIOD != _PERIOD - 1
    for spec in model.specs:
        # The rows of a table go idle one by one, which is for Adam to handle.
        if spec.path in flat.arrays and spec.trained and spec.role not in ("embedding", "head"):
            keep = waiting | _has_gradient(spec, grads[spec.path])
            kept[spec.path] = jnp.where(keep, flat.arrays[spec.path], 0)
    return flat.replace(kept)


def average(
    uses_adam: Selector, **transforms: Callable[[Any], optax.GradientTransformation]
) -> FlatTransformation:
    """`transforms` are `adam` and, unless every leaf uses that, `momentum`.

    Each is made from the step count, so that it can follow a schedule.
    """

    def partition(model: Model, count: Any) -> optax.GradientTransformation:
        def label(spec: ParamSpec) -> str:
            return "frozen" if spec.frozen else "adam" if uses_adam(spec) else "momentum"

        # A masked leaf needs a label too, since it may still be in its Flax box.
        masked = dict.fromkeys(model.tree.masked, "frozen")
        labels = model.tree.mirror(masked | {spec.path: label(spec) for spec in model.specs})
        made = {name: make(count) for name, make in transforms.items()}
        # As a function, since Optax would call an Equinox module of labels.
        return optax.partition({**made, "frozen": optax.identity()}, lambda _: labels)

    def init(model: Model) -> optax.OptState:
        weights = model.tree.replace(widened(model.weights, model.weights))
        return partition(model, jnp.zeros((), jnp.int32)).init(weights)

    def update(grads: Arrays, state: Any, model: Model) -> tuple[Arrays, optax.OptState]:
        inner = state.inner_states
        count = inner["adam"].inner_state.count
        if "momentum" in transforms:
            old = inner["momentum"].inner_state.trace
            momentum = optax.MaskedState(optax.TraceState(_drop_idle(old, grads, model, count)))
            state = state._replace(inner_states={**inner, "momentum": momentum})
        averaged, state = partition(model, count).update(model.tree.replace(grads), state)
        return flatten(averaged).arrays, state

    return FlatTransformation(init, update)
