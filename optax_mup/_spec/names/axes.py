"""Reads one parameter's role and axes from its name, its siblings and its widths."""

import math
from functools import partial

from optax_mup._spec.names import words
from optax_mup._spec.names.shapes import Shapes, squeezed
from optax_mup._spec.reading import Reading, fan, sizes


def read_leaf(shapes: Shapes, path: str) -> Reading:
    read = partial(Reading, shapes.of[path])
    kind, axes = shapes.kinds[path], shapes.own[path]
    shape = sizes(shapes.of[path], axes)
    if kind == "gain":
        return read("gain", (), axes, "named as a gain")
    if len(axes) < 2:
        return read("bias", (), axes, "a vector with no gain's name")
    if kind == "embedding":
        table = "a position table" if words.is_position_table(path) else "an embedding"
        return read("embedding", axes[:-1], axes[-1:], f"named as {table}")
    if len(axes) == 2:
        return _read_matrix(shapes, path)
    if kind is None and len(squeezed(shape)) < 2:
        return read("bias", (), axes, "a vector padded with axes of length 1")
    return _read_tensor(shapes, path)


def read_bias(shapes: Shapes, path: str, kernel: Reading | None) -> Reading:
    """`kernel` is the final reading of the bias's kernel, if it has one."""
    read = partial(Reading, shapes.of[path])
    axes, shape = shapes.own[path], shapes.of[path]
    if kernel is not None:
        out = sizes(shapes.of[shapes.kernel_of[path]], kernel.out_axes)
        if len(shape) > len(out) and sizes(shape, axes) != out and shape[-len(out) :] == out:
            axes = tuple(range(len(shape)))[-len(out) :]
    elif len(squeezed(sizes(shape, axes))) > 1 and not words.is_qkv(path):
        reason = "a bias with several axes and no kernel in sight may be one vector or a stack"
        return read("bias", (), (len(shape) - 1,), reason, doubt="unknown_axes")
    return read("bias", (), axes, "named as a bias")


def _read_matrix(shapes: Shapes, path: str) -> Reading:
    read = partial(Reading, shapes.of[path])
    first, second = shapes.own[path][:1], shapes.own[path][1:]
    side = shapes.bias_side(path)
    if side == 0:
        return read("hidden", second, first, "(out, in), since its bias fits the first axis")
    if side is None and words.own_name(path) in shapes.out_first:
        return read("hidden", second, first, "(out, in), as the biases of other layers show")
    if shapes.kinds[path] is not None:
        return read("hidden", first, second, "a kernel with two axes")
    if side is None and shapes.widths(path, shapes.own[path]) == second:
        return read("embedding", first, second, "a bare table from a fixed size to a width")
    return read("hidden", first, second, "two axes and no known name, so taken as (in, out)")


def _read_tensor(shapes: Shapes, path: str) -> Reading:
    read = partial(Reading, shapes.of[path])
    axes, shape = shapes.own[path], shapes.own_shape(path)
    bias = shapes.bias_shape(path)
    if bias is not None and 1 < len(bias) < len(shape) and shape[-len(bias) :] == bias:
        cut = len(axes) - len(bias)
        return read("hidden", axes[:cut], axes[cut:], "its bias shows the out axes")
    if words.is_conv(path) or words.is_depthwise(path):
        return _read_conv(shapes, path)
    if bias is not None and len(squeezed(bias)) <= 1 and math.prod(bias) in shape:
        if words.is_out(path):
            return read("hidden", axes[:-1], axes[-1:], "its bias shows the out axis")
        return _read_conv(shapes, path)
    if (reading := _read_attention(shapes, path)) is not None:
        return reading
    reason = "it may be an attention projection, a convolution, or a stack of layers or experts"
    return read("hidden", axes[-2:-1], axes[-1:], reason, doubt="unknown_axes")


def _read_conv(shapes: Shapes, path: str) -> Reading:
    read = partial(Reading, shapes.of[path])
    axes, shape = shapes.own[path], shapes.own_shape(path)
    name = words.own_name(path)
    side = shapes.bias_side(path)
    if name == "weight":
        out = 1 if side == 1 else 0
    elif side == len(axes) - 2 or (name == "w" and words.is_transposed(path)):
        out = len(axes) - 2
    else:
        out = len(axes) - 1
    in_axes, out_axes = axes[:out] + axes[out + 1 :], axes[out : out + 1]
    channels_in = shape[1 - out] if name == "weight" else shape[2 * len(axes) - 3 - out]
    if channels_in > 1 or shape[out] == 1:
        return read("hidden", in_axes, out_axes, "a convolution: its window counts as input")
    if words.is_depthwise(path):
        return read("gain", in_axes, out_axes, "a depthwise convolution: a gain with a window")
    if not shapes.masked and not _is_produced(shapes, path, shape[out]):
        return read("hidden", in_axes, out_axes, "a convolution of a one-channel input")
    reason = (
        "a convolution with one channel per group may be depthwise, as in the rule below, or read "
        "a one-channel input, which takes the role 'hidden'"
    )
    return read("gain", in_axes, out_axes, reason, doubt="unknown_axes")


def _is_produced(shapes: Shapes, path: str, channels: int) -> bool:
    """Whether some other layer could give a depthwise convolution its channels."""
    out = 0 if words.own_name(path) == "weight" else -1
    weights = ("kernel", "embedding")
    others = [shapes.of[p] for p in shapes.samples if p != path and shapes.kinds[p] in weights]
    # A layer that only keeps the number of channels needs them to exist already.
    makers = [s for s in others if len(s) > 1 and s[out] in (channels, 2 * channels)]
    firsts = [s for s in others if len(s) > 2 and s[1 if out == 0 else -2] <= 4]
    embedded = any(shapes.kinds[p] == "embedding" for p in shapes.samples)
    convolved = any(len(s) > 2 for s in others)
    return bool(makers) and (bool(firsts) or embedded or not convolved)


def _read_attention(shapes: Shapes, path: str) -> Reading | None:
    """(D, H, K) or (H, K, D), where a name or the widths say which, and the sizes agree."""
    read = partial(Reading, shapes.of[path])
    axes, shape = shapes.own[path], shapes.own_shape(path)
    near = {p: shapes.own_shape(p) for p in shapes.neighbours(path) if len(shapes.own[p]) > 2}
    opens = read("hidden", axes[:1], axes[1:], "named as a query, key or value: (D, H, K)")
    closes = read("hidden", axes[:-1], axes[-1:], "named as attention's output: (H, K, D)")
    if words.is_qkv(path):
        closed = any(words.is_out(p) and s[-2:] == (shape[-1], shape[0]) for p, s in near.items())
        if closed or shape[0] == math.prod(shape[-2:]):
            return opens
    if words.is_out(path):
        opened = any(words.is_qkv(p) and s[-2:] == shape[:2] for p, s in near.items())
        if len(shape) == 3 and (opened or shape[-1] == math.prod(shape[:2])):
            return closes
    # With a fixed first axis it could as well be four experts from a width to four times that.
    if shapes.widths(path, axes[:1]):
        both = (shapes.of[path], shapes.other[path])
        for reading in (opens, closes):
            if all(fan(s, reading.in_axes) == fan(s, reading.out_axes) for s in both):
                return reading._replace(reason="its in and out sizes agree at both widths")
    return None
