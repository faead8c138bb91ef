"""The parameters that an attention's logits are made from, as a layout keeps them.

A query or a key starts at a norm, whose output `x` has a known length whatever the model's input:

    matrixᵀ (gain ⊙ x + shift) + bias

Any of the four may be missing. With a norm on the query itself there is no matrix. So the weights
alone set a ceiling on the logits, which `_rules/logits.py` computes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from optax_mup._spec.reading import Shape


class Run(NamedTuple):
    """Evenly spaced entries along one of a parameter's axes. A stride of 0 repeats one entry."""

    axis: int
    size: int
    stride: int


Runs = tuple[Run, ...]


class Window(NamedTuple):
    """Some entries of a parameter, as an array of (layers, heads, inputs, features).

    The model uses `multiplier × (entry + offset)`.
    """

    path: str
    # For each of the parameter's axes, the position of the first entry.
    starts: tuple[int, ...]
    # For each of the four axes, from the slowest run to the fastest. With none it has the size 1.
    dims: tuple[Runs, ...]
    multiplier: float = 1.0
    offset: float = 0.0

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(run.size for run in runs) for runs in self.dims)

    def of(self, x: Any) -> Any:
        """These entries of a NumPy or JAX array. Slices keep a sharding, as a gather would not."""
        runs = list(enumerate(run for own in self.dims for run in own))
        order = []
        for axis, start in enumerate(self.starts):
            along = [(i, run) for i, run in runs if run.axis == axis and run.stride]
            for i, run in sorted(along, key=lambda pair: -pair[1].stride):
                place, span = len(order), run.size * run.stride
                first = min(start - start % run.stride, x.shape[place] - span)
                x = x[(*[slice(None)] * place, slice(first, first + span))]
                x = x.reshape(*x.shape[:place], run.size, run.stride, *x.shape[place + 1 :])
                start -= first
                order.append(i)
            x = x[(*[slice(None)] * len(order), start)]
        x = x.transpose(sorted(range(len(order)), key=order.__getitem__))
        x = x.reshape([run.size if run.stride else 1 for _, run in runs])
        sizes = tuple(run.size for _, run in runs)
        return x.__array_namespace__().broadcast_to(x, sizes).reshape(self.shape)

    def fits(self, shape: Shape) -> bool:
        """Whether `of` can cut it from a parameter of this shape."""
        runs = [run for own in self.dims for run in own if run.stride]
        if len(self.starts) != len(shape) or any(run.axis >= len(shape) for run in runs):
            return False
        for axis, (start, room) in enumerate(zip(self.starts, shape, strict=True)):
            for run in sorted((x for x in runs if x.axis == axis), key=lambda x: -x.stride):
                first = min(start - start % run.stride, room - run.size * run.stride)
                if first < 0:
                    return False
                start, room = start - first, run.stride
            if not 0 <= start < room:
                return False
        return True


class Side(NamedTuple):
    """The query or the key. Each window has one head, or as many as the side."""

    # The norm's output has this many entries, and at most this RMS.
    inputs: int
    rms: float
    # For each set of logits, which of this side's heads it uses. Shared keys come several times.
    heads: tuple[int, ...]
    gain: Window | None = None
    shift: Window | None = None
    matrix: Window | None = None
    bias: Window | None = None

    @property
    def windows(self) -> dict[str, Window]:
        named = self._asdict().items()
        return {name: x for name, x in named if isinstance(x, Window)}

    @property
    def outer(self) -> list[Window]:
        """The windows that, shrunk alike, shrink the whole side."""
        pair = (self.matrix, self.bias) if self.matrix else (self.gain, self.shift)
        return [x for x in pair if x] if pair[0] else []


class Heads(NamedTuple):
    """One attention, or all those of a scanned layer."""

    # The path of a parameter that makes its query.
    name: str
    # The query and the key. Empty if no ceiling can be proved, and then `unproved` says why.
    sides: tuple[Side, ...] = ()
    unproved: str = ""
    size: int = 1
    # The model's constant on the product of query and key.
    multiplier: float = 1.0
    # Whether a position turns one against the other, as a rotary encoding does.
    rotary: bool = False

    @property
    def windows(self) -> Sequence[Window]:
        return [x for side in self.sides for x in side.windows.values()]

    @property
    def layers(self) -> int:
        return max((x.shape[0] for x in self.windows), default=1)
