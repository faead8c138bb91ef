"""What the engine is asked to run.

A matrix rule takes and returns named fields:

- `weight` and `update` are matrices. A hidden one arrives tall or square. Those of the other roles
  arrive with one block in each row.
- `whitener` travels as they do, but keeps its own dtype. That of a leaf with one piece and one out
  axis may have another number of columns.
- `u` and `v` are singular vectors of the long and the short side. In a leaf's own fields they are
  those of the in and the out side, with the vectors of its pieces laid end to end.
- `state` is a tree of arrays of any shapes. In a leaf's own fields it is a tuple, with one tree for
  each run of equal pieces, whose arrays begin with the stack axes and any axis of pieces.
- Any other field is one number for each matrix.

A rule that gets whole hidden matrices also gets the `route` on which to multiply them.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from optax_mup._spec.param import ParamSpec

Fields = dict[str, Any]

WHITENER = "whitener"
MATRICES = ("weight", "update", WHITENER)
VECTORS = ("u", "v")
STATE = "state"

# For the `padding` of a rule with a hundred small kernels, which take a CPU a few milliseconds.
SOLVER_PADDING = 2**24


class MatrixRule(NamedTuple):
    """A function with its static options. Unlike a closure, it lets `jit` reuse its work."""

    function: Callable[..., Fields]
    options: tuple[Any, ...] = ()
    # It only sums and scales, which works as well on a sharded matrix as on a whole one.
    entrywise: bool = False
    # It takes wide matrices too, so none has to be transposed for it.
    either_way: bool = False
    # If rows and columns of zeros change nothing, small shapes can be padded to share one batch.
    # This is what a CPU may waste to save a batch, in multiply-adds of a Gram matrix.
    padding: int | None = None
    # It reads only the direction of `update`, which can therefore travel in the route's half type.
    scale_free: bool = False
    # It tells the in side from the out side, so its matrices arrive as (in, out).
    sided: bool = False
    # It may keep a state, and sees to its own precision. Every user's rule is of this kind.
    external: bool = False


class Job(NamedTuple):
    """A rule to run on every slice and piece of one parameter."""

    rule: MatrixRule
    spec: ParamSpec
    fields: Fields
    # Multiplies the resulting `update`, once that is back at full width and in the leaf's shape.
    factor: Any = None


def model_matrix(fields: Fields) -> Any:
    """The field whose dtype and sharding the results follow."""
    return next(fields[name] for name in MATRICES if name in fields)


def like(fields: Fields, name: str) -> Any:
    """The field whose shape and sharding the resulting matrix of this name has."""
    return fields[name] if name == WHITENER else model_matrix(fields)


def map_fields(function: Callable[[str, Any], Any], fields: Fields) -> Fields:
    """`function(name, array)` on every array, those of the `state` included."""
    return {name: jax.tree.map(functools.partial(function, name), x) for name, x in fields.items()}


def signature(fields: Fields, leading: int) -> Hashable:
    """What fields must share to be joined along their `leading` axes, the matrices' shape aside."""

    def kind(name: str, x: Any) -> Hashable:
        own: dict[str, Any] = dict.fromkeys(VECTORS, x.shape[leading + 1 :])
        own |= dict.fromkeys((STATE, WHITENER), x.shape[leading:])
        return x.dtype, own.get(name)

    kinds = (kind(name, x) for name in sorted(fields) for x in jax.tree.leaves(fields[name]))
    return jax.tree.structure(fields), *kinds


def state_bytes(fields: Fields) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(fields.get(STATE)))


def is_number(name: str) -> bool:
    return name not in (*MATRICES, *VECTORS, STATE)
