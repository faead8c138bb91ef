"""What the `build` of `coord_check` and `sweep` returns, as parameters to train and the rest."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mup._trees import is_a, nnx_of


class Parts(NamedTuple):
    params: Any
    # From the parameters to the arguments that `loss` takes before the batch.
    assemble: Callable[..., tuple[Any, ...]]
    # An NNX module's batch statistics and random streams, which a call of the module updates.
    # `assemble` takes newer ones as a second argument.
    variables: Any = None


def is_floating(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


def _copy(tree: Any) -> Any:
    """The same arrays in new containers, which the current trace may update."""
    return jax.tree.map(lambda x: x, tree)


def _split(model: Any) -> tuple[Any, Any, Any]:
    nnx = nnx_of(model)
    graph, params, _, variables = nnx.split(model, nnx.Param, nnx.Intermediate, ...)
    return graph, params, variables


def variables_of(model: Any) -> Any:
    return _split(model)[2] if nnx_of(model) else None


def _parts(built: Any) -> Parts:
    if type(built) is tuple and len(built) == 2:
        model, given = built
        if is_a(given, "equinox", "State"):
            params, assemble, _ = _parts(model)
            return Parts(params, lambda params, _=None: (*assemble(params), _copy(given)))
        if isinstance(given, Mapping) and "params" in given and len(given) > 1:
            # Linen's other collections, such as batch statistics, are not trained.
            trained = {"params": given["params"]}
            return Parts(trained, lambda params, _=None: (model, {**given, **params}))
        return Parts(given, lambda params, _=None: (model, params))
    if nnx := nnx_of(built):
        graph, params, first = _split(built)
        return Parts(params, lambda p, now=first: (nnx.merge(graph, p, _copy(now)),), first)

    def fill(params: Any, _: None = None) -> tuple[Any]:
        return (jax.tree.map(lambda old, new: old if new is None else new, built, params),)

    # An Equinox module has functions among its leaves.
    return Parts(jax.tree.map(lambda x: x if is_floating(x) else None, built), fill)


def take_apart(built: Any) -> Parts:
    parts = _parts(built)
    if not jax.tree.leaves(parts.params):
        raise ValueError(
            "`build` returned no parameters. For linen or Haiku, return `(model, params)`."
        )
    return parts


def require_new_shapes(params: Any, width: int, seen: dict[Any, int]) -> None:
    """Refuses a model that ignores its width. `seen` collects the widths by their shapes."""
    shapes = tuple(np.shape(x) for x in jax.tree.leaves(params))
    if seen.setdefault(shapes, width) != width:
        raise ValueError(
            f"`build` gives parameters of the same shapes at widths {seen[shapes]} and {width}. "
            "Pass its argument on to the model."
        )
