"""Momentum and Adam's moments, each for its own parameters, by Optax's own transformations."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from optax_mup._rules.flat import FlatTransformation, Model, Selector, widened
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays, flatten


def average(
    uses_adam: Selector, **transforms: Callable[[Any, Any], optax.GradientTransformation]
) -> FlatTransformation:
    """Gives the leaves that `uses_adam` selects to `adam`, and the rest to `momentum`.

    Those two `transforms` are functions of the step count, for a schedule, and of `Model.finite`.
    """

    def partition(model: Model, count: Any) -> optax.GradientTransformation:
        def label(spec: ParamSpec) -> str:
            return "frozen" if spec.frozen else "adam" if uses_adam(spec) else "momentum"

        # A masked leaf needs a label too, since it may still be in its Flax box.
        masked = dict.fromkeys(model.tree.masked, "frozen")
        labels = model.tree.mirror(masked | {spec.path: label(spec) for spec in model.specs})
        made = {name: make(count, model.finite) for name, make in transforms.items()}
        # As a function, since Optax would call an Equinox module of labels.
        return optax.partition({**made, "frozen": optax.identity()}, lambda _: labels)

    def init(model: Model) -> optax.OptState:
        weights = model.tree.replace(widened(model.weights, model.weights))
        return partition(model, jnp.zeros((), jnp.int32)).init(weights)

    def update(grads: Arrays, state: Any, model: Model) -> tuple[Arrays, optax.OptState]:
        count = state.inner_states["adam"].inner_state.count
        averaged, state = partition(model, count).update(model.tree.replace(grads), state)
        return flatten(averaged).arrays, state

    return FlatTransformation(init, update)
