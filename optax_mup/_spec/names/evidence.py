"""The evidence that inference works from, and the form of its answers."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optax_mup._spec.names import words as names
from optax_mup._spec.param import Axes, Role
from optax_mup._spec.rules import Rule

Shape = tuple[int, ...]


class Reading(NamedTuple):
    """A parameter's role and axes, and why."""

    role: Role
    in_axes: Axes
    out_axes: Axes
    reason: str


class Unclear(NamedTuple):
    """Why a parameter cannot be read, and the rule for its likeliest reading."""

    reason: str
    rule: Rule


def sizes(shape: Shape, axes: Iterable[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def fan(shape: Shape, axes: Iterable[int]) -> int:
    return math.prod(sizes(shape, axes))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@dataclass(frozen=True)
class Shapes:
    """A model's shapes by path, and the paths of the leaves that are masked."""

    of: Mapping[str, Shape]
    masked: Sequence[str]
    # The same model's shapes at another width, or nothing.
    other: Mapping[str, Shape]

    @functools.cached_property
    def kernel_of(self) -> dict[str, str]:
        """The kernel that each bias belongs to."""
        pairs = {}
        for path, shape in self.of.items():
            for kernel in names.sibling_kernels(path):
                # "b" beside "w" may be just a second matrix, but then it has as many axes.
                if kernel in self.masked or len(self.of.get(kernel, ())) > len(squeezed(shape)):
                    pairs[path] = kernel
        return pairs

    @functools.cached_property
    def bias_of(self) -> dict[str, str]:
        return {kernel: bias for bias, kernel in self.kernel_of.items()}

    @functools.cached_property
    def kinds(self) -> dict[str, names.Kind | None]:
        kinds: dict[str, names.Kind | None] = {p: names.kind(p, None) for p in self.masked}
        for path, shape in self.of.items():
            kind = "bias" if path in self.kernel_of else names.kind(path, len(shape))
            # A table has no bias, so a biased layer that is named like one is a projection.
            kinds[path] = "kernel" if kind == "embedding" and path in self.bias_of else kind
        return kinds

    @functools.cached_property
    def by_scope(self) -> dict[str, list[str]]:
        """The paths under each scope, at any depth."""
        under: dict[str, list[str]] = {}
        for path in self.of:
            scope = path
            while scope:
                scope = names.scope(scope)
                under.setdefault(scope, []).append(path)
        return under

    def neighbours(self, path: str) -> list[str]:
        """The other parameters of the module that holds this one's layer."""
        return [p for p in self.by_scope.get(names.scope(names.layer_of(path)), []) if p != path]

    def widths(self, path: str, axes: Iterable[int]) -> Axes:
        """Those of `axes` that change with the width."""
        other = self.other.get(path, self.of[path])
        return tuple(axis for axis in axes if other[axis] != self.of[path][axis])
