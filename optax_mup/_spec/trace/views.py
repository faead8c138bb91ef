"""Follows a parameter's axes through reshapes, transposes, slices and the like.

An axis of an array is a number in mixed radix, and its digits say where its entries come from.
Reshaping a (D, 3·H·K) kernel to (D, H, 3, K) cuts one digit into three. A slice then fixes one.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from optax_mup._spec.reading import Axes, Shape
from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Node


class Digit(NamedTuple):
    # The parameter's axes that it runs along: none for a batch axis, and several only if they have
    # been mixed so that positions are lost.
    axes: Axes
    size: int
    # How far one step moves along that axis, or 0 if that is not known.
    stride: int = 0


Digits = tuple[Digit, ...]


class Cut(NamedTuple):
    """The positions along one of the parameter's axes that a slice keeps."""

    axis: int
    start: int
    digits: Digits


Selection = frozenset[Cut]


class View(NamedTuple):
    # For each axis of the array, from the slowest digit to the fastest. None has size 1.
    dims: tuple[Digits, ...]
    # For each axis of the parameter, the position of the array's first entry.
    starts: tuple[int, ...]
    selection: Selection = frozenset()

    def axes(self, dims: Iterable[int] | None = None) -> set[int]:
        """The parameter's axes that lie along these axes of the array."""
        dims = range(len(self.dims)) if dims is None else dims
        return {axis for dim in dims for digit in self.dims[dim] for axis in digit.axes}

    def is_repeated(self, dims: Iterable[int] | None = None) -> bool:
        """Whether the same entries come again along these axes of the array."""
        dims = range(len(self.dims)) if dims is None else dims
        return any(not digit.axes for dim in dims for digit in self.dims[dim])

    def meets(self, shape: Shape) -> bool:
        """False if the array is a slice that lies wholly outside a parameter of this shape."""
        for axis, start, digits in self.selection:
            if start >= shape[axis] or start + sum((d.size - 1) * d.stride for d in digits) < 0:
                return False
        return True

    def arranged(self, dims: Iterable[int | None], shape: Shape) -> "View":
        """With these axes of its own, or None for a new one, resized to `shape`."""
        found = (() if dim is None else self.dims[dim] for dim in dims)
        return self._replace(dims=tuple(map(_resized, found, shape)))


def whole(shape: Shape) -> View:
    dims = tuple((Digit((axis,), n, 1),) if n > 1 else () for axis, n in enumerate(shape))
    return View(dims, (0,) * len(shape))


def _length(digits: Digits) -> int:
    return math.prod(digit.size for digit in digits)


def _merged(digits: Digits, size: int) -> Digit:
    axes = tuple(sorted({axis for digit in digits for axis in digit.axes}))
    adjacent = all(
        a.axes == b.axes and a.stride == b.stride * b.size for a, b in itertools.pairwise(digits)
    )
    return Digit(axes, size, digits[-1].stride if digits and adjacent else 0)


def _resized(digits: Digits, size: int) -> Digits:
    if size <= 1 or size == _length(digits):
        return digits if size > 1 else ()
    return (_merged(digits, size)._replace(stride=0),)


def reshaped(view: View, shape: Shape) -> View:
    waiting, dims = [digit for dim in view.dims for digit in dim], []
    for size in shape:
        own = []
        while size > 1 and waiting:
            digit = waiting.pop(0)
            if size % digit.size == 0:
                own.append(digit)
                size //= digit.size
            elif digit.size % size == 0:
                rest = digit.size // size
                own.append(Digit(digit.axes, size, digit.stride * rest))
                waiting.insert(0, digit._replace(size=rest))
                size = 1
            elif waiting:
                waiting[0] = _merged((digit, waiting[0]), digit.size * waiting[0].size)
        dims.append(tuple(own))
    return view._replace(dims=tuple(dims))


