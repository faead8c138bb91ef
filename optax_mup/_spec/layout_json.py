"""A layout as JSON. Later releases must read what this writes, so its format is numbered."""

import json
import math
from collections.abc import Callable
from typing import Any, get_args

from optax.contrib import MuonDimensionNumbers

from optax_mup import _checks
from optax_mup._spec.names.evidence import Reading, fan
from optax_mup._spec.outline import Outline
from optax_mup._spec.param import Role, Shape
from optax_mup._spec.patterns import Patterns
from optax_mup._spec.rules import as_rule, given
from optax_mup._spec.traced import Traced

# Format 2 adds `traced`. A layout without it is still written as 1, which older releases read.
FORMAT = 2
_KEYS = ("format", "rules", "dimension_numbers", "step_scaling", "model", "other_width")


def write(patterns: Patterns, model: Outline | None, other: Outline | None, scaling: str) -> str:
    data: dict[str, Any] = {"format": 1, "step_scaling": scaling}
    if patterns.by_prefix:
        data["dimension_numbers"] = {p: [r.in_axes, r.out_axes] for p, r in patterns.rules}
    else:
        data["rules"] = {pattern: given(rule) for pattern, rule in patterns.rules}
    for name, own in (("model", model), ("other_width", other)):
        if own is not None:
            typed = {path: read._asdict() | {"pieces": n} for path, read, n in own.typed}
            data[name] = {"shapes": dict(own.shapes), "masked": own.masked, "typed": typed}
            if own.traced:
                data["format"] = FORMAT
                data[name]["traced"] = {path: _written(known) for path, known in own.traced}
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def _written(known: Traced) -> dict[str, Any]:
    defaults = Traced._field_defaults
    fields = {k: x for k, x in known._asdict().items() if k not in defaults or x != defaults[k]}
    return fields | ({"factors": dict(known.factors)} if known.factors else {})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep only the last of two rules for one pattern."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The layout has the key {key!r} twice. Merge the two entries.")
        found[key] = value
    return found


def _require(key: str, value: Any, kind: str, fits: Callable[[Any], bool]) -> Any:
    if not fits(value):
        raise ValueError(f"In the layout, `{key}` must be {kind}, got {json.dumps(value)[:80]}.")
    return value


def _object(key: str, value: Any, known: tuple[str, ...] = ()) -> dict[str, Any]:
    _require(key, value, "an object, in braces", lambda x: isinstance(x, dict))
    _checks.keys(f"In the layout, `{key}`", value if known else (), known)
    return value


def _list(key: str, value: Any, kind: str, fits: Callable[[Any], bool]) -> tuple[Any, ...]:
    every = lambda x: isinstance(x, list) and all(map(fits, x))  # noqa: E731
    return tuple(_require(key, value, f"a list of {kind}", every))


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def _typed(key: str, data: Any, rank: int) -> tuple[Reading, int]:
    data = _object(key, data, (*Reading._fields, "pieces"))
    role = _require(f"{key}.role", data.get("role"), "a role", get_args(Role).__contains__)
    sides = [
        _list(f"{key}.{name}", data.get(name), "its axes", lambda a: _is_size(a) and a < rank)
        for name in ("in_axes", "out_axes")
    ]
    pieces = _require(f"{key}.pieces", data.get("pieces", 1), "a count", _is_size)
    return Reading(role, sides[0], sides[1], str(data.get("reason", ""))), pieces


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _traced(key: str, data: Any, shape: Shape) -> Traced:
    data = Traced._field_defaults | {"factors": {}} | _object(key, data, Traced._fields)
    reading, _ = _typed(key, {name: data.get(name, "") for name in Reading._fields}, len(shape))

    def field(name: str, kind: str, fits: Callable[[Any], bool]) -> Any:
        return _require(f"{key}.{name}", data[name], kind, fits)

    features = fan(shape, reading.out_axes)
    sizes = _list(f"{key}.out_sizes", data["out_sizes"] or [], "sizes", lambda n: _is_size(n) and n)
    field("out_sizes", f"sizes that add up to {features}", lambda x: not x or sum(x) == features)
    divides = lambda n: _is_size(n) and n and not any(s % n for s in sizes or (1,))  # noqa: E731
    factors = []
    for name, own in _object(f"{key}.factors", data["factors"]).items():
        at = f"{key}.factors.{name}"
        _list(at, own, "positive numbers", lambda x: _is_number(x) and x > 0)
        _require(at, own, "one number for each piece", lambda x: len(x) == max(len(sizes), 1))
        factors.append((name, tuple(map(float, own))))
    return Traced(
        *reading,
        sizes,
        field("interleave", "a count that divides each of `out_sizes`", divides),
        float(field("offset", "a number", _is_number)),
        tuple(factors),
        *(field(name, "true or false", lambda x: type(x) is bool) for name in ("frozen", "preset")),
    )


def _outline(key: str, data: Any) -> Outline:
    data = _object(key, data, Outline._fields)
    shapes = {
        path: _list(f"{key}.shapes.{path}", shape, "sizes", _is_size)
        for path, shape in _object(f"{key}.shapes", data.get("shapes")).items()
    }
    masked = _list(f"{key}.masked", data.get("masked", []), "paths", lambda x: isinstance(x, str))
    typed = (
        (path, *_typed(f"{key}.typed.{path}", own, len(shapes.get(path, ()))))
        for path, own in _object(f"{key}.typed", data.get("typed", {})).items()
    )
    traced = (
        (path, _traced(f"{key}.traced.{path}", own, shapes.get(path, ())))
        for path, own in _object(f"{key}.traced", data.get("traced", {}), tuple(shapes)).items()
    )
    return Outline(tuple(shapes.items()), masked, tuple(typed), tuple(traced))


def read(text: str | bytes) -> dict[str, Any]:
    """The arguments of `Layout`."""
    if not isinstance(text, str | bytes):
        raise ValueError(f"`from_json` takes text, got {text!r}. For a file, pass its contents.")
    try:
        # Given bytes, `json` allows the byte-order mark that Windows editors write.
        raw = text.encode() if isinstance(text, str) else text
        data = json.loads(raw, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(
            f"The layout is not valid JSON: {error}. Pass a file's contents, saved as UTF-8, with "
            "straight double quotes and no comments or trailing commas."
        ) from None
    if not isinstance(data, dict):
        raise ValueError('A layout must be a JSON object, such as {"rules": {}}.')
    if data.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise ValueError(
            f"The layout's `format` is {data['format']!r}, but this optax-mup reads 1 to {FORMAT}. "
            "Upgrade optax-mup, or correct the number."
        )
    _checks.keys("The layout", data, _KEYS, ' Patterns go inside "rules".')
    if data.keys() >= {"rules", "dimension_numbers"}:
        raise ValueError("The layout has both `rules` and `dimension_numbers`. Remove one.")
    rules: dict[str, Any] = {
        pattern: as_rule(pattern, _object(f"rules.{pattern}", fields))
        for pattern, fields in _object("rules", data.get("rules", {})).items()
    }
    for path, axes in _object("dimension_numbers", data.get("dimension_numbers", {})).items():
        pair = "the in axes and the out axes, as [0, 1]"
        _require(f"dimension_numbers.{path}", axes, pair, lambda x: type(x) is list and len(x) == 2)
        rule = as_rule(path, {"in_axes": axes[0], "out_axes": axes[1]})
        rules[path] = MuonDimensionNumbers(rule.in_axes, rule.out_axes)  # pyright: ignore
    models = {key: _outline(key, data[key]) for key in ("model", "other_width") if key in data}
    return {"rules": rules, "step_scaling": data.get("step_scaling", "mup"), **models}
