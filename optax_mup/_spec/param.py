"""What a parameter is to the optimizer: a stack of block-diagonal matrices, and their units."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

Role = Literal["hidden", "embedding", "head", "gain", "bias"]
StepScaling = Literal["mup", "optax", "adam_rms"]
Axes = tuple[int, ...]

# docs/results.md has the runs behind these.
DEFAULT_RADIUS = 2.0
DEFAULT_SCALES: dict[Role, float] = {"head": 8.0}

# The usual RMS of an AdamW update, which Liu et al. (arXiv 2502.16982) make Muon match.
_ADAM_RMS = 0.2


class Piece(NamedTuple):
    """One separate parameter within a slice. The fans are those of one block."""

    fan_in: int
    fan_out: int
    unit: float
    # The spectral norm of a step at learning rate 1.
    step: float

    @property
    def rms_unit(self) -> float:
        return self.unit / math.sqrt(max(self.fan_in, self.fan_out))


@dataclass(frozen=True)
class Leaf:
    """A parameter with every choice made. Axes that are neither in nor out are stack axes."""

    path: str
    shape: tuple[int, ...]
    role: Role
    in_axes: Axes
    out_axes: Axes
    # How the flattened in and out axes are cut. At most one of them has several parts.
    in_sizes: tuple[int, ...]
    out_sizes: tuple[int, ...]
    scale: float
    radius: float | Literal["initial"] | None
    lr_multiplier: float
    frozen: bool
    constrained: bool
    step_scaling: StepScaling
    reason: str = field(compare=False)

    @property
    def hidden(self) -> bool:
        return self.role == "hidden"

    @property
    def form(self) -> "Leaf":
        """The leaf without its name and numbers, so that leaves which can be stacked are equal."""
        return replace(self, path="", scale=1.0, radius=None, lr_multiplier=1.0, step_scaling="mup")

    @property
    def in_experts(self) -> bool:
        """Whether its name suggests that its first stack axis counts experts."""
        return re.search("expert|moe", self.path, re.IGNORECASE) is not None

    @property
    def series(self) -> str:
        """Its path without numbers, which the same parameter of every layer shares."""
        return re.sub(r"\d+", "", self.path)

    @property
    def trained(self) -> bool:
        return not self.frozen and math.prod(self.shape) > 0

    @property
    def bounded(self) -> bool:
        return self.trained and self.constrained

    @property
    def stack_axes(self) -> Axes:
        return tuple(a for a in range(len(self.shape)) if a not in self.in_axes + self.out_axes)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[a] for a in self.stack_axes)

    @property
    def blocks_along_out(self) -> bool:
        """Whether each block is a column. Embeddings and biases have one block for each row."""
        return self.role in ("head", "gain")

    @property
    def pieces(self) -> list[Piece]:
        if self.hidden:
            return [self._piece(rows, cols) for rows in self.in_sizes for cols in self.out_sizes]
        if self.blocks_along_out:
            return [self._piece(self.in_sizes[0], 1)]
        return [self._piece(1, self.out_sizes[0])]

    @property
    def norm_shape(self) -> tuple[int, ...]:
        """The shape of an array with one number for each separate parameter."""
        pieces = len(self.in_sizes) * len(self.out_sizes)
        return self.stack_shape + ((pieces,) if pieces > 1 else ())

    @property
    def adam_factor(self) -> float:
        """What muP multiplies Adam's output by."""
        if self.hidden and self.step_scaling != "mup":
            return self.scale * self.lr_multiplier
        fan_in = sum(self.in_sizes) if self.hidden else self.pieces[0].fan_in
        return self.scale * self.lr_multiplier / fan_in

    def _piece(self, fan_in: int, fan_out: int) -> Piece:
        # The outputs of pieces cut along the input add up, so they share one unit between them.
        share = self.scale / len(self.in_sizes)
        size = math.sqrt(fan_out / max(fan_in, 1))
        step = {
            "mup": size,
            "optax": max(1.0, size),
            "adam_rms": _ADAM_RMS * math.sqrt(max(fan_in, fan_out)),
        }[self.step_scaling if self.hidden else "mup"]
        return Piece(fan_in, fan_out, share * size, share * step * self.lr_multiplier)
