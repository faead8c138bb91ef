"""Compares what a layout says of one parameter with what was measured at its sites."""

import math
from typing import Literal, NamedTuple

from optax_mup._spec.param import DEFAULT_SCALES, ParamSpec
from optax_mup._spec.rules import Rule
from optax_mup._tools.measured.probes import Halves, Sizes, long_axes
from optax_mup._tools.measured.sites import Site

# Overlaps between these two decide nothing. A norm over a whole matrix gives such a one.
_APART, _TOGETHER = 0.02, 0.4
# A scale that is off by no more than this may be a choice, and costs little.
MOST_OFF = 4.0
# A matrix of set values that is this small on a side is a table of coefficients, and no layer.
_LEAST_SIDE = 8

# "scanned" and "absent" are axes of which the layer takes one slice, in a scan or otherwise.
# The halves of a "window" share both inputs and outputs, as do those of LoRA's inner axis.
Axis = Literal["summed", "window", "output", "separate", "scanned", "absent", "unclear"]


class Measured(NamedTuple):
    site: Site
    axes: dict[int, Axis]
    # Whether what the parameter meets is a one-hot or a softmax, which picks rows.
    one_hot: bool = False

    def named(self, *kinds: Axis) -> tuple[int, ...]:
        return tuple(axis for axis, kind in self.axes.items() if kind in kinds)


def read_axes(site: Site, halves: Halves | None) -> dict[int, Axis]:
    axes = long_axes(site.way[0])
    if halves is None:
        return dict.fromkeys(axes, "unclear")
    scans = sum(x.op == "scanned" and x.inputs[0].shape[0] > 1 for x in site.way)
    # A scan steps along the first axes of what it is given, unless that was first rearranged.
    direct = all(x.op == "scanned" for x in site.way[1 : scans + 1])

    def kind(place: int, present: bool, outputs: float, inputs: float) -> Axis:
        if not present:
            return "scanned" if place < scans and direct else "absent"
        if outputs < _APART:
            return "separate" if inputs < _APART else "output"
        if outputs > _TOGETHER:
            return "window" if inputs > _APART else "summed"
        return "unclear"

    return {axis: kind(i, *own) for i, (axis, *own) in enumerate(zip(axes, *halves, strict=True))}


def _fits(spec: ParamSpec, traced: ParamSpec, measured: Measured) -> bool:
    site, named = measured.site, measured.named
    ins, outs, stack = set(spec.in_axes), set(spec.out_axes), set(spec.stack_axes)
    # If no change had any effect, as below a quantiser's first step, nothing was learned.
    if site.kind == "opaque" or (len(named("absent")) == len(measured.axes) > 1):
        return True
    if spec.role != "gain" and (ins | outs) & set(named("scanned")):
        return False
    # Experts' outputs are summed too, but under gates that add up to 1, which only a trace shows.
    stack -= set(traced.stack_axes if traced.hidden else ())
    if outs & set(named("summed")) or stack & set(named("summed", "window")):
        return False
    multiplies = site.kind in ("product", "multiply")
    match spec.role:
        case "gain":
            dense = site.kind == "product" and not site.is_convolution and named("summed")
            return multiplies and not (dense and outs & set(named("output")))
        case "bias":
            return site.kind == "add" or (site.kind == "lookup" and not outs & set(named("absent")))
        case "embedding":
            if site.kind == "lookup":
                return not outs & set(named("absent")) and not ins & set(named("output"))
            return (
                not multiplies
                or measured.one_hot
                or (site.kind == "multiply" and not _meets_data(site))
            )
    # A convolution's window may lie over padding, or spread out as in a transposed one.
    if site.is_convolution:
        return True
    apart = ins & set(named("output", "separate", "absent")) or outs & set(named("separate"))
    return multiplies and site.end.op != "mul" and not apart


def _meets_data(site: Site) -> bool:
    return bool(site.other and site.other.outside)