def _window(view: View, dim: int, start: int, size: int, step: int = 1) -> View:
    """`size` entries from `start` along one axis. They may reach past either end of it."""
    digits, starts, selection = view.dims[dim], list(view.starts), view.selection
    if (start, size) == (0, _length(digits)):
        return view
    if len(digits) > 1 and (joined := _merged(digits, _length(digits))).stride:
        digits = (joined,)
    inner, kept = _length(digits[1:]), _resized(digits, size)
    aligned = inner == 1 or (step == 1 and not start % inner and not size % inner)
    if digits and digits[0].stride and aligned:
        (axis,), _, stride = digits[0]
        starts[axis] += start // inner * stride
        kept = (Digit((axis,), size // inner, stride * step), *digits[1:])
        kept = tuple(digit for digit in kept if digit.size > 1)
        others = (digit for i, own in enumerate(view.dims) if i != dim for digit in own)
        along = tuple(digit for digit in (*others, *kept) if axis in digit.axes)
        if size < _length(digits) and all(digit.stride for digit in along):
            selection |= {Cut(axis, starts[axis], along)}
    return View((*view.dims[:dim], kept, *view.dims[dim + 1 :]), tuple(starts), selection)


def _sliced(view: View, starts: Sequence[float | None], shape: Shape, steps: Shape | None) -> View:
    for dim, (start, size) in enumerate(zip(starts, shape, strict=True)):
        if start is not None:
            view = _window(view, dim, int(start), size, steps[dim] if steps else 1)
    return view.arranged(range(len(shape)), shape)


def indexed_dims(node: Node) -> list[int]:
    """The axes of a gather's operand from which it picks single entries."""
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    return [dim for dim in numbers.start_index_map if sizes[dim] == 1]


def _gathered(view: View, node: Node) -> View:
    numbers, indices = node.params["dimension_numbers"], node.inputs[1].value
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (dim for dim in range(len(view.dims)) if dim not in dropped)
    dims = dict(zip(numbers.offset_dims, kept, strict=True))
    batch = [dim for dim in range(len(node.shape)) if dim not in dims]
    pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    dims |= {batch[own]: dim for own, dim in pairs}
    if indices is not None and len(numbers.start_index_map) == 1:
        (dim,), indices = numbers.start_index_map, np.atleast_1d(indices).astype(int)
        steps = set(np.diff(indices).tolist())
        if len(indices) == 1:
            view = _window(view, dim, indices[0].item(), node.params["slice_sizes"][dim])
        elif len(steps) == len(batch) == 1 and min(steps) > 1:
            view = _window(view, dim, indices[0].item(), len(indices), min(steps))
            dims[batch[0]] = dim
    return view.arranged(map(dims.get, range(len(node.shape))), node.shape)


def moved(view: View, node: Node, side: int) -> View:
    """Where the axes of the operand on this `side` are in the node's result."""
    op, params, rank = node.op, node.params, len(node.shape)
    dims: list[int | None] = list(range(len(view.dims)))
    if op in ("reshape", "squeeze"):
        if order := params.get("dimensions") if op == "reshape" else None:
            view = view._replace(dims=tuple(view.dims[dim] for dim in order))
        return reshaped(view, node.shape)
    if op == "slice":
        return _sliced(view, params["start_indices"], node.shape, params["strides"])
    if op == "dynamic_slice":
        return _sliced(view, [x.constant for x in node.inputs[1:]], node.shape, None)
    if op == "split":
        start = sum(map(int, params["sizes"][: node.result]))
        return _window(view, params["axis"], start, node.shape[params["axis"]])
    if op == "unstack":
        return reshaped(_window(view, params["axis"], node.result, 1), node.shape)
    if op == "concatenate":
        dim = params["dimension"]
        return _window(view, dim, -sum(x.shape[dim] for x in node.inputs[:side]), node.shape[dim])
    if op == "gather":
        return _gathered(view, node)
    if op in ops.DOTS:
        (_, batch, free), other = ops.dot_axes(node, side), ops.dot_axes(node, 1 - side)[2]
        dims = [*batch, *[None] * len(other) * side, *free, *[None] * len(other) * (1 - side)]
    elif op == "transpose":
        dims = list(params["permutation"])
    elif op == "broadcast_in_dim":
        placed = list(params["broadcast_dimensions"])
        dims = [placed.index(dim) if dim in placed else None for dim in range(rank)]
    elif op == "stack":
        dims.insert(params["axis"], None)
    elif op == "reduce_sum":
        dims = [dim for dim in dims if dim not in params["axes"]]
    # A scalar operand and a scan's steps gain or lose their axes in front.
    dims = [None] * (rank - len(dims)) + dims[max(len(dims) - rank, 0) :]
    return view.arranged(dims, node.shape)


@functools.lru_cache(maxsize=256)
def mask(shape: Shape, axes: Axes, selections: frozenset[Selection]) -> np.ndarray:
    """Which entries of these axes, flattened, lie in any of the selections."""
    found = np.zeros([shape[axis] for axis in axes], bool)
    for selection in selections:
        kept = {axis: np.arange(shape[axis]) for axis in axes}
        for axis, start, digits in (cut for cut in selection if cut.axis in axes):
            ramps = (np.arange(digit.size) * digit.stride for digit in digits)
            positions = functools.reduce(np.add.outer, ramps, np.array(start))
            kept[axis] = kept[axis][np.isin(kept[axis], positions)]
        found[np.ix_(*kept.values())] = True
    return found.ravel()
