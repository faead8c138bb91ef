"""An entry of a layout's table: what the forward pass, or else its name, shows of a parameter."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

Role = Literal["hidden", "embedding", "head", "gain", "bias"]
Axes = tuple[int, ...]
Shape = tuple[int, ...]

# What is still open about a reading. A guess draws a warning and an unknown an error, unless a rule
# settles it.
Doubt = Literal["guessed", "guessed_cut", "unknown_axes", "unknown_role", "unknown_cut"]
UNKNOWN = ("unknown_axes", "unknown_role", "unknown_cut")

FactorKind = Literal[
    # What muP asks of the model.
    "constant",
    "attention",
    "depth",
    "tied",
    "beside_tied",
    "normalised",
    # What the data ask. "author" also tells `initialize` to keep the values.
    "first_layer",
    "angles",
    "author",
    "inputs",
    "outputs",
    "targets",
]


class Factor(NamedTuple):
    """A number that muP or the data ask of the model, and that a parameter's scale supplies."""

    kind: FactorKind
    # What it was worked out from: the model's constant, the head size, the number of residual
    # branches, the width of the tied logits, a first layer's fan-in, or an RMS that was measured.
    size: float
    # One for each piece of the parameter.
    values: tuple[float, ...]


class Reading(NamedTuple):
    """The fields that a `ParamSpec` has too are explained there."""

    shape: Shape
    role: Role
    in_axes: Axes
    out_axes: Axes
    # Only ever shown to people.
    reason: str
    # Empty if the matrix is whole.
    out_sizes: tuple[int, ...] = ()
    interleave: int = 1
    offset: float = 0.0
    factors: tuple[Factor, ...] = ()
    frozen: bool = False
    # Its value means something as it is, as a temperature's does. It is neither drawn nor bounded.
    preset: bool = False
    # Whether it comes from the forward pass.
    traced: bool = False
    doubt: Doubt | None = None

    @property
    def fan_in(self) -> int:
        return fan(self.shape, self.in_axes)

    @property
    def fan_out(self) -> int:
        return fan(self.shape, self.out_axes)

    @property
    def stack_axes(self) -> Axes:
        return tuple(a for a in range(len(self.shape)) if a not in self.in_axes + self.out_axes)

    def factor(self, kind: FactorKind) -> float:
        """The first piece's factor of this kind, or 1."""
        return math.prod(x.values[0] for x in self.factors if x.kind == kind)

    def cut(self, parts: int) -> "Reading":
        """With its output in so many equal pieces."""
        return self._replace(out_sizes=(self.fan_out // parts,) * parts if parts > 1 else ())


# By path. A leaf that `optax.masked` or `optax.partition` has hidden has no reading.
Table = dict[str, Reading | None]


def sizes(shape: Shape, axes: Iterable[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def fan(shape: Shape, axes: Iterable[int]) -> int:
    return math.prod(sizes(shape, axes))
