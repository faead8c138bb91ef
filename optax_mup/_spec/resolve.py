"""Combines inference with the user's rules into one `Leaf` for each parameter."""

import math
import warnings
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from optax_mup._spec.names import heads
from optax_mup._spec.names import axes as infer
from optax_mup._spec.names import modules
from optax_mup._spec.names import words as names
from optax_mup._spec.names import stacks
from optax_mup._spec.param import DEFAULT_SCALES, Axes, Leaf
from optax_mup._spec.names.evidence import Reading, Shape, Shapes, Unclear, fan, sizes
from optax_mup._spec.rules import Layout, Rule, Split, match_rules, merge
from optax_mup._trees import Flat, flatten


def resolve(flat: Flat, layout: Layout) -> list[Leaf]:
    """The leaves of `flat`. The answer depends on paths, shapes and Equinox types alone."""
    if not flat.arrays:
        return []
    whole = flat if layout.model is None else flatten(layout.model)
    shapes = Shapes(_shapes(whole), whole.masked, _other_shapes(whole, layout))
    for path, shape in _shapes(flat).items():
        if shapes.of.get(path) != shape:
            raise ValueError(
                f"The layout's `model` has no parameter {path!r} of shape {shape}. Pass the model "
                "or tree that these parameters come from."
            )
    rules = match_rules(layout, whole)
    typed, pieces = modules.read_modules(
        flat.tree if layout.model is None else layout.model, shapes
    )
    readings = _read(shapes, typed, rules)
    leaves = []
    for path, array in flat.arrays.items():
        rule = rules.get(path, Rule())
        if not rule.frozen and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(
                f"The parameter {path!r} has dtype {array.dtype}, but only real floating-point "
                f"parameters can be trained. Cast it, or add the rule {_show(path, _FROZEN)}."
            )
        reading = readings[path]
        if isinstance(reading, Unclear):
            if not rule.frozen and array.size:
                raise _refusal(shapes, layout, path, reading)
            reading = Reading("bias", (), tuple(range(array.ndim)), "not trained")
        leaves.append(_leaf(path, shapes.of[path], reading, rule, pieces.get(path), layout))
    return leaves


def resolve_at_init(flat: Flat, layout: Layout) -> list[Leaf]:
    """`resolve`, with the warning that should come once and not at every step."""
    leaves = resolve(flat, layout)
    if warning := headless_warning(flat, leaves):
        warnings.warn(warning, stacklevel=1)
    return leaves


_FROZEN = Rule(frozen=True)


def _shapes(flat: Flat) -> dict[str, Shape]:
    return {path: tuple(array.shape) for path, array in flat.arrays.items()}


def _other_shapes(whole: Flat, layout: Layout) -> dict[str, Shape]:
    if layout.other_width is None:
        return {}
    own, other = _shapes(whole), _shapes(flatten(layout.other_width))
    for path, shape in own.items():
        if path not in other or len(other[path]) != len(shape):
            raise ValueError(
                f"`other_width` has no parameter {path!r} with {len(shape)} axes. It must be the "
                "same model, with the same depth, at another width."
            )
    if all(other[path] == shape for path, shape in own.items()):
        raise ValueError("`other_width` has the model's own shapes. Build it at another width.")
    return other


def _read(
    shapes: Shapes, typed: Mapping[str, Reading], rules: Mapping[str, Rule]
) -> dict[str, Reading | Unclear]:
    own = stacks.own_axes(shapes)
    biases = [path for path in shapes.of if shapes.kinds[path] == "bias" and path not in typed]

    def ruled(path: str, reading: Reading | Unclear) -> Reading | Unclear:
        return _apply(path, shapes.of[path], reading, rules.get(path, Rule()))

    readings = {
        path: ruled(path, typed.get(path) or infer.read_leaf(shapes, own, path))
        for path in shapes.of.keys() - set(biases)
    }
    readings = dict(sorted(readings.items()))
    readings |= heads.read_heads(shapes, readings, rules)
    # Biases come last, so that one rule for a kernel settles its bias too.
    for path in biases:
        kernel = readings.get(shapes.kernel_of.get(path, ""))
        kernel = kernel if isinstance(kernel, Reading) else None
        readings[path] = ruled(path, infer.read_bias(shapes, own, path, kernel))
    return readings


def _axes(path: str, shape: Shape, axes: int | Sequence[int] | None) -> Axes:
    listed = () if axes is None else axes if isinstance(axes, Sequence) else (axes,)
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


