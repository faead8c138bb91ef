"""Argument checks. Traced values pass unchecked, since `inject_hyperparams` traces every number."""

import difflib
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

Radius: TypeAlias = ArrayLike | Callable[[Any], Any] | Literal["initial"] | None


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]


def known(name: str, value: Any) -> float | None:
    """The number, or None if it is traced."""
    if is_traced(value):
        return None
    numeric = isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array)
    if not numeric or getattr(value, "ndim", 0):
        raise TypeError(f"`{name}` must be a single number, got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> None:
    number = known(name, value)
    if number is not None and not 0 < number < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, got {number:g}.")


def rate(name: str, value: Any) -> float | None:
    """Checks a number or schedule that may be 0, and returns the number if it is known."""
    number = None if callable(value) else known(name, value)
    if number is not None and not 0 <= number < math.inf:
        raise ValueError(f"`{name}` must be finite and at least 0, got {number:g}.")
    return number


def _first(value: Any) -> Any:
    """A schedule is checked where it starts."""
    return value(np.int32(0)) if callable(value) else value


def fraction(name: str, value: Any, scheduled: bool = False) -> None:
    """Checks a decay rate such as Adam's `b2`, which a half type may have rounded up to 1."""
    number = known(name, _first(value) if scheduled else value)
    if number is not None and not 0 <= number < 1:
        rounded = isinstance(value, jax.Array) and value.dtype.itemsize < 4
        hint = " Give `inject_hyperparams` `hyperparam_dtype=jnp.float32`." if rounded else ""
        raise ValueError(f"`{name}` must be at least 0 and below 1, got {number:g}.{hint}")


def radius(value: Any) -> None:
    if not isinstance(value, str | None):
        positive("radius", _first(value))
    elif value not in (None, "initial"):
        raise ValueError(f'`radius` must be a positive number or "initial", got {value!r}.')


def count(name: str, value: Any, default: int | None = None) -> int:
    """A whole number that shapes the computation.

    Transformations default to None rather than to a number, which `inject_hyperparams` would trace.
    """
    value = default if value is None else value
    if known(name, value) is None:
        raise TypeError(
            f"`{name}` shapes the computation and cannot be traced. Name it in `static_args` of "
            "`optax.inject_hyperparams`, or in `static_argnames` of `jax.jit`."
        )
    if isinstance(value, bool) or not np.issubdtype(np.asarray(value).dtype, np.integer):
        raise TypeError(f"`{name}` must be a whole number, got {value!r}.")
    if value < 1:
        raise ValueError(f"`{name}` must be at least 1, got {value}.")
    return operator.index(value)


def choice(name: str, value: Any, options: Sequence[Any]) -> None:
    if not isinstance(value, str | None) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"`{name}` must be one of {listed}, got {value!r}.")


def keys(owner: str, given: Iterable[Any], known: Sequence[str], more: str = "") -> None:
    for key in given:
        if key not in known:
            near = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(known)}."
            raise ValueError(f"{owner} has the unknown key {key!r}. {hint}{more}")


def ns_dtype(value: Any) -> np.dtype | None:
    if value is None:
        return None
    if isinstance(value, jax.Array):
        raise TypeError(
            "`ns_dtype` must be a dtype, got an array. `optax.inject_hyperparams` takes a type for "
            "a schedule: name `ns_dtype` in its `static_args`, or give a string such as 'bfloat16'."
        )
    names = ("bfloat16", "float16", "float32")
    choice("ns_dtype", np.dtype(value).name if isinstance(value, type | np.dtype) else value, names)
    return np.dtype(value)
