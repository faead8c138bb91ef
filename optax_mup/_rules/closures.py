"""Takes traced values out of a transformation's closures, so that they can be passed as arguments.

Under `optax.inject_hyperparams`, a rule's functions close over its traced hyperparameters. Left
there, they would stay alive in `jit`'s cache, and `shard_map` would refuse them on Explicit axes
("Closing over inputs to shard_map ... is not implemented", in JAX 0.7.2 to 0.12.1).
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from optax_mup import _checks


@dataclasses.dataclass(frozen=True)
class _Slot:
    index: int


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned.
        return None


def _swapped(swap: Callable[[Any], Any], node: Any, outer: frozenset[int] = frozenset()) -> Any:
    """`node` with `swap` applied to all that it captures, and the same object if nothing changes.

    Lists, dicts and other objects are left alone, since their owner may count on their identity.
    """
    if id(node) in outer:
        return node
    if isinstance(node, tuple):
        old = list(node)
    elif isinstance(node, functools.partial):
        old = [node.func, node.args, tuple(node.keywords.items())]
    elif isinstance(node, types.FunctionType):
        keywords = tuple((node.__kwdefaults__ or {}).items())
        old = [node.__defaults__, keywords, *map(_contents, node.__closure__ or ())]
    else:
        return swap(node)
    new = [_swapped(swap, x, outer | {id(node)}) for x in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return node
    if isinstance(node, tuple):
        return tuple.__new__(type(node), new)
    if isinstance(node, functools.partial):
        return functools.partial(new[0], *new[1], **dict(new[2]))
    each = zip(node.__closure__ or (), old[2:], new[2:], strict=True)
    cells = tuple(cell if a is b else types.CellType(b) for cell, a, b in each)
    function = types.FunctionType(node.__code__, node.__globals__, node.__name__, new[0], cells)
    function.__kwdefaults__ = dict(new[1])
    return function


def hoist(node: Any) -> tuple[Any, list[jax.Array]]:
    """A copy with slots in place of traced values and of arrays on a mesh, and those values."""
    values = []

    def swap(x: Any) -> Any:
        on_mesh = isinstance(x, jax.Array) and not jax.typeof(x).sharding.mesh.empty
        if not (on_mesh or _checks.is_traced(x)):
            return x
        values.append(x)
        return _Slot(len(values) - 1)

    return _swapped(swap, node), values


def fill(template: Any, values: Sequence[jax.Array]) -> Any:
    """The inverse of `hoist`."""
    return _swapped(lambda x: values[x.index] if isinstance(x, _Slot) else x, template)
