"""Shows how each parameter will be treated, and why."""

import collections
from collections.abc import Iterable
from typing import Any

from optax_mup._spec import LayoutLike, ParamSpec, as_layout, doubt_warning, specs_of
from optax_mup._spec.reading import Factor, FactorKind
from optax_mup._tables import Text, table
from optax_mup._trees import flatten

_HEADER = ("parameter", "shape", "role", "in", "out", "stack", "fans", "unit", "recipe", "why")

_CAUSES: dict[FactorKind, str] = {
    "constant": "the model's constant {:.4g}",
    "attention": "attention with heads of {:g}",
    "depth": "a depth of {:g} residual branches",
    "tied": "logits tied at width {:g}",
    "beside_tied": "an input that the tied logits share",
    "normalised": "a weight norm that leaves entries of size {:.4g}",
    "first_layer": "room to start level on {:g} raw inputs",
    "angles": "room for angles of size {:g}",
    "author": "its author's first values, which multiply raw inputs by {:g}",
    "inputs": "inputs of size {:g}",
    "outputs": "a first layer's outputs of size {:g}",
    "targets": "targets of size {:g}",
}

_MODEL_DUTIES = """\
For muP, pass `layout=mup.infer_layout(forward, params, batch)`, or make the model do these:
- Scale attention logits by 1 / head size. Flax's attention uses 1 / sqrt(head size).
- If the head is tied to the embedding, scale the logits by 1 / width.
- Do not multiply the embedding by sqrt(width).
- For transfer over depth, scale each residual branch by 1 / layers."""

_NO_HEAD = (
    "There is no head: if the model has an output layer, it is treated as a hidden matrix. That is "
    "valid muP, but it caps the outputs' RMS at the radius times that of the layer's input. For "
    "logits, give it `mup.Rule(role='head')`, or pass `mup.Layout(other_width=...)`."
)


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))


def _axes(axes: tuple[int, ...]) -> str:
    return ",".join(map(str, axes)) or "-"


def _factor(factor: Factor) -> str:
    values = factor.values if len(set(factor.values)) > 1 else factor.values[:1]
    cause = _CAUSES[factor.kind].format(factor.size)
    return f"x {'/'.join(f'{x:.4g}' for x in values)} for {cause}"


def _row(spec: ParamSpec) -> list[str]:
    pieces = spec.pieces
    fans = _distinct(f"{piece.fan_in}->{piece.fan_out}" for piece in pieces)
    by_layer = "/".join(f"{x:.3g}" for x in spec.layer_multipliers)
    settings = {
        f"interleaved in {spec.interleave} groups": spec.interleave > 1,
        f"used as {spec.offset:g} + g": spec.offset != 0,
        **dict.fromkeys(map(_factor, spec.reading.factors), True),
        f"scale {spec.scale:g}": spec.scale != 1,
        f"radius {spec.radius}": spec.radius is not None,
        f"learning rate x {spec.lr_multiplier:g}": spec.lr_multiplier != 1,
        f"by layer x {by_layer}": bool(by_layer),
        f"weight decay x {spec.decay_multiplier or 0:g}": spec.decay_multiplier is not None,
        f"{spec.step_scaling} step": spec.hidden and spec.step_scaling != "mup",
        "frozen": spec.frozen,
        "unconstrained": not spec.constrained,
        "in doubt": bool(spec.reading.doubt),
    }
    return [
        spec.path or "(the array)",
        str(spec.shape),
        spec.role,
        *map(_axes, (spec.in_axes, spec.out_axes, spec.stack_axes)),
        fans if len(pieces) == 1 else f"{len(pieces)} pieces: {fans}",
        _distinct(f"{piece.unit:.4g}" for piece in pieces),
        _distinct(f"{piece.unit * spec.recipe_factor:.4g}" for piece in pieces),
        "; ".join([spec.reason, *(text for text, applies in settings.items() if applies)]),
    ]


def _factors(specs: Iterable[ParamSpec]) -> str:
    paths = collections.defaultdict(list)
    for spec in specs:
        for factor in spec.reading.factors:
            paths[_factor(factor)].append(spec.path)
    lines = [
        f"- {factor}: {own[0]}" + (f" and {len(own) - 1} more" if own[1:] else "")
        for factor, own in paths.items()
    ]
    title = "The scales hold these muP factors, so the model needs no edit for them:"
    return "\n".join([title, *lines]) if lines else "The scales hold no muP factor of the model."


def describe(params: Any, *, layout: LayoutLike = None) -> str:
    """A table of each parameter's role, axes, fans and unit, with the reason for the choice.

    The unit is the norm of a step at learning rate 1, and of a bound at radius 1. `mup.recipe` uses
    larger units for some parameters, which the column "recipe" gives.

    It reads only shapes, so the result of `jax.eval_shape` will do. With a layout from
    `infer_layout` it shows each muP factor that was found. Otherwise it says which readings by name
    are in doubt, and ends with what the model itself must do.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> print(mup.describe({"up": {"kernel": jnp.zeros((8, 32))}}).split("\\n\\n")[0])
      parameter  shape    role    in  out  stack  fans   unit  recipe  why
      up/kernel  (8, 32)  hidden  0   1    -      8->32  2     2       a kernel with two axes
    """
    flat, layout = flatten(params), as_layout(layout)
    specs = specs_of(flat, layout)
    warning = doubt_warning(specs)
    roles = {spec.role for spec in specs}
    if any(spec.reading.traced for spec in specs):
        notes = [_factors(specs)]
    else:
        notes = ["" if roles & {"head", "embedding"} else _NO_HEAD, _MODEL_DUTIES]
    parts = [table(_HEADER, list(map(_row, specs))), warning and f"Warning: {warning}", *notes]
    return Text("\n\n".join(filter(None, parts)))
