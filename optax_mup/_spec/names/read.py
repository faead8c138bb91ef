"""Reads a whole model: layer types first, then names, with the user's rules over both."""

from collections.abc import Collection, Mapping, Sequence

from optax_mup._spec.names import axes, heads
from optax_mup._spec.names.evidence import Reading, Shapes, Unclear
from optax_mup._spec.param import Axes, Shape
from optax_mup._spec.rules import Rule, merge

NO_RULE = Rule()


def read(
    shapes: Shapes,
    typed: Mapping[str, Reading],
    rules: Mapping[str, Rule],
    traced: Collection[str] = (),
) -> dict[str, Reading | Unclear]:
    """`traced` are the paths of `typed` that the forward pass settled, whatever their names.

    Unless that is all of them, `shapes` must come from `stacks.with_own_axes`.
    """
    biases = [path for path in shapes.of if shapes.kinds[path] == "bias" and path not in typed]

    def ruled(path: str, reading: Reading | Unclear) -> Reading | Unclear:
        return _apply(path, shapes.of[path], reading, rules.get(path, NO_RULE))

    readings = {
        path: ruled(path, typed.get(path) or axes.read_leaf(shapes, path))
        for path in shapes.of.keys() - set(biases)
    }
    readings = dict(sorted(readings.items()))
    if len(traced) < len(shapes.of):
        found = heads.read_heads(shapes, readings, rules)
        readings |= {path: reading for path, reading in found.items() if path not in traced}
    # Biases come last, so that one rule for a kernel settles its bias too.
    for path in biases:
        kernel = readings.get(shapes.kernel_of.get(path, ""))
        kernel = kernel if isinstance(kernel, Reading) else None
        readings[path] = ruled(path, axes.read_bias(shapes, path, kernel))
    return readings


def _axes(path: str, shape: Shape, given: int | Sequence[int] | None) -> Axes:
    listed = () if given is None else given if isinstance(given, Sequence) else (given,)
    for axis in listed:
        if axis not in range(-len(shape), len(shape)):
            raise ValueError(
                f"The rule for {path!r} names axis {axis!r}, but its shape is {shape}. Correct the "
                "axis, or narrow the pattern."
            )
    return tuple(axis % len(shape) for axis in listed)


def _apply(path: str, shape: Shape, reading: Reading | Unclear, rule: Rule) -> Reading | Unclear:
    """The reading with the rule's role and axes."""
    in_axes, out_axes = _axes(path, shape, rule.in_axes), _axes(path, shape, rule.out_axes)
    if rule.role is None and not in_axes + out_axes:
        return reading
    known = reading if isinstance(reading, Reading) else None
    keeps_role = known and (known.role not in ("gain", "bias")) == bool(in_axes)
    role = rule.role or (known.role if known and keeps_role else "hidden")
    vector = role in ("gain", "bias")
    if not in_axes + out_axes:
        if known and (known.role == role or (not vector and known.in_axes)):
            in_axes, out_axes = known.in_axes, known.out_axes
        elif vector:
            out_axes = known.out_axes if known and not known.in_axes else (len(shape) - 1,)
        elif len(shape) == 2:
            in_axes, out_axes = (0,), (1,)
        elif isinstance(reading, Unclear) and reading.rule.in_axes is not None:
            return reading._replace(rule=merge(reading.rule, Rule(role)))
    wrong = (role == "bias" and in_axes) or (not vector and not (in_axes and out_axes))
    if wrong or len(set(in_axes + out_axes)) < len(in_axes + out_axes):
        needs = "`out_axes` alone" if role == "bias" else "distinct `in_axes` and `out_axes`"
        raise ValueError(f"The rule for {path!r} (shape {shape}, role {role!r}) needs {needs}.")
    return Reading(role, in_axes, out_axes, "set by a rule")
