"""A model's shapes, and what can be told by comparing one leaf with the others."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from optax_mup._spec.names import words
from optax_mup._spec.reading import Axes, Shape, sizes


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _two_of_each(paths: Iterable[str], key: Callable[[str], Hashable]) -> list[str]:
    """Enough to tell whether some other parameter is of a kind, without a search of them all."""
    kinds: dict[Hashable, list[str]] = {}
    for path in paths:
        kinds.setdefault(key(path), []).append(path)
    return [path for same in kinds.values() for path in same[:2]]


@dataclass(frozen=True)
class Shapes:
    """A model's shapes by path, and the paths of the leaves that are masked."""

    of: Mapping[str, Shape]
    masked: Collection[str]
    # The same model's shapes at another width, or nothing.
    other: Mapping[str, Shape]
    # Each parameter's axes without its stack axes, once those are known.
    own: Mapping[str, Axes] = field(default_factory=dict)

    def own_shape(self, path: str) -> Shape:
        return sizes(self.of[path], self.own.get(path, range(len(self.of[path]))))

    @functools.cached_property
    def kernel_of(self) -> dict[str, str]:
        """The kernel that each bias belongs to."""
        pairs = {}
        for path, shape in self.of.items():
            for kernel in words.sibling_kernels(path):
                # "b" beside "w" may be just a second matrix, but then it has as many axes.
                if kernel in self.masked or len(self.of.get(kernel, ())) > len(squeezed(shape)):
                    pairs[path] = kernel
        return pairs

    @functools.cached_property
    def bias_of(self) -> dict[str, str]:
        return {kernel: bias for bias, kernel in self.kernel_of.items()}

    @functools.cached_property
    def kinds(self) -> dict[str, words.Kind | None]:
        kinds: dict[str, words.Kind | None] = {p: words.kind(p, None) for p in self.masked}
        for path, shape in self.of.items():
            kind = "bias" if path in self.kernel_of else words.kind(path, len(shape))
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
                scope = words.scope(scope)
                under.setdefault(scope, []).append(path)
        return under

    @functools.cached_property
    def samples(self) -> list[str]:
        """Parameters of every kind and shape."""
        return _two_of_each(self.of, lambda path: (self.kinds[path], self.of[path]))

    @functools.cached_property
    def _samples_by_scope(self) -> dict[str, list[str]]:
        def key(path: str) -> Hashable:
            return words.is_qkv(path), words.is_out(path), self.own_shape(path)

        return {scope: _two_of_each(paths, key) for scope, paths in self.by_scope.items()}

    def neighbours(self, path: str) -> list[str]:
        """Samples of the other parameters of the module that holds this one's layer."""
        scope = words.scope(words.layer_of(path))
        return [other for other in self._samples_by_scope.get(scope, []) if other != path]

    def bias_shape(self, kernel: str) -> Shape | None:
        return self.own_shape(self.bias_of[kernel]) if kernel in self.bias_of else None

    def bias_side(self, kernel: str) -> int | None:
        """The only axis of this kernel that is as long as its bias, counted among its own axes."""
        bias, shape = self.bias_shape(kernel), self.own_shape(kernel)
        if bias is None or len(squeezed(bias)) > 1 or shape.count(math.prod(bias)) != 1:
            return None
        return shape.index(math.prod(bias))

    @functools.cached_property
    def out_first(self) -> set[str]:
        """The names, such as "weight", of kernels whose biases all show PyTorch's (out, in)."""
        matrices = [path for path in self.bias_of if len(self.own.get(path, ())) == 2]
        sides = {(words.own_name(path), self.bias_side(path)) for path in matrices}
        return {name for name, side in sides if side == 0 and (name, 1) not in sides} - {"kernel"}

    def widths(self, path: str, axes: Iterable[int]) -> Axes:
        """Those of `axes` that change with the width."""
        other = self.other.get(path, self.of[path])
        return tuple(axis for axis in axes if other[axis] != self.of[path][axis])