def fits(spec: ParamSpec, traced: ParamSpec, sites: list[Measured]) -> bool:
    """`traced` is the parameter's spec without the user's rules. One site that fits is enough."""
    if spec.reading.preset or (spec.role == "bias" and not spec.constrained):
        return spec.role != "bias" or not any(map(_is_layer, sites))
    if spec.role in ("embedding", "bias") and _stands_in(spec, sites):
        return True
    return not sites or any(_fits(spec, traced, measured) for measured in sites)


def _stands_in(spec: ParamSpec, sites: list[Measured]) -> bool:
    """Whether it is the input of another matrix, as a table of learned queries is.

    The first of LoRA's factors looks the same, but the data are then summed over its rows.
    """
    products = [x for x in sites if x.site.kind == "product"]
    summed = {axis for x in products if _meets_data(x.site) for axis in x.named("summed")}
    return not all(_meets_data(x.site) for x in products) and summed.isdisjoint(spec.in_axes)


def _is_layer(measured: Measured) -> bool:
    shape = measured.site.way[0].shape
    sides = (math.prod(shape[a] for a in measured.named(kind)) for kind in ("summed", "output"))
    is_product = measured.site.kind == "product" and _meets_data(measured.site)
    # The spread of a weight's noise is a set value, though it is as large as that weight.
    is_spread = any(x.random for x in measured.site.sides)
    return is_product and not is_spread and min(sides) >= _LEAST_SIDE


def as_rule(measured: Measured) -> Rule:
    """The reading that one site gives."""
    named, rank = measured.named, len(measured.site.way[0].shape)
    outs = named("output", "window", "unclear") or (rank - 1,)
    if measured.site.kind == "lookup" and named("absent"):
        return Rule("embedding", in_axes=named("absent"), out_axes=outs)
    if measured.site.is_convolution and named("output"):
        ins = named("summed", "window", "unclear", "absent")
        return Rule("hidden", in_axes=ins, out_axes=named("output"))
    if named("summed"):
        return Rule("hidden", in_axes=named("summed"), out_axes=outs)
    role = "bias" if measured.site.kind == "add" else "gain"
    return Rule(role, out_axes=named("output", "separate", "unclear") or None)


def in_words(measured: Measured) -> str:
    verbs = {"product": "multiplies", "multiply": "multiplies", "add": "is added to"}
    kind, named = measured.site.kind, measured.named
    parts = ["it is looked up" if kind == "lookup" else f"it {verbs[kind]} an activation"]
    meanings: dict[str, tuple[int, ...]] = {
        "is summed over": named("summed", "window"),
        "gives separate outputs": named("output"),
        "has separate inputs and outputs": named("separate"),
        "is taken one slice at a time": named("scanned", "absent"),
    }
    parts += [f"axis {axis} {text}" for text, axes in meanings.items() for axis in axes]
    return ", ".join(parts)


def off_by(spec: ParamSpec, traced: ParamSpec, sizes: Sizes | None) -> float:
    """How many times too far a step of one unit moves its layer's output. It is 1 within reason.

    The scale may hold the factors that the trace found, or may leave them out on purpose.
    """
    multiplier = float(sizes.multiplier) if sizes and 0 < sizes.multiplier < math.inf else 1
    if traced.role == "head":
        # A large number on a head's output gives the targets' units, or a temperature.
        multiplier = 1 if traced.reading.factor("targets") != 1 else min(multiplier, 1)
    plain = DEFAULT_SCALES.get(traced.role, 1) * traced.reading.factor("constant")
    # A head's 8 on a branch that depth has scaled down is no such choice.
    rights = (traced.scale,) if spec.role == "head" != traced.role else (traced.scale, plain)
    ratios = [spec.scale * multiplier / right for right in rights]
    between = min(ratios) <= MOST_OFF and max(ratios) >= 1 / MOST_OFF
    return 1 if between else ratios[0]


def loses_factor(spec: ParamSpec, sizes: Sizes | None) -> bool:
    """Whether its scale holds a muP factor that the model then divides out."""
    holds = any(x.kind in ("depth", "attention", "tied") for x in spec.reading.factors)
    return holds and sizes is not None and sizes.follows < _APART
