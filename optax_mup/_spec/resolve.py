"""Looks up the specs of the parameters at hand in a layout."""

import functools
from typing import Any

import jax.numpy as jnp

from optax_mup._spec import messages
from optax_mup._spec.amend import amend
from optax_mup._spec.layout import Layout, LayoutLike, as_layout, rules_for
from optax_mup._spec.names.read import Outline, outline, read_names
from optax_mup._spec.param import ParamSpec
from optax_mup._spec.patterns import Patterns, read_patterns
from optax_mup._spec.reading import UNKNOWN
from optax_mup._trees import Flat, flatten


def resolve(params: Any, *, layout: LayoutLike = None) -> dict[str, ParamSpec]:
    """How every transformation with this layout treats each parameter, by path.

    It reads only shapes, so the result of `jax.eval_shape` will do. `describe` prints the same.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> params = {"layers": {"up": {"kernel": jnp.zeros((3, 8, 32))}}}
      >>> spec = mup.resolve(params)["layers/up/kernel"]
      >>> spec.role, spec.stack_axes, spec.in_axes, spec.out_axes
      ('hidden', (0,), (1,), (2,))
    """
    return {spec.path: spec for spec in specs_of(flatten(params), as_layout(layout))}


def specs_of(flat: Flat, layout: Layout) -> tuple[ParamSpec, ...]:
    """Refuses a parameter that the layout lacks, or that cannot be trained as it stands."""
    if not flat.arrays:
        return ()
    if (every := layout.specs) is None:
        rules = rules_for(layout.rules, flat)
        every = _by_names(outline(flat), layout.patterns or read_patterns(rules), layout)
    for path, array in flat.arrays.items():
        if path not in every or every[path].shape != tuple(array.shape):
            raise ValueError(
                f"The layout's `model` has no parameter {path!r} of shape {array.shape}. Pass the "
                "model or tree that these parameters come from. A layout from `mup.infer_layout` "
                "fits only the tree and the size that it was read from, so infer one for each."
            )
    specs = tuple(every[path] for path in flat.arrays)
    dtypes = {spec.path: flat.arrays[spec.path].dtype for spec in specs if not spec.frozen}
    if wrong := {path: x for path, x in dtypes.items() if not jnp.issubdtype(x, jnp.floating)}:
        raise messages.untrainable(wrong, every)
    if unknown := [spec for spec in specs if spec.reading.doubt in UNKNOWN]:
        raise messages.unreadable(unknown, every)
    return specs


@functools.lru_cache(maxsize=64)
def _by_names(model: Outline, patterns: Patterns, layout: Layout) -> dict[str, ParamSpec]:
    """Cached, since every transformation of a chain asks at `init` and at every trace."""
    return amend(read_names(model, patterns, layout.other_shapes), patterns, layout.step_scaling)
