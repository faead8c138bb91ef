"""Applies a layout's rules to its table of readings, which gives each parameter its `ParamSpec`."""

import math
import re
import statistics
from collections.abc import Sequence

import numpy as np

from optax_mup._spec.param import (
    DEFAULT_SCALES,
    ParamSpec,
    ShardingHint,
    StepScaling,
    piece_labels,
    recipe_factor,
)
from optax_mup._spec.patterns import Patterns, match
from optax_mup._spec.reading import Axes, Factor, Reading, Role, Shape, Table, sizes
from optax_mup._spec.rules import NO_RULE, Rule, Split

_VECTORS = ("gain", "bias")
# The doubts that leave open what a parameter is, and those that leave open only its pieces.
_UNREAD = ("unknown_axes", "unknown_role")
_OPEN_CUT = ("guessed_cut", "unknown_cut")


def amend(table: Table, patterns: Patterns, step_scaling: StepScaling) -> dict[str, ParamSpec]:
    rules = rules_by_path(table, patterns)
    return {
        path: _spec(path, reading, rules.get(path, NO_RULE), step_scaling)
        for path, reading in table.items()
        if reading
    }


def rules_by_path(table: Table, patterns: Patterns) -> dict[str, Rule]:
    """A pattern such as "role:head" selects by the roles that the patterns for paths leave."""
    by_path, roles = match(patterns, list(table), {}), dict[str, Role]()
    for path, reading in table.items():
        reading = reading and with_role_and_axes(path, reading, by_path.get(path, NO_RULE))
        if reading and reading.doubt not in _UNREAD:
            roles[path] = reading.role
    return match(patterns, list(table), roles)


def _axes(path: str, shape: Shape, given: int | Sequence[int] | None) -> Axes:
    listed = () if given is None else given if isinstance(given, Sequence) else (given,)
    for axis in listed:
        if axis not in range(-len(shape), len(shape)):
            raise ValueError(
                f"The rule for {path!r} names axis {axis!r}, but its shape is {shape}. Correct the "
                "axis, or narrow the pattern."
            )
    return tuple(axis % len(shape) for axis in listed)


def with_role_and_axes(path: str, reading: Reading, rule: Rule) -> Reading:
    """A rule may give the role, the axes or both. The reading supplies whichever it leaves out."""
    shape, known = reading.shape, reading.doubt != "unknown_axes"
    in_axes, out_axes = _axes(path, shape, rule.in_axes), _axes(path, shape, rule.out_axes)
    if rule.role is None and not in_axes + out_axes:
        return reading
    axes_fit_role = known and (reading.role not in _VECTORS) == bool(in_axes)
    role = rule.role or (reading.role if axes_fit_role else "hidden")
    vector = role in _VECTORS
    if not in_axes + out_axes:
        if known and (reading.role == role or (not vector and reading.in_axes)):
            in_axes, out_axes = reading.in_axes, reading.out_axes
        elif vector:
            out_axes = reading.out_axes if known and not reading.in_axes else (len(shape) - 1,)
        elif len(shape) == 2:
            in_axes, out_axes = (0,), (1,)
        elif not known and reading.in_axes:
            return reading._replace(role=role)
    wrong = (role == "bias" and in_axes) or (not vector and not (in_axes and out_axes))
    if wrong or len(set(in_axes + out_axes)) < len(in_axes + out_axes):
        needs = "`out_axes` alone" if role == "bias" else "distinct `in_axes` and `out_axes`"
        raise ValueError(f"The rule for {path!r} (shape {shape}, role {role!r}) needs {needs}.")
    reading = reading._replace(role=role, in_axes=in_axes, out_axes=out_axes)
    cut_is_open = reading.doubt in _OPEN_CUT and role == "hidden"
    if cut_is_open or (reading.doubt == "unknown_role" and not rule.role):
        return reading
    return reading._replace(reason="set by a rule", doubt=None)


def _settled(reading: Reading, rule: Rule, frozen: bool) -> Reading:
    """Drops a doubt that the rule settles, or that is moot because the leaf is not trained."""
    if frozen or not math.prod(reading.shape):
        if reading.doubt in _UNREAD:
            every = tuple(range(len(reading.shape)))
            return Reading(reading.shape, "bias", (), every, "not trained")
        return reading._replace(doubt=None)
    if reading.doubt in _OPEN_CUT:
        settled = rule.splits
    else:
        # A vector that is left unbounded, or is given a radius, has been looked at.
        spared = rule.constrained is False or rule.radius is not None
        settled = reading.doubt == "guessed" and spared and not reading.in_axes
    return reading._replace(doubt=None) if settled else reading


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


