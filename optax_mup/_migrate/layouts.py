"""Layouts of formats 1 and 2, as JSON and as pickles.

They held no table, but the evidence for one under `model`: every shape, what layer types showed
(`typed`), and in format 2 what the forward pass showed (`traced`). Names filled in the rest.
"""

import re
from typing import Any

from optax_mup._spec import layout_json
from optax_mup._spec.layout_json import Parts, as_list, as_object, as_reading, as_shapes
from optax_mup._spec.names.read import Outline, read_names
from optax_mup._spec.patterns import read_patterns

# Factors were stored under a sentence, which holds their kind and their size.
_FACTORS = {
    r"the model's constant (\d[\d.e+-]*)": "constant",
    r"attention with heads of (\d+)": "attention",
    r"a depth of ([\d.]+) residual branches": "depth",
    r"logits tied at width (\d+)": "tied",
    r"an input that the tied logits share()": "beside_tied",
}
_READING = ("role", "in_axes", "out_axes", "reason")
_TRACED = (*_READING, "out_sizes", "interleave", "offset", "factors", "frozen", "preset")


class PickledTuple(tuple[Any, ...]):
    """Stands in for the named tuples of an old pickle, which are rebuilt from their fields."""

    def __new__(cls, *fields: Any) -> "PickledTuple":
        return super().__new__(cls, fields)


def _factor(sentence: str, values: Any) -> dict[str, Any]:
    for pattern, kind in _FACTORS.items():
        if found := re.fullmatch(pattern, sentence):
            return {"kind": kind, "size": float(found[1] or 0), "values": values}
    return {"kind": "constant", "size": 0, "values": values}


def _outline(key: str, data: Any) -> Outline:
    data = as_object(key, data, ("shapes", "masked", "typed", "traced"))
    shapes, known = as_shapes(f"{key}.shapes", data.get("shapes")), {}
    masked = as_list(f"{key}.masked", data.get("masked", []), "paths", lambda x: isinstance(x, str))
    for path, own in as_object(f"{key}.typed", data.get("typed", {}), tuple(shapes)).items():
        own = dict(as_object(at := f"{key}.typed.{path}", own))
        (count,) = as_list(
            f"{at}.pieces", [own.pop("pieces", 1)], "counts", lambda n: type(n) is int
        )
        reading = as_reading(at, own | {"shape": shapes.get(path, ())})
        # Checked again, since the count may not divide the output.
        known[path] = as_reading(at, reading.cut(count)._asdict())
    for path, own in as_object(f"{key}.traced", data.get("traced", {}), tuple(shapes)).items():
        own = as_object(at := f"{key}.traced.{path}", own, _TRACED)
        factors = [_factor(*x) for x in as_object(f"{at}.factors", own.get("factors", {})).items()]
        new = {"shape": shapes.get(path, ()), "factors": factors, "traced": True}
        known[path] = as_reading(at, own | new)
    return Outline(tuple(shapes.items()), masked, tuple(known.items()))


def _parts(rules: Any, models: dict[str, Any], step_scaling: Any) -> Parts:
    found = {key: _outline(key, data) for key, data in models.items()}
    other = dict(found["other_width"].shapes) if "other_width" in found else {}
    if "model" not in found:
        return rules, None, other, step_scaling
    return rules, read_names(found["model"], read_patterns(rules), other), {}, step_scaling


def is_old(data: dict[str, Any]) -> bool:
    """It goes by the keys, since a file that a person typed may have no `format`."""
    other = data.get("other_width")
    return "model" in data or (isinstance(other, dict) and isinstance(other.get("shapes"), dict))


def from_json(data: dict[str, Any]) -> Parts:
    models = {key: data[key] for key in ("model", "other_width") if key in data}
    if "table" in data:
        raise ValueError(
            "The layout has both `table` and the `model` that it replaced. Remove one."
        )
    rules, _, _, scaling = layout_json.read({k: x for k, x in data.items() if k not in models})
    return _parts(rules, models, scaling)


def from_pickle(state: dict[str, Any]) -> Parts:
    """It has the fields of the JSON, as tuples."""

    def as_json(shapes: Any, masked: Any, typed: Any, traced: Any = ()) -> dict[str, Any]:
        typed = {p: dict(zip(_READING, x, strict=True), pieces=count) for p, x, count in typed}
        traced = {path: dict(zip(_TRACED, x, strict=True)) for path, x in traced}
        traced = {path: x | {"factors": dict(x["factors"])} for path, x in traced.items()}
        return {"shapes": dict(shapes), "masked": masked, "typed": typed, "traced": traced}

    models = {key: as_json(*state[key]) for key in ("model", "other_width") if state[key]}
    return _parts(state["rules"], models, state["step_scaling"])
