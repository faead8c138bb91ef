"""Calls a user's function on any framework's parameters, with flat lists of arrays as inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_mup._checks import is_traced
from optax_mup._spec.trace.graph import Graph
from optax_mup._spec.trace.plain import usual_primitives
from optax_mup._trees import Flat, flatten, nnx_of


def is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray) and x.dtype.kind in "OSUM":
        # A column of texts or dates in a batch.
        return False
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.generic | type)


def _abstract(x: Any) -> Any:
    """A Keras variable is no array to JAX, but has the shape and dtype of one."""
    known = isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return x if known else jax.ShapeDtypeStruct(tuple(x.shape), x.dtype)


def has_value(x: Any) -> bool:
    if isinstance(x, jax.ShapeDtypeStruct) or is_traced(x):
        return False
    # A donated array keeps only its shape.
    return not (isinstance(x, jax.Array) and x.is_deleted())


def value_of(x: Any) -> Any:
    return x if isinstance(x, jax.Array | np.ndarray) else jnp.asarray(x)


class Forward:
    """`function(params, *args)`, traced once.

    Attributes:
      flat: the parameters.
      arrays: the other arrays: an NNX module's other variables, then those among `args`.
      weights: the parameters that have values, and are not just shapes, by path.
      values: those of `arrays`, or None unless all have them.
      jaxpr: takes the parameters and then those arrays, and gives the arrays that were returned.
      graph: the same, written out.
    """

    def __init__(self, function: Callable[..., Any], params: Any, args: Sequence[Any]) -> None:
        self.flat: Flat = flatten(params)
        nnx = nnx_of(params)
        definition, _, rest = nnx.split(params, nnx.Param, ...) if nnx else (None, None, None)
        # Anything but an array, such as a flag for training, reaches the function as it is.
        leaves, structure = jax.tree.flatten((rest, args))
        self.arrays = list(filter(is_array, leaves))

        def traced(weights: list[Any], arrays: list[Any]) -> list[Any]:
            given = iter(arrays)
            rest, args = structure.unflatten(next(given) if is_array(x) else x for x in leaves)
            model = self.flat.replace(dict(zip(self.flat.arrays, weights, strict=True)))
            outputs = function(nnx.merge(definition, model, rest) if nnx else model, *args)
            return list(filter(is_array, jax.tree.leaves(outputs)))

        groups = (self.flat.arrays.values(), self.arrays)
        with usual_primitives():
            self.jaxpr = jax.make_jaxpr(traced)(*(list(map(_abstract, x)) for x in groups))
        self.graph = Graph(self.jaxpr, list(self.flat.arrays))
        self.weights = {path: value_of(x) for path, x in self.flat.arrays.items() if has_value(x)}
        known = all(map(has_value, [*self.arrays, *self.jaxpr.consts]))
        self.values = list(map(value_of, self.arrays)) if known else None