def _factors(read: Reading, out_sizes: tuple[int, ...], interleave: int) -> tuple[Factor, ...]:
    """The factors of these pieces. One that spans several that were read takes their least."""
    if (out_sizes, interleave) == (read.out_sizes, read.interleave):
        return read.factors
    if sum(out_sizes) != sum(read.out_sizes):
        return tuple(x._replace(values=(min(x.values),) * len(out_sizes)) for x in read.factors)
    old, new = piece_labels(read.out_sizes, read.interleave), piece_labels(out_sizes, interleave)
    factors = []
    for factor in read.factors:
        least = np.full(len(out_sizes), math.inf)
        np.minimum.at(least, new, np.array(factor.values)[old])
        factors.append(factor._replace(values=tuple(least.tolist())))
    return tuple(factors)


def _layer_multipliers(path: str, rule: Rule, stack: Shape) -> tuple[float, tuple[float, ...]]:
    """The factor of the whole leaf, and those of its scanned layers."""
    given = rule.layer_multiplier or 1.0
    if not isinstance(given, Sequence):
        return given, ()
    if stack[:1] != (len(given),):
        has = f"stacks {stack[0]} layers" if stack else "has no stack axis"
        raise ValueError(
            f"`layer_multiplier` has {len(given)} numbers, but {path!r} {has}. Give one for each "
            "scanned layer. Separate layers take a rule each, with a single number."
        )
    return 1.0, tuple(given)


def _spec(path: str, read: Reading, rule: Rule, step_scaling: StepScaling) -> ParamSpec:
    frozen = read.frozen if rule.frozen is None else rule.frozen
    new = _settled(with_role_and_axes(path, read, rule), rule, frozen)
    shape, hidden = new.shape, new.role == "hidden"

    split_out, interleave = rule.split_out, 1
    if hidden and read.out_sizes and new.out_axes == read.out_axes and not rule.splits:
        split_out, interleave = read.out_sizes, read.interleave
    in_sizes = _cut(path, "split_in", rule.split_in, sizes(shape, new.in_axes))
    out_sizes = _cut(path, "split_out", split_out, sizes(shape, new.out_axes))
    cut_in, cut_out = len(in_sizes) > 1, len(out_sizes) > 1
    if (cut_in and cut_out) or ((cut_in or cut_out) and not hidden):
        raise ValueError(
            f"{path!r} (role {new.role!r}) cannot be split so: only a hidden matrix can, and only "
            "on one side. Narrow the pattern, or drop the split."
        )

    factors = () if rule.scale else _factors(read, out_sizes, interleave)
    by_piece = [math.prod(x.values[i] for x in factors) for i in range(len(out_sizes))]
    # `scale` takes the factor that most pieces share. A tie goes to the last, since the piece with
    # a factor of its own is the query, which comes first.
    usual = statistics.mode(reversed(by_piece))
    new = new._replace(factors=factors, preset=read.preset and rule.role is None)
    whole, by_layer = _layer_multipliers(path, rule, sizes(shape, new.stack_axes))
    # Small targets shorten a head's steps but leave its bound, since later ones may be larger. And
    # a first layer needs room for its start, with steps as long as any other matrix takes.
    small = min(new.factor("targets"), 1.0)
    step = small / new.factor("first_layer") / new.factor("angles")
    return ParamSpec(
        path,
        shape,
        new.role,
        new.in_axes,
        new.out_axes,
        new.stack_axes,
        in_sizes,
        out_sizes,
        interleave=interleave,
        offset=read.offset if new.role == "gain" else 0.0,
        scale=(rule.scale or DEFAULT_SCALES.get(new.role, 1.0)) * usual / small,
        piece_scales=tuple(own / usual for own in by_piece) if len(set(by_piece)) > 1 else (),
        recipe_factor=recipe_factor(new, step_scaling),
        radius=rule.radius,
        lr_multiplier=(rule.lr_multiplier or 1.0) * whole * step,
        layer_multipliers=by_layer,
        decay_multiplier=rule.decay_multiplier,
        frozen=frozen,
        constrained=not read.preset if rule.constrained is None else rule.constrained,
        step_scaling=step_scaling,
        reason=new.reason,
        reading=new,
        # The same parameter of every layer has one path, but for its numbers.
        sharding_hint=ShardingHint(
            re.sub(r"\d+", "", path), bool(re.search("expert|moe", path, re.I))
        ),
    )
