"""Reads roles and axes from the types of Equinox and NNX layers."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from optax_mup._spec.reading import Axes, Reading, Role, Shape, sizes
from optax_mup._trees import is_a, nnx_of, path_of


class _Known(NamedTuple):
    """One parameter of one unstacked layer. A size of None could be anything."""

    name: str
    role: Role
    shape: tuple[int | None, ...]
    in_axes: Axes
    out_axes: Axes
    pieces: int = 1


def _conv(name: str, window: int, groups: int, out_axis: int, channels: int) -> _Known:
    rank = window + 2
    in_axes = tuple(axis for axis in range(rank) if axis != out_axis % rank)
    if groups == channels > 1:
        return _Known(name, "gain", (None,) * rank, in_axes, (out_axis % rank,))
    return _Known(name, "hidden", (None,) * rank, in_axes, (out_axis % rank,), groups)


def _equinox(layer: Any) -> Iterator[_Known]:
    def is_(*types: str) -> bool:
        return is_a(layer, "equinox", *types)

    if is_("Linear"):
        yield _Known("weight", "hidden", (None, None), (1,), (0,))
        yield _Known("bias", "bias", (None,), (), (0,))
    elif is_("Embedding"):
        yield _Known("weight", "embedding", (None, None), (0,), (1,))
    elif is_("Conv", "ConvTranspose"):
        window = layer.num_spatial_dims
        yield _conv("weight", window, layer.groups, 0, layer.out_channels)
        yield _Known("bias", "bias", (None,) * (window + 1), (), tuple(range(window + 1)))
    elif is_("LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm"):
        shape = getattr(layer, "shape", (None,))
        yield _Known("weight", "gain", shape, (), tuple(range(len(shape))))
        yield _Known("bias", "bias", shape, (), tuple(range(len(shape))))
    elif is_("GRUCell", "LSTMCell"):
        for name in ("weight_ih", "weight_hh"):
            yield _Known(name, "hidden", (None, None), (1,), (0,), 3 if is_("GRUCell") else 4)


def _nnx(layer: Any) -> Iterator[_Known]:
    def is_(*types: str) -> bool:
        return is_a(layer, "flax", *types)

    if is_("Linear"):
        yield _Known("kernel", "hidden", (layer.in_features, layer.out_features), (0,), (1,))
    elif is_("LinearGeneral"):
        shape = (*layer.in_features, *layer.out_features)
        axes, inputs = tuple(range(len(shape))), len(layer.in_features)
        yield _Known("kernel", "hidden", shape, axes[:inputs], axes[inputs:])
    elif is_("Embed"):
        yield _Known("embedding", "embedding", (layer.num_embeddings, layer.features), (0,), (1,))
    elif is_("Conv", "ConvTranspose"):
        out_axis = -2 if getattr(layer, "transpose_kernel", False) else -1
        groups = getattr(layer, "feature_group_count", 1)
        yield _conv("kernel", len(layer.kernel_size), groups, out_axis, layer.out_features)


def _layers(model: Any) -> Iterator[tuple[str, Any, list[_Known]]]:
    if nnx := nnx_of(model):
        for keys, node in nnx.iter_graph(model):
            yield "/".join(map(str, keys)), node, list(_nnx(node))
    else:
        for keys, node in jax.tree.leaves_with_path(model, is_leaf=lambda n: any(_equinox(n))):
            yield path_of(keys), node, list(_equinox(node))


def _own_axes(shape: Shape, known: _Known) -> Axes | None:
    """Where the layer's axes are among those of a stacked parameter. Stacks lead, if they can."""
    choices = itertools.combinations(range(len(shape)), len(known.shape))
    for axes in reversed(list(choices)):
        if all(n in (None, size) for n, size in zip(known.shape, sizes(shape, axes), strict=True)):
            return axes
    return None


def read_modules(model: Any, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Reading]]:
    """Each path that a layer's type settles, with its reading."""
    for scope, layer, parameters in _layers(model):
        for known in parameters:
            path = f"{scope}/{known.name}".lstrip("/")
            if path not in shapes or (axes := _own_axes(shapes[path], known)) is None:
                continue
            depthwise = "depthwise " if known.role == "gain" and known.in_axes else ""
            reason = f"{known.name} of a {depthwise}{type(layer).__name__}"
            in_axes, out_axes = sizes(axes, known.in_axes), sizes(axes, known.out_axes)
            reading = Reading(shapes[path], known.role, in_axes, out_axes, reason)
            yield path, reading.cut(known.pieces)
