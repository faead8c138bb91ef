"""What the forward pass showed of one parameter, in the form in which a layout keeps it."""

import math
from typing import NamedTuple

import numpy as np

from optax_mup._spec.param import Axes, Role, piece_labels

# What asks for a factor, and its value for each piece.
Factor = tuple[str, tuple[float, ...]]
# Ends the name of the factor for depth. Saved layouts hold it, so it never changes.
BRANCHES = "residual branches"


class Traced(NamedTuple):
    role: Role
    in_axes: Axes
    out_axes: Axes
    reason: str
    # Empty if the matrix is whole.
    out_sizes: tuple[int, ...] = ()
    interleave: int = 1
    offset: float = 0.0
    factors: tuple[Factor, ...] = ()
    frozen: bool = False
    # Its value means something as it is, as a temperature's does. It is neither drawn nor bounded.
    preset: bool = False

    def factors_for(self, out_sizes: tuple[int, ...], interleave: int) -> tuple[Factor, ...]:
        """The factors of these pieces. One that a rule cuts across several takes their least."""
        if (out_sizes, interleave) == (self.out_sizes, self.interleave):
            return self.factors
        if sum(out_sizes) != sum(self.out_sizes):
            return tuple((name, (min(own),) * len(out_sizes)) for name, own in self.factors)
        old, new = (
            piece_labels(self.out_sizes, self.interleave),
            piece_labels(out_sizes, interleave),
        )
        recut = []
        for name, own in self.factors:
            least = np.full(len(out_sizes), math.inf)
            np.minimum.at(least, new, np.array(own)[old])
            recut.append((name, tuple(least.tolist())))
        return tuple(recut)
