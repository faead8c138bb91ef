"""All that inference needs of a model. It is small and hashable, and holds no array."""

from typing import Any, NamedTuple

from optax_mup._spec.names.evidence import Reading
from optax_mup._spec.names.modules import read_modules
from optax_mup._spec.param import Shape
from optax_mup._spec.traced import Traced
from optax_mup._trees import Flat, nnx_of


class Outline(NamedTuple):
    shapes: tuple[tuple[str, Shape], ...]
    # The paths that `optax.masked` or `optax.partition` has hidden.
    masked: tuple[str, ...] = ()
    # What Equinox and NNX layer types say of a path, and into how many pieces they cut it.
    typed: tuple[tuple[str, Reading, int], ...] = ()
    # What the forward pass showed of each path, if it was read.
    traced: tuple[tuple[str, Traced], ...] = ()


def outline(flat: Flat, model: Any = None) -> Outline:
    """`model` is what `flat` was made from, which shows layer types if it is an NNX module."""
    shapes = {path: tuple(array.shape) for path, array in flat.arrays.items()}
    layers = model if nnx_of(model) else flat.tree if flat.has_equinox else None
    return Outline(tuple(shapes.items()), flat.masked, tuple(read_modules(layers, shapes)))
