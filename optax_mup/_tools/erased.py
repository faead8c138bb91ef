"""Finds what `initialize` is about to redraw by names, although it looks set on purpose."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from optax_mup._linalg.products import working_dtype
from optax_mup._spec import ParamSpec, key_path
from optax_mup._tools import presets
from optax_mup._trees import Arrays, is_readable

_SET = (
    "Redrawn, although it looks set on purpose, as a matrix of one number is. "
    "`mup.Rule(radius='initial')` keeps its values, and `frozen=True` keeps them for good"
)
_SMALL_QUERY = (
    "Redrawn at full size, although it is much smaller than its key kernel, as if the scale of "
    "attention were folded into it. `mup.Rule(scale=...)` keeps such a factor"
)
# 1 / sqrt(head size) is at most this for heads of size 4 or more.
_SMALL = 0.55


@functools.partial(jax.jit, static_argnums=0)
def _summary(spec: ParamSpec, x: Array) -> tuple[Array, Array, Array]:
    """Whether `initialize` keeps it, whether it is constant, and its mean square."""
    mean_square = jnp.mean(jnp.square(x.astype(working_dtype(x.dtype))))
    return presets.is_set(spec, x), presets.are_placeholders([x]), mean_square


def erased(drawn: Sequence[ParamSpec], arrays: Arrays) -> dict[str, str]:
    """The doubt about each such path. There is none where the values cannot be read."""
    specs = {s.path: s for s in drawn if not s.traced and math.prod(s.shape) > 1}
    if not all(is_readable(arrays[path]) for path in specs):
        return {}
    # Without its path, a spec shares its program with the same parameter of other layers.
    found = {p: _summary(dataclasses.replace(s, path=""), arrays[p]) for p, s in specs.items()}
    if not all(map(is_readable, jax.tree.leaves(found))):
        return {}
    found = jax.device_get(found)
    if all(constant for _, constant, _ in found.values()):
        return {}

    def size(path: str) -> float:
        return math.sqrt(found[path][2] * sum(specs[path].in_sizes)) / specs[path].scale

    doubts = {}
    for path, (is_set, constant, _) in found.items():
        if is_set or specs[path].reason == "set by a rule":
            continue
        if constant:
            doubts[path] = _SET
        elif (key := key_path(path)) in found and key and size(path) < _SMALL * size(key):
            doubts[path] = _SMALL_QUERY
    return doubts
