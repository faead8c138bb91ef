"""What the engine is asked to run.

A parameter may hold many matrices: slices along its stack axes, such as scanned layers, and pieces
of each slice, such as the parts of a fused QKV. A `Job` gives named arrays, its fields, for the
whole parameter. Its `MatrixRule` gets and returns them for one matrix at a time:

- `weight` and `update` are matrices. By default a hidden one arrives tall or square, transposed if
  need be. Those of the other roles arrive with one block in each row.
- `whitener` is cut up as they are, but keeps its dtype. For a parameter with one piece and one out
  axis, it may have another number of columns.
- `u` and `v` are the left and right singular vectors of the matrix as it arrives. In the job they
  are those of the in and the out side, with the vectors of all pieces laid end to end.
- `state` is a tree of arrays of any shapes. In the job it is a tuple, with one tree for each run of
  equal pieces, whose arrays begin with the stack axes and any axis of pieces.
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

# The `padding` for an iterative solver, whose hundred small kernels take a CPU a few milliseconds.
SOLVER_PADDING = 2**24


class MatrixRule(NamedTuple):
    """`function(*options, **fields)`, and what the engine may assume of it.

    Equal rules compare equal, as two closures would not, so `jit` can reuse its traces.
    """

    function: Callable[..., Fields]
    options: tuple[Any, ...] = ()
    # It only sums and scales, which works as well on a sharded matrix as on a whole one.
    entrywise: bool = False
    # It takes a matrix or its transpose alike, so wide ones need not be transposed for it.
    either_way: bool = False
    # If rows and columns of zeros change nothing, small shapes can be padded to share one batch.
    # This is what a CPU may waste to save a batch, in multiply-adds of a Gram matrix.
    padding: int | None = None
    # It reads only the direction of `update`, which can therefore travel in the route's half type.
    scale_free: bool = False
    # It tells the in side from the out side, so its matrices arrive as (in, out).
    sided: bool = False
    # It returns a `state`, whose shapes are known only once it is traced.
    stateful: bool = False
    # It ignores the route, so its derivative needs no second trace at full width.
    own_precision: bool = False
    # On a CPU it must not run under `vmap`, as it may call LAPACK (see `unbatched_lapack`).
    unbatched_on_cpu: bool = False


class Job(NamedTuple):
    """A rule to run on every slice and piece of one parameter."""

    rule: MatrixRule
    spec: ParamSpec
    fields: Fields
    # Multiplies the resulting `update`, once that is back in float32 and in the parameter's shape.
    factor: Any = None


def main_matrix(fields: Fields) -> Any:
    """The weight, or else the update. The results follow its dtype and sharding."""
    return next(fields[name] for name in MATRICES if name in fields)


def like(fields: Fields, name: str) -> Any:
    """The field whose shape and sharding the resulting matrix of this name has."""
    return fields[name] if name == WHITENER else main_matrix(fields)


def map_fields(function: Callable[[str, Any], Any], fields: Fields) -> Fields:
    """`function(name, array)` on every array, those of the `state` included."""
    return {name: jax.tree.map(functools.partial(function, name), x) for name, x in fields.items()}


def signature(fields: Fields, leading: int) -> Hashable:
    """Fields of one signature can be concatenated along their `leading` axes, after any padding."""

    def kind(name: str, x: Any) -> Hashable:
        own: dict[str, Any] = dict.fromkeys(VECTORS, x.shape[leading + 1 :])
        own |= dict.fromkeys((STATE, WHITENER), x.shape[leading:])
        return x.dtype, own.get(name)

    kinds = (kind(name, x) for name in sorted(fields) for x in jax.tree.leaves(fields[name]))
    return jax.tree.structure(fields), *kinds


def state_bytes(fields: Fields) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(fields.get(STATE)))
