"""A user's batches, in a form that every run can read again from the start."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_mup import _checks
from optax_mup._tools.sweep.saved import checksum

# An iterator may never end, so no more than this many held-out batches are taken from it.
_MAX_HELD_OUT = 10_000


class Data(NamedTuple):
    steps: int
    batch: Callable[[int], Any]
    held_out: list[Any]


def _listed(name: str, given: Any, most: int | None) -> list[Any]:
    if isinstance(given, Mapping | tuple):
        raise TypeError(
            f"`{name}` is a {type(given).__name__}, which could be one batch or its stacked parts. "
            "Pass a list of batches, such as `[batch]` or `list(zip(inputs, targets))`."
        )
    batches = islice(given, most)
    if not isinstance(given, list | np.ndarray | jax.Array):
        # A loader may write each batch into the same buffer.
        keep = lambda x: x if isinstance(x, jax.Array) else np.array(x)  # noqa: E731
        batches = (jax.tree.map(keep, batch) for batch in batches)
    if not (batches := list(batches)):
        raise ValueError(f"`{name}` holds no batch. If it is an iterator, make a new one.")
    return batches


def _training(batches: Any, steps: int | None) -> tuple[int, Callable[[int], Any]]:
    if steps is not None:
        steps = _checks.count("steps", steps)
    elif not hasattr(batches, "__len__"):
        raise TypeError("`batches` has no length, so pass `steps`, the number of updates in a run.")
    if steps and callable(batches):
        if checksum([batches(0)]) != checksum([batches(0)]):
            raise ValueError(
                "`batches(0)` gave two different batches, so the runs would not compare. Seed the "
                "draw with the step, or pass `map(batches, range(steps))`, which is read once."
            )
        return steps, batches
    listed = _listed("batches", batches, steps)
    return steps or len(listed), lambda step: listed[step % len(listed)]


def read(batches: Any, steps: int | None, held_out: Any) -> Data:
    steps, batch = _training(batches, steps)
    if held_out is None:
        return Data(steps, batch, [])
    if callable(held_out):
        raise TypeError("`held_out` must be a list of batches. Pass `map(held_out, range(count))`.")
    held_out = _listed("held_out", held_out, _MAX_HELD_OUT + 1)
    if len(held_out) > _MAX_HELD_OUT:
        raise ValueError(
            f"`held_out` has more than {_MAX_HELD_OUT} batches. Pass fewer, such as "
            "`itertools.islice(loader, 20)`."
        )
    axes = [max(map(np.ndim, jax.tree.leaves(x)), default=0) for x in (batch(0), held_out[0])]
    if axes[0] != axes[1]:
        raise ValueError(
            f"A training batch has {axes[0]} axes, and an entry of `held_out` has {axes[1]}. "
            "Pass a list of batches, such as `[batch]`."
        )
    return Data(steps, batch, held_out)
