"""Fills a layout's table by names, in passes: each leaf alone, the heads, the biases, the cuts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from optax_mup._spec.amend import rules_by_path, with_role_and_axes
from optax_mup._spec.names import axes, words
from optax_mup._spec.names.doubts import mark_guesses
from optax_mup._spec.names.heads import read_heads
from optax_mup._spec.names.modules import read_modules
from optax_mup._spec.names.shapes import Shapes
from optax_mup._spec.names.stacks import with_own_axes
from optax_mup._spec.patterns import Patterns, match
from optax_mup._spec.reading import Reading, Shape, Table
from optax_mup._spec.rules import NO_RULE, Rule, merge
from optax_mup._trees import Flat, nnx_of


class Outline(NamedTuple):
    """All that names go by. It can be hashed, and holds no array."""

    shapes: tuple[tuple[str, Shape], ...]
    # The paths that `optax.masked` or `optax.partition` has hidden.
    masked: tuple[str, ...]
    # What Equinox and NNX layer types, or the forward pass, have already shown of some paths.
    known: tuple[tuple[str, Reading], ...]


def outline(flat: Flat, model: Any = None) -> Outline:
    """`model` is what `flat` was made from, which shows layer types if it is an NNX module."""
    shapes = {path: tuple(array.shape) for path, array in flat.arrays.items()}
    layers = model if nnx_of(model) else flat.tree if flat.has_equinox else None
    return Outline(tuple(shapes.items()), flat.masked, tuple(read_modules(layers, shapes)))


def read_names(model: Outline, patterns: Patterns, other: Mapping[str, Shape]) -> Table:
    """`other` holds the shapes at another width, if there are any. Traced readings stay as given.

    A leaf is read from its neighbours too, so the roles and axes that rules give count as evidence
    here. That is how a rule for a kernel settles its bias.
    """
    own = dict(model.shapes)
    _check_other_width(own, other)
    shapes = with_own_axes(Shapes(own, dict.fromkeys(model.masked), other))
    by_path = match(patterns, [*own, *model.masked], {})
    table = _read(shapes, dict(model.known), by_path)
    # A pattern such as "role:hidden" can give axes too, once a first reading has found the roles.
    with_axes = by_path | {
        path: merge(by_path.get(path, NO_RULE), Rule(in_axes=x.in_axes, out_axes=x.out_axes))
        for path, x in rules_by_path(table, patterns).items()
        if x.has_axes
    }
    return table if with_axes == by_path else _read(shapes, dict(model.known), with_axes)


def _read(shapes: Shapes, known: Mapping[str, Reading], rules: Mapping[str, Rule]) -> Table:
    def ruled(path: str, reading: Reading) -> Reading:
        return with_role_and_axes(path, reading, rules.get(path, NO_RULE))

    biases = {path for path in shapes.of if shapes.kinds[path] == "bias" and path not in known}
    readings = {
        path: ruled(path, known.get(path) or axes.read_leaf(shapes, path))
        for path in sorted(shapes.of.keys() - biases)
    }
    readings |= read_heads(shapes, {p: x for p, x in readings.items() if not x.doubt}, rules)
    for path in biases:
        kernel = readings.get(shapes.kernel_of.get(path, ""))
        kernel = None if kernel is None or kernel.doubt else kernel
        readings[path] = ruled(path, axes.read_bias(shapes, path, kernel))
    for path, reading in readings.items():
        rule = rules.get(path, NO_RULE)
        if reading.role == "hidden" and not (reading.doubt or rule.splits or rule.frozen):
            readings[path] = _cut(path, reading, len(known[path].out_sizes) if path in known else 0)
        else:
            readings[path] = reading._replace(out_sizes=())
    readings |= mark_guesses(shapes, readings, rules, known)
    readings |= {path: reading for path, reading in known.items() if reading.traced}
    return {**{path: readings[path] for path in shapes.of}, **dict.fromkeys(shapes.masked)}


def _check_other_width(own: Mapping[str, Shape], other: Mapping[str, Shape]) -> None:
    for path, shape in own.items() if other else ():
        if path not in other or len(other[path]) != len(shape):
            raise ValueError(
                f"`other_width` has no parameter {path!r} with {len(shape)} axes. It must be the "
                "same model, with the same depth, at another width."
            )
    if other and all(other[path] == shape for path, shape in own.items()):
        raise ValueError("`other_width` has the model's own shapes. Build it at another width.")


def _cut(path: str, reading: Reading, groups: int) -> Reading:
    """Cuts a matrix that holds several projections, or the `groups` that its layer's type shows.

    Orthogonalised whole, the projection with the largest gradient would take the whole step.
    """
    parts = groups or words.fused_parts(path)
    if parts == 1:
        return reading
    cut = reading.cut(parts)
    if groups:
        return cut._replace(reason=f"{reading.reason}; its type shows {parts} pieces")
    reason = f"{reading.reason}; its name shows {parts} pieces"
    if len(reading.out_axes) > 1:
        clear = reading.shape[reading.out_axes[0]] == parts
        # An axis of its own for gate and up leaves nothing to guess.
        if clear and words.layer_has(path, "gate"):
            return cut._replace(reason=reason)
    else:
        # With grouped queries, the three parts of a QKV are unequal.
        clear = reading.fan_out == 3 * reading.fan_in if parts == 3 else reading.fan_out % 2 == 0
    if clear:
        reason += ", taken as equal runs, though they may interleave or differ in size"
        return cut._replace(reason=reason, doubt="guessed_cut")
    reason += f", but not their sizes; `split_out` takes sizes that add up to {reading.fan_out}"
    return reading._replace(reason=f"{reason}, or 1 to keep it whole", doubt="unknown_cut")
