"""For pretrained weights: steps and bounds in proportion to each parameter's own first norm.

Trained norms are far from muP's units, and far apart: a kernel may be at 30 units and its bias at
0.03. A step of one size in units would then rewrite the bias and hardly touch the kernel.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._engine import Fields, piece_index, spread
from optax_mup._rules import norms
from optax_mup._rules.constraint import radius_bound
from optax_mup._rules.flat import FlatTransformation, Model, none
from optax_mup._rules.states import RelativeState
from optax_mup._spec import DEFAULT_RADIUS, ParamSpec
from optax_mup._trees import Arrays, flatten

# In units. A bias that pretraining left at nearly 0 can still move.
_FLOOR = 0.01


def first_size(spec: ParamSpec, norm: Array) -> Array:
    """The norm in units. It is at least 1 for a head or for zeros, which may not be pretrained."""
    size = norm / norms.unit(spec, rms=False)
    return jnp.maximum(size, jnp.where((norm == 0) | (spec.role == "head"), 1, _FLOOR))


def scale_by_first_norm(
    size: Callable[[ParamSpec, Array], Array] = first_size,
) -> FlatTransformation:
    """`size` gives the factor on a leaf's steps, from its norms at `init`."""

    def init(model: Model) -> RelativeState:
        specs = [spec for spec in model.specs if spec.trained]
        rows = norms.measure(model.weights, specs, none)
        return RelativeState(
            model.tree.mirror({spec.path: size(spec, rows[spec.path]["norm"]) for spec in specs})
        )

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        sizes = flatten(state.size).arrays
        scaled = {
            spec.path: updates[spec.path] * spread(spec, sizes[spec.path], piece_index(spec))
            for spec in model.specs
            if spec.trained
        }
        return updates | scaled, state

    return FlatTransformation(init, update)


def check_growth(growth: ArrayLike) -> None:
    if (times := _checks.known("growth", growth)) is not None and not times >= 1:
        raise ValueError(f"`growth` must be at least 1, got {times:g}. Less would shrink weights.")


def room_to_grow(growth: ArrayLike, spec: ParamSpec, row: Fields, _: Array) -> Array:
    """The bound: `growth` times the first norm, and at least the radius of a new model."""
    if spec.radius is not None or "bound" in row:
        return radius_bound("initial", spec, row, rms=False)
    return jnp.maximum(growth * row["norm"], DEFAULT_RADIUS * norms.unit(spec, rms=False))
