"""Stops a parameter that gets no gradient, such as an expert that no token is routed to.

A sign ignores its input's size, so such a parameter would move at full speed until its momentum
underflows, some 800 steps later. Here its step is zero. It keeps its momentum.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optax_mup._engine import piece_index, spread
from optax_mup._linalg.products import working_dtype
from optax_mup._rules.flat import Model
from optax_mup._spec import ParamSpec


def has_gradient(spec: ParamSpec, model: Model, of_norms: bool = False) -> Any:
    """0 where a slice or piece has a gradient of zeros, else 1, for each entry or each norm.

    It multiplies the finished step. A mask on the momentum would take a pass of its own.
    """
    # An embedding or a head goes idle row by row, and Adam brings such a row to rest.
    if spec.path not in model.gradients or spec.role in ("embedding", "head"):
        return 1
    index, sides = piece_index(spec), spec.in_axes + spec.out_axes
    cut = tuple(axis for axis in sides if index.shape[axis] > 1)
    whole = tuple(axis for axis in sides if axis not in cut)
    gradient = model.gradients[spec.path]
    # Not `!= 0`, for which XLA on a GPU would keep a whole array of zeros in memory, as `zeros_if`
    # explains. The result is the same, since accelerators flush smaller numbers than this to 0.
    least = jnp.finfo(working_dtype(gradient.dtype)).tiny
    found = jnp.any(jnp.abs(gradient) >= least, whole, keepdims=True)
    if cut:
        # With masks and not a reshape, since the cut axes may be sharded.
        found = jnp.any(found[..., None] & (index[..., None] == np.arange(len(spec.pieces))), cut)
    found = found.reshape(spec.norm_shape).astype(jnp.float32)
    return found if of_norms else spread(spec, found, index)
