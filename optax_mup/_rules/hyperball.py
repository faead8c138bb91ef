"""The step of the Hyperball paper (arXiv 2606.16899), whose rate is a share of the radius."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from optax_mup._checks import Radius
from optax_mup._engine import Fields, MatrixRule, layer_factors
from optax_mup._linalg import blocks, products
from optax_mup._rules.constraint import Constraint
from optax_mup._rules.flat import FlatTransformation, at
from optax_mup._rules.renormalize import given_a_radius, retract_rms, sphere_numbers
from optax_mup._rules.states import HiddenRmsState
from optax_mup._spec import ParamSpec


def _step(weight: Array, update: Array, bound: Array, rate: Array, **rest: Array) -> Fields:
    step = rate * bound * products.divide(update, blocks.rms(update))
    return retract_rms(weight, step, bound=bound, **rest)


def hyperball_step(learning_rate: Any, radius: Radius) -> FlatTransformation:
    """`W ← R normalize(W + ηR normalize(update))` for hidden matrices. The other roles pass."""

    def numbers(spec: ParamSpec, row: Fields, count: Array) -> dict[str, Any]:
        rate = jnp.asarray(at(learning_rate, count), row["norm"].dtype) * spec.lr_multiplier
        sphere = sphere_numbers(at(radius, count), spec, row, rms=True)
        return sphere | {"rate": rate * layer_factors(spec, of_norms=True)}

    rule = MatrixRule(_step, entrywise=True)
    return Constraint(
        "hyperball",
        HiddenRmsState,
        lambda _: rule,
        numbers,
        applies=lambda spec: spec.hidden,
        scales_up=given_a_radius(radius),
    ).transformation()
