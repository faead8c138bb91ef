"""A layout as JSON. Later releases must read what this writes, so its format is numbered."""

import json
import math
from collections.abc import Callable
from typing import Any, get_args

from optax.contrib import MuonDimensionNumbers

from optax_mup import _checks
from optax_mup._spec.patterns import Patterns
from optax_mup._spec.reading import Doubt, Factor, FactorKind, Reading, Role, Shape, Table, fan
from optax_mup._spec.rules import as_rule, given

FORMAT = 3
_KEYS = ("format", "rules", "dimension_numbers", "step_scaling", "table", "other_width")
_KEYS += ("attention", "batch_tokens")

# What a layout is made from: its rules, its table, the shapes at another width, its step scaling.
Parts = tuple[Any, Table | None, dict[str, Shape], Any]


def write(
    patterns: Patterns,
    table: Table | None,
    other: dict[str, Shape],
    scaling: str,
    traced: dict[str, Any],
) -> str:
    data: dict[str, Any] = {"format": FORMAT, "step_scaling": scaling}
    if patterns.by_prefix:
        data["dimension_numbers"] = {p: [r.in_axes, r.out_axes] for p, r in patterns.rules}
    else:
        data["rules"] = {pattern: given(rule) for pattern, rule in patterns.rules}
    if table is not None:
        data["table"] = {path: reading and _written(reading) for path, reading in table.items()}
    if other:
        data["other_width"] = other
    data |= {key: x for key, x in traced.items() if x is not None}
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def _written(reading: Reading) -> dict[str, Any]:
    defaults = Reading._field_defaults
    fields = {k: x for k, x in reading._asdict().items() if k not in defaults or x != defaults[k]}
    return fields | ({"factors": [x._asdict() for x in reading.factors]} if reading.factors else {})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep only the last of two rules for one pattern."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The layout has the key {key!r} twice. Merge the two entries.")
        found[key] = value
    return found


def parse(text: str | bytes) -> dict[str, Any]:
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
            "Upgrade optax-mup."
        )
    return data


def require(key: str, value: Any, kind: str, fits: Callable[[Any], bool]) -> Any:
    if not fits(value):
        raise ValueError(f"In the layout, `{key}` must be {kind}, got {json.dumps(value)[:80]}.")
    return value


def as_object(key: str, value: Any, known: tuple[str, ...] = ()) -> dict[str, Any]:
    require(key, value, "an object, in braces", lambda x: isinstance(x, dict))
    _checks.keys(f"In the layout, `{key}`", value if known else (), known)
    return value


def as_list(key: str, value: Any, kind: str, fits: Callable[[Any], bool]) -> tuple[Any, ...]:
    def all_fit(x: Any) -> bool:
        return isinstance(x, list | tuple) and all(map(fits, x))

    return tuple(require(key, value, f"a list of {kind}", all_fit))


def is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def as_shapes(key: str, data: Any) -> dict[str, Shape]:
    return {p: as_list(f"{key}.{p}", x, "sizes", is_size) for p, x in as_object(key, data).items()}


def _factor(key: str, data: Any, pieces: int) -> Factor:
    kind, size, values = map(as_object(key, data, Factor._fields).get, Factor._fields)
    kinds = get_args(FactorKind)
    values = as_list(f"{key}.values", values, "positive numbers", lambda x: is_number(x) and x > 0)
    require(f"{key}.values", values, "one number for each piece", lambda x: len(x) == pieces)
    return Factor(
        require(f"{key}.kind", kind, f"one of {', '.join(kinds)}", kinds.__contains__),
        require(f"{key}.size", size, "a number", is_number),
        tuple(map(float, values)),
    )


def as_reading(key: str, data: Any) -> Reading:
    data = Reading._field_defaults | as_object(key, data, Reading._fields)

    def one(name: str, kind: str, fits: Callable[[Any], bool]) -> Any:
        return require(f"{key}.{name}", data.get(name), kind, fits)

    def several(name: str, kind: str, fits: Callable[[Any], bool]) -> tuple[Any, ...]:
        return as_list(f"{key}.{name}", data.get(name), kind, fits)

    def switch(name: str) -> bool:
        return one(name, "true or false", lambda x: type(x) is bool)

    shape = several("shape", "sizes", is_size)
    ins = several("in_axes", "its axes", lambda a: is_size(a) and a < len(shape))
    outs = several("out_axes", "its axes", lambda a: is_size(a) and a < len(shape))
    one(
        "out_axes", "axes that are not in `in_axes`", lambda x: len({*ins, *x}) == len(ins) + len(x)
    )
    matrix = data.get("role") in ("hidden", "head") and len(shape) > 1 and not data["traced"]
    one("in_axes", "at least one axis", lambda x: bool(x) or not matrix)
    pieces, features = several("out_sizes", "sizes", lambda n: is_size(n) and n), fan(shape, outs)
    one("out_sizes", f"sizes that add up to {features}", lambda x: not x or sum(x) == features)
    factors = several("factors", "objects", lambda x: isinstance(x, dict))
    return Reading(
        shape,
        one("role", "a role", get_args(Role).__contains__),
        ins,
        outs,
        str(data.get("reason", "")),
        pieces,
        one(
            "interleave",
            "a count that divides each of `out_sizes`",
            lambda n: is_size(n) and n and not any(size % n for size in pieces or (1,)),
        ),
        float(one("offset", "a number", is_number)),
        tuple(_factor(f"{key}.factors", x, max(len(pieces), 1)) for x in factors),
        switch("frozen"),
        switch("preset"),
        switch("traced"),
        one("doubt", "null or a kind of doubt", (None, *get_args(Doubt)).__contains__),
    )


def read(data: dict[str, Any]) -> Parts:
    _checks.keys("The layout", data, _KEYS, ' Patterns go inside "rules".')
    if data.keys() >= {"rules", "dimension_numbers"}:
        raise ValueError("The layout has both `rules` and `dimension_numbers`. Remove one.")
    rules: dict[str, Any] = {
        pattern: as_rule(pattern, as_object(f"rules.{pattern}", fields))
        for pattern, fields in as_object("rules", data.get("rules", {})).items()
    }
    for path, axes in as_object("dimension_numbers", data.get("dimension_numbers", {})).items():
        pair = "the in axes and the out axes, as [0, 1]"
        require(f"dimension_numbers.{path}", axes, pair, lambda x: type(x) is list and len(x) == 2)
        rule = as_rule(path, {"in_axes": axes[0], "out_axes": axes[1]})
        rules[path] = MuonDimensionNumbers(rule.in_axes, rule.out_axes)  # pyright: ignore
    table: Table | None = None
    if "table" in data:
        entries = as_object("table", data["table"]).items()
        table = {path: None if x is None else as_reading(f"table.{path}", x) for path, x in entries}
    other = as_shapes("other_width", data.get("other_width", {}))
    return rules, table, other, data.get("step_scaling", "mup")