def _cut(path: str, name: str, split: Split | None, lengths: Shape) -> tuple[int, ...]:
    """The sizes of the pieces of axes with these lengths."""
    total = math.prod(lengths)
    if split == "heads" and len(lengths) < 2:
        raise ValueError(
            f"`{name}='heads'` needs an axis of heads, which {path!r} lacks. Give their number."
        )
    split = total // lengths[-1] if isinstance(split, str) else split or 1
    pieces = tuple(split) if isinstance(split, Sequence) else (total // split,) * split
    if sum(pieces) != total:
        raise ValueError(
            f"`{name}={split}` does not fit {path!r}, which has {total} features on that side. "
            f"Give a number that divides {total}, or sizes that add up to it."
        )
    return pieces


def _fused_pieces(path: str, shape: Shape, reading: Reading) -> int:
    """Orthogonalised whole, the projection with the largest gradient would take the whole step."""
    parts = names.fused_parts(path)
    fan_in, fan_out = fan(shape, reading.in_axes), fan(shape, reading.out_axes)
    if len(reading.out_axes) > 1:
        clear = shape[reading.out_axes[0]] == parts
    else:
        # With grouped queries, the three parts of a QKV are unequal.
        clear = fan_out == 3 * fan_in if parts == 3 else fan_out % parts == 0
    if parts > 1 and not clear:
        raise ValueError(
            f"{path!r} (shape {shape}) is named as {parts} fused projections, but their sizes "
            f"cannot be told. Add the rule {{{path!r}: mup.Rule(split_out=(...))}} with sizes that "
            f"add up to {fan_out}, or with `split_out=1` to keep it whole."
        )
    return parts


def _leaf(
    path: str, shape: Shape, reading: Reading, rule: Rule, pieces: int | None, layout: Layout
) -> Leaf:
    role, in_axes, out_axes, reason = reading
    split_out = rule.split_out
    if role == "hidden" and split_out is None and rule.split_in is None and not rule.frozen:
        split_out = pieces or _fused_pieces(path, shape, reading)
        if split_out > 1:
            reason += f"; its {'type' if pieces else 'name'} shows {split_out} pieces"
    in_sizes = _cut(path, "split_in", rule.split_in, sizes(shape, in_axes))
    out_sizes = _cut(path, "split_out", split_out, sizes(shape, out_axes))
    if (len(in_sizes) > 1) + (len(out_sizes) > 1) > (role == "hidden"):
        raise ValueError(
            f"{path!r} (role {role!r}) cannot be split so: only a hidden matrix can, and only on "
            "one side. Narrow the pattern, or drop the split."
        )
    return Leaf(
        path,
        shape,
        role,
        in_axes,
        out_axes,
        in_sizes,
        out_sizes,
        scale=float(rule.scale or DEFAULT_SCALES.get(role, 1.0)),
        radius=rule.radius if isinstance(rule.radius, str | None) else float(rule.radius),
        lr_multiplier=float(rule.lr_multiplier or 1.0),
        frozen=bool(rule.frozen),
        constrained=rule.constrained is not False,
        step_scaling=layout.step_scaling,
        reason=reason,
    )


def _show(path: str, rule: Rule) -> str:
    return f"{{{path!r}: mup.{rule!r}}}"


def _refusal(shapes: Shapes, layout: Layout, path: str, unclear: Unclear) -> ValueError:
    if shapes.masked:
        more = " Some leaves are masked: `mup.Layout(model=params)` shows the whole tree."
    elif layout.model is None and layout.other_width is None:
        more = " `mup.Layout(model=nnx_model)` or `mup.Layout(other_width=...)` may also settle it."
    else:
        more = ""
    return ValueError(
        f"Cannot tell what {path!r} (shape {shapes.of[path]}) is: {unclear.reason}. Pass "
        f"`layout={_show(path, unclear.rule)}`, adjusted to fit.{more}"
    )


def headless_warning(flat: Flat, leaves: Sequence[Leaf]) -> str | None:
    """A tied head leaves no trace in the tree, and a missed head would look the same."""
    tables = [
        leaf.path
        for leaf in leaves
        if leaf.role == "embedding"
        and not names.is_position_table(leaf.path)
        and leaf.reason != "set by a rule"
    ]
    if not tables or flat.masked or any(leaf.role == "head" for leaf in leaves):
        return None
    return (
        f"{tables[0]!r} is an embedding, but the model seems to have no head. If the head is tied "
        "to it, scale the logits by 1 / width in the model. If there is a separate head, give it "
        f"`mup.Rule(role='head')`. To end this warning, add {_show(tables[0], Rule('embedding'))}."
    )
