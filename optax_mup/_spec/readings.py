"""Reads a model under a layout's patterns, and finds the rules that would settle the rest."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from optax_mup._spec.names.evidence import Reading, Shapes, Unclear
from optax_mup._spec.names.fused import pieces_by_name
from optax_mup._spec.names.read import NO_RULE, read
from optax_mup._spec.names.suggest import Suggestion, as_rule, suggest
from optax_mup._spec.outline import Outline
from optax_mup._spec.param import Role
from optax_mup._spec.patterns import Patterns, match
from optax_mup._spec.rules import Rule, merge

FROZEN = Rule(frozen=True)


class Read(NamedTuple):
    rules: dict[str, Rule]
    readings: dict[str, Reading | Unclear]
    # For each hidden matrix that no rule cuts and no trace has read.
    pieces: dict[str, int]


def read_all(shapes: Shapes, whole: Outline, patterns: Patterns, added: Mapping[str, Rule]) -> Read:
    """`added` holds rules for exact paths, which come after the patterns."""

    def matched(roles: Mapping[str, Role]) -> dict[str, Rule]:
        rules = match(patterns, paths, roles)
        return rules | {path: merge(rules.get(path, NO_RULE), new) for path, new in added.items()}

    paths, typed = [*shapes.of, *shapes.masked], {path: known for path, known, _ in whole.typed}
    traced = dict(whole.traced)
    typed |= {path: Reading(*known[:4]) for path, known in traced.items()}
    readings = read(shapes, typed, by_path := matched({}), traced.keys())
    roles: dict[str, Role] = {p: r.role for p, r in readings.items() if isinstance(r, Reading)}
    # Rules by role select on what the others settled, and may then change it.
    if (rules := matched(roles)) != by_path:
        readings = read(shapes, typed, rules, traced.keys())
    for path, known in traced.items():
        own = Rule(frozen=known.frozen, constrained=not known.preset)
        rules[path] = merge(own, rules.get(path, NO_RULE))
    pieces, by_type = {}, {path: count for path, _, count in whole.typed if count > 1}
    for path, reading in readings.items():
        rule = rules.get(path, NO_RULE)
        uncut = rule.split_out is None and rule.split_in is None and not rule.frozen
        uncut = uncut and path not in traced
        if uncut and isinstance(reading, Reading) and reading.role == "hidden":
            count = by_type.get(path) or pieces_by_name(shapes, path, reading)
            if isinstance(count, Unclear):
                readings[path] = count
                continue
            pieces[path] = count
            if count > 1:
                shown = f"; its {'type' if path in by_type else 'name'} shows {count} pieces"
                readings[path] = reading._replace(reason=reading.reason + shown)
    return Read(rules, readings, pieces)


def unclear_in(own: Outline, found: Read) -> dict[str, Unclear]:
    return {
        path: reading
        for path, shape in own.shapes
        if isinstance(reading := found.readings[path], Unclear)
        and not found.rules.get(path, NO_RULE).frozen
        and math.prod(shape)
    }


def suggestions(
    shapes: Shapes,
    own: Outline,
    whole: Outline,
    patterns: Patterns,
    typed: Mapping[str, tuple[Reading, int]],
    untrainable: Mapping[str, Any],
) -> dict[str, Suggestion]:
    """Rules for all that is unclear, and for whatever would be unclear once those are added."""
    found = {
        path: Suggestion(f"its dtype, {dtype}, cannot be trained", FROZEN, "that")
        for path, dtype in untrainable.items()
    }

    def with_found() -> Read:
        return read_all(shapes, whole, patterns, {path: new.rule for path, new in found.items()})

    # A kernel's axes come first, and may then show a cut, a head or a bias to be unclear.
    now = with_found()
    for _ in range(3):
        for path, unclear in unclear_in(own, now).items():
            new = suggest(shapes, path, unclear, typed.get(path))
            if path in found:
                new = Suggestion(found[path].problem, merge(found[path].rule, new.rule))
            found[path] = new
        now = with_found()
    # A pattern also matches the end of a longer path, which then needs its own reading back.
    added = Patterns(tuple((path, suggestion.rule) for path, suggestion in found.items()))
    for path, hit in match(added, list(shapes.of), {}).items():
        if path not in found and isinstance(reading := now.readings[path], Reading):
            rule = as_rule(reading, now.pieces.get(path, 1) if hit.split_out else None)
            found[path] = Suggestion("", merge(rule, Rule(frozen=False if hit.frozen else None)))
    return found
