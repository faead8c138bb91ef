"""Cuts a matrix whose name says that it holds several projections."""

from optax_mup._spec.names import words
from optax_mup._spec.names.evidence import Reading, Shapes, Unclear, fan
from optax_mup._spec.rules import Rule


def pieces_by_name(shapes: Shapes, path: str, reading: Reading) -> int | Unclear:
    """Orthogonalised whole, the projection with the largest gradient would take the whole step."""
    parts, shape = words.fused_parts(path), shapes.of[path]
    if parts == 1:
        return 1
    fan_in, fan_out = fan(shape, reading.in_axes), fan(shape, reading.out_axes)
    if len(reading.out_axes) > 1:
        clear = shape[reading.out_axes[0]] == parts
    else:
        # With grouped queries, the three parts of a QKV are unequal.
        clear = fan_out == 3 * fan_in if parts == 3 else fan_out % parts == 0
    if clear:
        return parts
    return Unclear(
        f"it is named as {parts} fused projections, but their sizes cannot be told; `split_out` "
        f"takes sizes that add up to {fan_out}, or 1 to keep it whole",
        _likely_cut(shapes, path, reading, parts),
    )


def _likely_cut(shapes: Shapes, path: str, reading: Reading, parts: int) -> Rule:
    shape, out_axes = shapes.of[path], reading.out_axes
    if own := [axis for axis in out_axes if shape[axis] == parts][: len(out_axes) - 1]:
        # Slices along a stack axis are separate parameters, just as pieces are.
        rest = tuple(axis for axis in out_axes if axis != own[0])
        return Rule(in_axes=reading.in_axes, out_axes=rest, split_out=1)
    # The queries are as many as the features that attention's output layer reads.
    queries, total = fan(shape, reading.in_axes), fan(shape, out_axes)
    for other in shapes.neighbours(path):
        size = fan(shapes.of[other], shapes.own[other])
        if words.is_out(other) and len(shapes.own[other]) > 1 and queries and size % queries == 0:
            queries = size // queries
            break
    keys, odd = divmod(total - queries, 2)
    fits = parts == 3 and min(queries, keys) > 0 and not odd
    return Rule(split_out=(queries, keys, keys) if fits else 1)
