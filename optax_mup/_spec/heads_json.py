"""A layout's attentions as JSON: the fields of `heads.py`, checked against the layout's table."""

from collections.abc import Sequence
from typing import Any

from optax_mup._spec.heads import Heads, Run, Side, Window
from optax_mup._spec.layout_json import as_list, as_object, is_number, is_size, require
from optax_mup._spec.reading import Table

_WINDOWS = Side._fields[3:]


def write(attention: Sequence[Heads] | None) -> list[dict[str, Any]] | None:
    def side(x: Side) -> dict[str, Any]:
        numbers = {name: own for name, own in x._asdict().items() if name not in _WINDOWS}
        return numbers | {name: window._asdict() for name, window in x.windows.items()}

    if attention is None:
        return None
    return [heads._asdict() | {"sides": list(map(side, heads.sides))} for heads in attention]


def _is_runs(value: Any) -> bool:
    def is_run(x: Any) -> bool:
        return type(x) is list and len(x) == 3 and all(map(is_size, x)) and x[1] > 0

    return type(value) is list and all(map(is_run, value))


def _number(key: str, data: dict[str, Any], name: str) -> float:
    return float(require(f"{key}.{name}", data.get(name), "a number", is_number))


def _window(key: str, data: Any, table: Table) -> Window:
    data = as_object(key, data, Window._fields)
    path = require(
        f"{key}.path", data.get("path"), "in the table", lambda x: bool(table.get(str(x)))
    )
    dims = as_list(f"{key}.dims", data.get("dims"), "lists of [axis, size, stride]", _is_runs)
    window = Window(
        path,
        as_list(f"{key}.starts", data.get("starts"), "positions", is_size),
        tuple(tuple(Run(*run) for run in runs) for runs in dims),
        _number(key, data, "multiplier"),
        _number(key, data, "offset"),
    )
    fits = len(dims) == 4 and (reading := table[path]) and window.fits(reading.shape)
    require(f"{key}.dims", dims, f"four lists that lie within {path!r}", lambda _: bool(fits))
    return window


def _side(key: str, data: Any, table: Table) -> Side:
    data = as_object(key, data, Side._fields)
    windows = {x: _window(f"{key}.{x}", data[x], table) for x in _WINDOWS if x in data}
    count = max((x.shape[1] for x in windows.values()), default=1)
    return Side(
        require(f"{key}.inputs", data.get("inputs"), "a size", is_size),
        _number(key, data, "rms"),
        as_list(f"{key}.heads", data.get("heads"), "its heads", lambda x: x in range(count)),
        **windows,
    )


def _heads(key: str, data: Any, table: Table) -> Heads:
    data = as_object(key, data, Heads._fields)
    given = as_list(f"{key}.sides", data.get("sides"), "objects", lambda x: isinstance(x, dict))
    sides = tuple(_side(f"{key}.sides", x, table) for x in given)
    paired = len(sides) == 2 and len(sides[0].heads) == len(sides[1].heads) > 0
    what = "a query and a key with as many `heads`, or empty if `unproved` says why"
    require(f"{key}.sides", given, what, lambda _: not sides if data.get("unproved") else paired)
    return Heads(
        str(data.get("name")),
        sides,
        str(data.get("unproved", "")),
        require(f"{key}.size", data.get("size"), "a size", lambda x: is_size(x) and x),
        _number(key, data, "multiplier"),
        require(f"{key}.rotary", data.get("rotary"), "true or false", lambda x: type(x) is bool),
    )


def read(data: Any, table: Table | None) -> tuple[Heads, ...] | None:
    if data is None:
        return None
    each = as_list("attention", data, "objects", lambda x: isinstance(x, dict))
    return tuple(_heads(f"attention.{i}", x, table or {}) for i, x in enumerate(each))
