"""Ideas that were tried for the recipe, each as a rule for `mup.per_matrix` or for a whole tree."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import optax_mup as mup

Transformation = optax.GradientTransformationExtraArgs
_B2, _TINY = 0.95, 1e-20


def _rule(init: Any, update: Any) -> Transformation:
    return Transformation(init, update)


def _like_a_sign(step: Array, step_unit: Array) -> Array:
    return step_unit * min(step.shape) ** 0.5 * step / (jnp.linalg.norm(step) + _TINY)


def msign() -> Transformation:
    def update(step: Any, state: Any, weight: Any, **given: Any) -> tuple[Any, Any]:
        return given["step_unit"] * mup.msign(step), state

    return _rule(lambda _: (), update)


def soap() -> Transformation:
    """Adam's division in the eigenbases of both sides, before the sign. They are renewed by QR."""

    def init(weight: Any) -> Any:
        sides = [(jnp.zeros((n, n)), jnp.eye(n)) for n in weight.shape]
        return sides, jnp.zeros_like(weight), jnp.zeros((), jnp.int32)

    def update(step: Any, state: Any, weight: Any, **given: Any) -> tuple[Any, Any]:
        sides, power, count = state

        def renewed(x: Array, gram: Array, basis: Array) -> tuple[Array, Array]:
            gram = _B2 * gram + x @ x.T
            power_step = lambda: jnp.linalg.qr(gram @ basis + _TINY * basis)[0]  # noqa: E731
            return gram, jax.lax.cond(count % 5 == 0, power_step, lambda: basis)

        sides = [renewed(x, *own) for x, own in zip((step, step.T), sides, strict=True)]
        (_, left), (_, right) = sides
        rotated = left.T @ step @ right
        power = _B2 * power + rotated**2
        sign = mup.msign(left @ (rotated / jnp.sqrt(power + _TINY)) @ right.T)
        return given["step_unit"] * sign, (sides, power, count + 1)

    return _rule(init, update)


def normuon() -> Transformation:
    """Evens out the output neurons of a step that already has its direction."""

    def update(step: Any, state: Any, weight: Any, **given: Any) -> tuple[Any, Any]:
        power = _B2 * state + jnp.mean(step**2, 0)
        return _like_a_sign(step / jnp.sqrt(power + _TINY), given["step_unit"]), power

    return _rule(lambda weight: jnp.zeros_like(weight[0]), update)


def muown() -> Transformation:
    """Muon turns each neuron, and Adam's division sets the change in its length."""

    def update(step: Any, state: Any, weight: Any, **given: Any) -> tuple[Any, Any]:
        outward = weight / (jnp.linalg.norm(weight, axis=0) + _TINY)
        radial = jnp.sum(step * outward, 0)
        power = _B2 * state + (1 - _B2) * radial**2
        sign = mup.msign(step - outward * radial)
        turn = sign - outward * jnp.sum(sign * outward, 0)
        # An entry of the sign is this large, and so is its part along any one direction.
        stretch = radial / jnp.sqrt(power + _TINY) / max(step.shape) ** 0.5
        return given["step_unit"] * (turn + outward * stretch), power

    return _rule(lambda weight: jnp.zeros_like(weight[0]), update)


def look_ahead(strength: optax.Schedule) -> optax.GradientTransformation:
    """EMA-Nesterov: each step goes on along the running average of the steps before it."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        (trend, count), now = state, strength(state[1])
        trend = optax.incremental_update(optax.tree.add_scale(updates, now, trend), trend, 0.02)
        return optax.tree.add_scale(updates, now, trend), (trend, count + 1)

    return optax.GradientTransformation(lambda params: (optax.tree.zeros_like(params), 0), update)


def final_average(steps: int, share: Any) -> optax.GradientTransformation:
    """The last step moves the weights a `share` of the way to their running average."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        # `lag` is the average less the weights. Its horizon is a twentieth of the run.
        lag = optax.tree.scale(1 - 20 / steps, optax.tree.sub(state[0], updates))
        last = state[1] == steps - 1
        return optax.tree.add_scale(updates, last * share, lag), (lag, state[1] + 1)

    return optax.GradientTransformation(lambda params: (optax.tree.zeros_like(params), 0), update)
