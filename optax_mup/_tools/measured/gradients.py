"""The loss and its gradient on one batch, by JAX's own differentiation."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun

from optax_mup._spec.trace.forward import Forward
from optax_mup._tools.measured.probes import opened
from optax_mup._trees import Arrays


class Gradients(NamedTuple):
    loss: float
    # The paths whose gradient has a NaN or an infinity.
    broken: list[str]
    # Those of `unused` that do have a gradient.
    used: list[str]


def gradients(
    forward: Forward, weights: Arrays, trained: Collection[str], unused: Collection[str]
) -> Gradients:
    def loss(own: Arrays, weights: Arrays, arrays: list[Any]) -> Array:
        every = weights | own
        (value,) = jaxpr_as_fun(forward.jaxpr)(*map(every.get, forward.flat.arrays), *arrays)
        return value

    @jax.jit
    def measure(weights: Arrays, arrays: list[Any], open_zeros: bool) -> Any:
        own = {path: weights[path] for path in (*trained, *unused)}
        if unused:
            own = {
                path: jnp.where(open_zeros, opened(x, seed), x)
                for seed, (path, x) in enumerate(own.items())
            }
        value, grads = jax.value_and_grad(loss)(own, weights, arrays)
        finite = {path: jnp.isfinite(grads[path]).all() for path in trained}
        return value, finite, {path: jnp.any(jnp.abs(grads[path]) > 0) for path in unused}

    value, finite, used = jax.device_get(measure(weights, forward.values, False))
    if unused:
        # A gate that starts at zero hides the gradient of all that comes before it.
        used = jax.device_get(measure(weights, forward.values, True)[2])
    broken = [path for path in trained if not finite[path]]
    return Gradients(float(value), broken, [path for path in unused if used[path]])
