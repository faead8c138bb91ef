"""Finds the parameters that each rule of a layout selects."""

import collections
import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

import jax
from optax.contrib import MuonDimensionNumbers

from optax_mup._spec.reading import Role
from optax_mup._spec.rules import Rule, as_rule, merge, wrong_layout
from optax_mup._trees import Flat, path_of, prefixes

BY_ROLE = "role:"
_ROLES = [BY_ROLE + role for role in get_args(Role)]


class Patterns(NamedTuple):
    """A layout's rules in their order, in a form that can be hashed."""

    rules: tuple[tuple[str, Rule], ...] = ()
    # Those from a tree of `MuonDimensionNumbers` select all that lies under a path.
    by_prefix: bool = False


def read_patterns(rules: Any) -> Patterns:
    def is_numbers(node: Any) -> bool:
        return isinstance(node, MuonDimensionNumbers)

    leaves = [(path_of(keys), x) for keys, x in jax.tree.leaves_with_path(rules, is_numbers)]
    if all(is_numbers(x) for _, x in leaves):
        axes = ((path, Rule("hidden", in_axes=x[0], out_axes=x[1])) for path, x in leaves)
        return Patterns(tuple(axes), by_prefix=bool(leaves))
    if not isinstance(rules, Mapping) or not all(isinstance(key, str) for key in rules):
        raise wrong_layout(*next((path, x) for path, x in leaves if not is_numbers(x)))
    if isinstance(inner := rules.get("rules"), Mapping) and inner.keys() - vars(Rule()).keys():
        raise ValueError(
            'This dict has the form of a layout file. Pass its "rules" entry, or give the '
            "file's text to `mup.Layout.from_json`."
        )
    for pattern in rules:
        if pattern.startswith(BY_ROLE) and pattern not in _ROLES:
            raise ValueError(f"The pattern {pattern!r} names no role. Use {', '.join(_ROLES)}.")
    return Patterns(tuple((pattern, as_rule(pattern, rule)) for pattern, rule in rules.items()))


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def _no_match(pattern: str, paths: Sequence[str]) -> ValueError:
    depth = pattern.count("/") + 1

    def likeness(path: str) -> float:
        parts = path.split("/")
        windows = ("/".join(parts[i : i + depth]) for i in range(len(parts)))
        return max(difflib.SequenceMatcher(None, pattern, w).ratio() for w in windows)

    near = ", ".join(map(repr, sorted(paths, key=likeness, reverse=True)[:3]))
    return ValueError(
        f"The layout's pattern {pattern!r} matches no parameter. The nearest paths are {near}; "
        "`mup.describe(params)` lists them all."
    )


def require_paths(rules: Any, flat: Flat) -> None:
    """None and {} hold no rule, so `match` never sees their keys. Optax's trees may hold them."""
    given = rules.items() if isinstance(rules, Mapping) and flat.arrays else ()
    if not (blank := [str(key) for key, rule in given if rule is None or rule == {}]):
        return
    paths = [*flat.arrays, *flat.masked]
    known = {prefix for path in paths for prefix in prefixes(path)}
    known |= set(map(str, flat.tree)) if isinstance(flat.tree, Mapping) else set()
    match(Patterns(tuple((key, Rule()) for key in blank if key not in known)), paths, {})


def match(patterns: Patterns, paths: Sequence[str], roles: Mapping[str, Role]) -> dict[str, Rule]:
    """The merged rule of each path that has one."""
    # With an index, a layout that has a rule for every parameter still takes linear time.
    named = collections.defaultdict(list)
    for path in paths:
        for name in prefixes(path) if patterns.by_prefix else _endings(path):
            named[name].append(path)
    matched: dict[str, Rule] = {}
    for pattern, rule in patterns.rules:
        if patterns.by_prefix or not (pattern.startswith(BY_ROLE) or set(pattern) & set("*?[")):
            hits = named[pattern]
        elif pattern.startswith(BY_ROLE):
            hits = [path for path, role in roles.items() if BY_ROLE + role == pattern]
        else:
            globs = (pattern, f"*/{pattern}")
            hits = [
                p for p in paths if p == pattern or any(fnmatch.fnmatchcase(p, g) for g in globs)
            ]
        # A role cannot be mistyped, and one config may serve models with and without it.
        if not hits and not pattern.startswith(BY_ROLE):
            raise _no_match(pattern, paths)
        matched |= {path: merge(matched[path], rule) if path in matched else rule for path in hits}
    return matched
