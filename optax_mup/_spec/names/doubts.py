"""Marks the readings that rest on too little, so that they draw a warning. It changes none."""

import math
from collections.abc import Collection, Iterator, Mapping

from optax_mup._spec.names import words
from optax_mup._spec.names.heads import token_tables
from optax_mup._spec.names.shapes import Shapes, squeezed
from optax_mup._spec.reading import Reading, sizes
from optax_mup._spec.rules import NO_RULE, Rule

_NO_HEAD = (
    "the model seems to have no head. If it is tied to this table, scale the logits by 1 / width. "
    "If it is a layer of its own, give it `mup.Rule(role='head')`"
)


def mark_guesses(
    shapes: Shapes,
    readings: Mapping[str, Reading],
    rules: Mapping[str, Rule],
    typed: Collection[str],
) -> dict[str, Reading]:
    """A layer's type settles its axes, but not how it fits the other layers."""
    # A masked layer might read or make any size.
    found = {} if shapes.masked else dict(_misfits(readings))
    found |= {path: why for path, why in _weak(shapes, readings) if path not in typed}
    return {
        path: readings[path]._replace(reason=f"{readings[path].reason}; {why}", doubt="guessed")
        for path, why in found.items()
        if not (readings[path].doubt or rules.get(path, NO_RULE).settles)
    }


def _weak(shapes: Shapes, readings: Mapping[str, Reading]) -> Iterator[tuple[str, str]]:
    """The leaves whose own name and shape allow another reading."""
    # A real stack of layers holds both matrices and vectors.
    stacked = {True: set(), False: set()}
    for reading in readings.values():
        stacked[bool(reading.in_axes)].update(sizes(reading.shape, reading.stack_axes))
    # The names of kernels of which at least one is (out, in), as its bias shows.
    turned = {words.own_name(path) for path in readings if shapes.bias_side(path) == 0}
    for path, reading in readings.items():
        name, kind, shape = words.own_name(path), shapes.kinds[path], shapes.own_shape(path)
        stack = set(sizes(reading.shape, reading.stack_axes)) - (stacked[True] & stacked[False])
        # PyTorch and Equinox put the output first, and others who use their names put it last.
        either_way = name in turned or words.has(name, "weight", "weights")
        either_way |= bool(stack) and words.has(name, "w")
        has_witness = name in shapes.out_first or shapes.bias_side(path) is not None
        if math.prod(shape) == 1 and path not in shapes.kernel_of:
            yield path, "a lone number may be set on purpose, and need `constrained=False`"
        elif stack and not (shapes.other or words.has(path, "expert", "experts", "moe")):
            yield path, "what is taken for a stack of layers may be one matrix"
        elif kind == "gain" and len(squeezed(shape)) > 1:
            yield path, "but it is shaped like a matrix"
        elif kind is None and not (shapes.other or words.has(path, "lora", "cls", "token")):
            yield path, "that is a guess from its shape"
        elif kind == "kernel" and either_way and not has_witness:
            yield path, "no bias shows whether it is (in, out) or (out, in)"


def _misfits(readings: Mapping[str, Reading]) -> Iterator[tuple[str, str]]:
    """The matrices whose sizes do not meet those of the other layers."""
    tables = token_tables(readings)
    matrices = {path: x for path, x in readings.items() if x.role in ("hidden", "head")}
    if not any(x.role == "head" for x in matrices.values()):
        yield from dict.fromkeys(tables, _NO_HEAD).items()
    made = {size for x in readings.values() for size in (x.fan_out, *x.out_sizes)}
    read = {size for x in matrices.values() for size in (x.fan_in, *sizes(x.shape, x.in_axes))}
    read |= {x.fan_out for x in readings.values() if x.role in ("gain", "embedding")}
    for path, x in matrices.items():
        # Attention, a router, and a convolution that is flattened hand on sizes of their own.
        to_heads = words.is_qkv(path) and x.fan_out > 1
        inner = to_heads or words.has(path, "router", "gate") or len(x.in_axes) > 1
        if x.role == "head" and x.fan_in == x.fan_out:
            yield path, "but it is square, and may feed a later layer"
        elif tables and len(x.in_axes) == 1 and x.fan_in not in made:
            yield path, "no layer makes its input, so it may be (out, in)"
        elif x.role == "hidden" and len(matrices) > 1 and not inner and x.fan_out not in read:
            yield path, "no layer reads its output, so it may be a head, or several fused matrices"
