"""Works out the numbers that a model computes from its sizes, such as `1 / jnp.sqrt(head_size)`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "square": np.square,
    "pow": np.power,
    "exp": np.exp,
    "log": np.log,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "gt": np.greater,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
_KEEPS = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "stop_gradient"}
_KEEPS |= {"pvary", "sharding_constraint", "reshard"}


def fold(
    op: str, inputs: Sequence[np.ndarray | None], params: dict[str, Any], aval: Any
) -> np.ndarray | None:
    """A scalar for an array of equal entries, a vector for integers along one axis, or None.

    The vectors are for `x[..., ::2]`, which older versions of JAX write as a gather.
    """
    given = [x for x in inputs if x is not None]
    if len(given) < len(inputs) or not hasattr(aval, "dtype"):
        return None
    whole = not jnp.issubdtype(aval.dtype, jnp.inexact)
    with np.errstate(all="ignore"):
        if op == "iota" and whole and aval.ndim == 1:
            value = np.arange(aval.size)
        elif op in _KEEPS:
            value = given[0]
        elif op == "integer_pow":
            value = given[0] ** params["y"]
        elif op in _FUNCTIONS:
            value = _FUNCTIONS[op](*given)
        else:
            return None
    value = np.asarray(value, float)
    if value.ndim and not (whole and value.size == aval.size and value.size in aval.shape):
        return None
    return np.asarray(np.trunc(value)) if whole else value
