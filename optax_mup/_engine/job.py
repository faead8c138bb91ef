"""What the engine is asked to run.

A matrix rule takes and returns named fields:

- `weight` and `update` are matrices. A hidden one arrives tall or square. Those of the other roles
  arrive with one block in each row.
- `u` and `v` are singular vectors of the long and the short side. In a leaf's own fields they are
  those of the in and the out side, with the vectors of its pieces laid end to end.
- Any other field is one number for each matrix.

A rule that gets whole hidden matrices also gets the `route` on which to multiply them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from optax_mup._spec.param import Leaf

Fields = dict[str, Array]

MATRICES = ("weight", "update")
VECTORS = ("u", "v")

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


class Job(NamedTuple):
    """A rule to run on every slice and piece of one parameter."""

    rule: MatrixRule
    leaf: Leaf
    fields: dict[str, Any]
    # Multiplies the resulting `update`, once that is back at full width and in the leaf's shape.
    factor: Any = None


def model_matrix(fields: dict[str, Any]) -> Any:
    """The field whose dtype and sharding the results follow."""
    return next(fields[name] for name in MATRICES if name in fields)


def is_number(name: str) -> bool:
    return name not in MATRICES and name not in VECTORS
