"""Finds the axes that `scan` and `vmap` add: layers and experts.

A lifted module gives every parameter under it the same extra axis. One shared length may be chance,
so a scope counts as stacked only if something in it cannot be explained otherwise.
"""

import dataclasses

from optax_mup._spec.names import words
from optax_mup._spec.names.shapes import Shapes, squeezed
from optax_mup._spec.reading import Shape, sizes

# Flax stacks on axis 0 by default, and MaxText on axis 1.
_POSITIONS = (0, 1)


def with_own_axes(shapes: Shapes) -> Shapes:
    """With each parameter's axes that are not stack axes."""
    axes = {path: tuple(range(len(shape))) for path, shape in shapes.of.items()}
    # A leaf with no known name may be a whole stack by itself, with no module around it.
    scopes = shapes.by_scope | {path: [path] for path in shapes.of if shapes.kinds[path] is None}
    for scope in sorted(scopes, key=len):
        paths = scopes[scope]
        while True:
            left = {path: sizes(shapes.of[path], axes[path]) for path in paths}
            position = next((p for p in _POSITIONS if _is_stack(shapes, scope, left, p)), None)
            if position is None:
                break
            for path in paths:
                axes[path] = _without(axes[path], position)
            # A name or a width vouches for one axis. Any further one needs its own witness.
            if not any(_needs_stack(shapes, path, left, position, 2) for path in paths):
                break
    return dataclasses.replace(shapes, own=axes)


def _without(values: tuple[int, ...], position: int) -> tuple[int, ...]:
    return values[:position] + values[position + 1 :]


def _least_rank(shapes: Shapes, path: str) -> int:
    kind = shapes.kinds[path]
    if kind == "kernel" and words.is_conv(path):
        return 3
    # Without widths to go by, an unnamed leaf of rank 2 is a matrix.
    return 1 if kind in ("gain", "bias") or (kind is None and shapes.other) else 2


def _is_stack(shapes: Shapes, scope: str, left: dict[str, Shape], position: int) -> bool:
    if any(len(shape) <= _least_rank(shapes, path) for path, shape in left.items()):
        return False
    if len({shape[position] for shape in left.values()}) > 1:
        return False
    biases = [path for path in left if shapes.kernel_of.get(path) in left]
    if not all(
        _fits_stacked(
            _without(left[shapes.kernel_of[bias]], position), _without(left[bias], position)
        )
        for bias in biases
    ):
        return False
    first = next(iter(left))
    offset = len(shapes.of[first]) - len(left[first])
    if shapes.widths(first, [offset + position]):
        return False
    return (
        any(_needs_stack(shapes, path, left, position, 1) for path in left)
        or _is_named_stack(shapes, scope, left)
        or (not biases and any(_has_only_widths(shapes, p, left[p], position) for p in left))
    )


def _fits(kernel: Shape, bias: Shape) -> bool:
    """Whether a layer without stack axes could have this kernel and this bias."""
    bias, kernel = squeezed(bias), squeezed(kernel)
    return kernel[len(kernel) - len(bias) :] == bias or (len(bias) == 1 and bias[0] in kernel)


def _fits_stacked(kernel: Shape, bias: Shape) -> bool:
    """`_fits`, but for any further stack axes in front, as of experts inside scanned layers."""
    shared = len(bias) > 1 and kernel[0] == bias[0]
    return _fits(kernel, bias) or (shared and _fits_stacked(kernel[1:], bias[1:]))


def _needs_stack(
    shapes: Shapes, path: str, left: dict[str, Shape], position: int, axes: int
) -> bool:
    """Whether this parameter has at least `axes` more axes than its layer could explain."""
    shape, kind = left[path], shapes.kinds[path]
    if kind == "gain":
        # Haiku pads gains to (1, 1, 1, C), whereas a single scanned layer gives (1, D).
        return len(squeezed(shape)) > axes or (len(shape) == 2 and axes == 1)
    if kind == "kernel" and words.is_dense(path) and path not in shapes.bias_of:
        return len(shape) >= 2 + axes
    if kind == "bias" and (kernel := shapes.kernel_of.get(path, "")) in left:
        if words.is_dense(path) and not words.is_qkv(path):
            return len(shape) > axes and len(left[kernel]) == len(shape) + 1
        if axes > 1:
            return not _fits(_without(left[kernel], position), _without(shape, position))
        return not _fits(left[kernel], shape)
    return False


def _is_named_stack(shapes: Shapes, scope: str, left: dict[str, Shape]) -> bool:
    """ "layers" is as often a list of modules as one stacked module, but a list has numbers."""
    children = {path.removeprefix(f"{scope}/").partition("/")[0] for path in left}
    listed = any(child.isdigit() or words.is_stack(child) for child in children)
    untouched = all(len(shape) == len(shapes.of[path]) for path, shape in left.items())
    experts = "experts" in words.split(words.own_name(scope))
    return words.is_stack(scope) and not listed and (untouched or experts)


def _has_only_widths(shapes: Shapes, path: str, shape: Shape, position: int) -> bool:
    """Whether this is a matrix from width to width, with one fixed axis in front."""
    rank = len(shapes.of[path])
    between_widths = len(shapes.widths(path, (rank - 2, rank - 1))) == 2 if rank > 2 else False
    if position or len(shape) != 3 or not between_widths or words.is_conv(path):
        return False
    # So is attention's output, in a model that widens its heads instead of adding more.
    closes = words.is_out(path) and any(map(words.is_qkv, shapes.neighbours(path)))
    return not closes and (shape[0] * shape[1] != shape[2] or words.is_mlp(path))
