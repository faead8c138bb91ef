"""What a parameter is to the optimizer: a stack of block-diagonal matrices, and their units."""

import functools
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from optax_mup._spec.reading import Axes, Reading, Role, Shape

StepScaling = Literal["mup", "optax", "adam_rms"]

# docs/results.md has the runs behind these.
DEFAULT_RADIUS = 2.0
DEFAULT_SCALES: dict[Role, float] = {"head": 8.0}
_RECIPE_FACTORS: dict[Role, float] = {"embedding": 1.5, "gain": 3.0}
_MOST_FACTOR = 2.0

# The usual RMS of an AdamW update, which Liu et al. (arXiv 2502.16982) make Muon match.
_ADAM_RMS = 0.2


def recipe_factor(reading: Reading, step_scaling: StepScaling) -> float:
    """How much larger the recipe makes a parameter's step and bound than other optimizers do."""
    factor = _RECIPE_FACTORS.get(reading.role, 1.0)
    if reading.role == "hidden" and reading.fan_out and step_scaling == "mup":
        # A step's rank is at most its outputs, so it reaches only a part of a longer input side.
        factor = min(max(reading.fan_in / reading.fan_out, 1.0) ** 0.5, _MOST_FACTOR)
    # The branches of a deep model do better at up to twice the size that `infer_layout` gives them.
    depth = reading.factor("depth")
    return factor * min(max(1 / depth, 1.0), _MOST_FACTOR)


def piece_labels(sizes: tuple[int, ...], interleave: int) -> np.ndarray:
    """The number of the piece that each feature of a cut side belongs to."""
    in_group = [size // interleave for size in sizes]
    return np.tile(np.repeat(np.arange(len(sizes), dtype=np.int32), in_group), interleave)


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


class ShardingHint(NamedTuple):
    """A guess at what Auto mesh axes hide. A wrong one costs communication, and nothing else."""

    # Parameters with the same family are taken to be sharded alike.
    family: str = ""
    # Whether the first stack axis counts experts, and so is likely to be sharded.
    experts: bool = False


@dataclass(frozen=True)
class ParamSpec:
    """How one parameter is treated, as `mup.resolve` returns it. Only these fields are public.

    Axes are tuples of non-negative numbers.

    Attributes:
      path: where it is in the tree, such as "blocks/0/up/kernel".
      shape: that of its array.
      role: "hidden", "embedding", "head", "gain" or "bias".
      in_axes: the axes that are summed over, or an embedding's vocabulary axes.
      out_axes: the feature axes of the output.
      stack_axes: the other axes, as of scanned layers and experts. Each slice is a parameter of
        its own.
      in_sizes: the sizes of the pieces into which the flattened in axes are cut.
      out_sizes: the same for the out axes. At most one of the two has several pieces.
      interleave: in how many groups the out pieces take turns, such as the heads of a fused QKV
        that is laid out as (heads, 3, size). It is 1 if each piece lies in one run.
      offset: what the model adds to a gain before using it. Names and rules always give 0.
      scale: multiplies the step and the bound alike.
      piece_scales: a further factor on `scale` for each out piece. Empty if they are all alike.
      recipe_factor: a further factor on `scale` that only `recipe` applies.
      radius: its own radius, or None for the optimizer's.
      lr_multiplier: multiplies the step alone. It includes a rule's single `layer_multiplier`,
        and keeps the step short where `scale` only gives the bound more room.
      layer_multipliers: a further factor on the step, for each slice of the first stack axis. Empty
        if there is none.
      decay_multiplier: multiplies `weight_decay`, or None if no rule gives one.
      frozen: whether it gets no update.
      constrained: whether clips, decays and spheres act on it.
      step_scaling: that of the `Layout`.
      reason: why it has this role and these axes.
    """

    path: str
    shape: Shape
    role: Role
    in_axes: Axes
    out_axes: Axes
    stack_axes: Axes
    in_sizes: tuple[int, ...]
    out_sizes: tuple[int, ...]
    interleave: int = 1
    offset: float = 0.0
    scale: float = 1.0
    piece_scales: tuple[float, ...] = ()
    # Leaves with equal specs share a batch. The recipe folds this into `scale` before that, and
    # other optimizers ignore it, so it is not compared.
    recipe_factor: float = field(default=1.0, compare=False)
    radius: float | Literal["initial"] | None = None
    lr_multiplier: float = 1.0
    layer_multipliers: tuple[float, ...] = ()
    decay_multiplier: float | None = None
    frozen: bool = False
    constrained: bool = True
    step_scaling: StepScaling = "mup"
    reason: str = field(default="", compare=False)
    # Its entry of the table as the rules left it, for `describe`, `initialize` and the warning.
    reading: Reading = field(default=Reading((), "bias", (), (), ""), compare=False, repr=False)
    sharding_hint: ShardingHint = field(default=ShardingHint(), compare=False, repr=False)

    @property
    def hidden(self) -> bool:
        return self.role == "hidden"

    @property
    def trained(self) -> bool:
        return not self.frozen and math.prod(self.shape) > 0

    @property
    def bounded(self) -> bool:
        return self.trained and self.constrained

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[a] for a in self.stack_axes)

    @property
    def blocks_along_out(self) -> bool:
        """Whether each block is a column. Embeddings and biases have one block for each row."""
        return self.role in ("head", "gain")

    @property
    def _own_scales(self) -> tuple[float, ...]:
        return self.piece_scales or (1.0,) * len(self.out_sizes)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        if self.hidden:
            outs = list(zip(self.out_sizes, self._own_scales, strict=True))
            return [self._piece(rows, cols, own) for rows in self.in_sizes for cols, own in outs]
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
        """What muP multiplies Adam's output by, before any `piece_scales`."""
        if self.hidden and self.step_scaling != "mup":
            return self.scale * self.lr_multiplier
        fan_in = sum(self.in_sizes) if self.hidden else self.pieces[0].fan_in
        return self.scale * self.lr_multiplier / fan_in

    def _piece(self, fan_in: int, fan_out: int, own_scale: float = 1.0) -> Piece:
        # The outputs of pieces cut along the input add up, so they share one unit between them.
        share = self.scale * own_scale / len(self.in_sizes)
        size = math.sqrt(fan_out / max(fan_in, 1))
        step = {
            "mup": size,
            "optax": max(1.0, size),
            "adam_rms": _ADAM_RMS * math.sqrt(max(fan_in, fan_out)),
        }[self.step_scaling if self.hidden else "mup"]
        return Piece(fan_in, fan_out, share * size, share * step * self.lr_multiplier)
