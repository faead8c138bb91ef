"""Tells the values that a model's author set on purpose from those that were only drawn."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from optax_mup._engine import sharding
from optax_mup._linalg.products import working_dtype
from optax_mup._spec import ParamSpec
from optax_mup._trees import Arrays

# Neighbouring rows of a sine table have a cosine above 0.8. For random rows it is about 0, with a
# spread of 1 / sqrt(entries), so a smaller table could pass by chance.
_SMOOTH, _LEAST_ENTRIES = 0.5, 128


def is_set(spec: ParamSpec, x: Array) -> Array:
    """Whether it is all zeros, as a closed gate is, a table whose rows vary smoothly, or a first
    layer whose size its author chose.
    """
    if any(factor.kind == "author" for factor in spec.reading.factors):
        return jnp.min(x) < jnp.max(x)
    zero = ~jnp.any(x)
    rows = max(spec.in_axes, key=spec.shape.__getitem__)
    if spec.role != "embedding" or spec.shape[rows] < 3 or x.size < _LEAST_ENTRIES:
        return zero

    def is_smooth(x: Array) -> Array:
        return jnp.sum(x * jnp.roll(x, 1, rows)) > _SMOOTH * jnp.sum(x * x)

    # Neighbouring rows cannot be compared along an Explicit axis.
    mesh = sharding.mesh_of([x])
    test = sharding.on_auto_axes(is_smooth, mesh, jax.P()) if mesh.explicit_axes else is_smooth
    return zero | test(x.astype(working_dtype(x.dtype)))


def are_placeholders(arrays: Sequence[Array]) -> Array:
    """A tree made by `jnp.zeros` or `jnp.ones` gives only its shapes. No author set it."""
    return jnp.all(jnp.array([jnp.min(x) == jnp.max(x) for x in arrays], bool))


def is_scaled(spec: ParamSpec) -> bool:
    return spec.reading.traced and spec.bounded and spec.scale != 1 and spec.radius != "initial"


def _rescaled(spec: ParamSpec, given: Array) -> Array:
    """A gain of ones becomes its scale, and the rest is kept within one unit.

    Multiplying by the scale would be simpler, but could not be repeated safely.
    """
    x = given.astype(working_dtype(given.dtype))
    if spec.role == "gain":
        used = x + spec.offset
        used = jnp.where(jnp.all(used == 1), spec.scale, jnp.clip(used, -spec.scale, spec.scale))
        return (used - spec.offset).astype(given.dtype)
    features = math.prod(spec.out_sizes)
    rms = jnp.sqrt(jnp.sum(x * x, spec.out_axes, keepdims=True) / features)
    return (x * (spec.scale / jnp.maximum(rms, spec.scale))).astype(given.dtype)


def merge(
    drawn: Sequence[ParamSpec], scaled: Sequence[ParamSpec], given: Arrays, new: Arrays
) -> Arrays:
    """The `new` draws, but for what was set on purpose, and the `scaled` gains and biases."""
    known = [spec for spec in drawn if spec.path in given]
    real = ~are_placeholders([given[spec.path] for spec in known])
    kept = {spec.path: real & is_set(spec, given[spec.path]) for spec in known}
    new = new | {path: jnp.where(keep, given[path], new[path]) for path, keep in kept.items()}
    for spec in (spec for spec in known if spec.role == "embedding"):
        # A row of zeros is for padding.
        filled = jnp.any(given[spec.path] != 0, spec.out_axes, keepdims=True)
        new[spec.path] = jnp.where(filled | ~real, new[spec.path], 0)
    return new | {spec.path: _rescaled(spec, given[spec.path]) for spec in scaled}
