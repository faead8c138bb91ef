"""Finds the output head among a model's matrices. It takes the whole model to tell."""

import collections
import re
from collections.abc import Mapping

from optax_mup._spec.names import words
from optax_mup._spec.names.shapes import Shapes
from optax_mup._spec.reading import Reading
from optax_mup._spec.rules import NO_RULE, Rule


def token_tables(readings: Mapping[str, Reading]) -> dict[str, Reading]:
    tables = {path: reading for path, reading in readings.items() if reading.role == "embedding"}
    return {path: reading for path, reading in tables.items() if not words.is_position_table(path)}


def read_heads(
    shapes: Shapes, readings: Mapping[str, Reading], rules: Mapping[str, Rule]
) -> dict[str, Reading]:
    """New readings for the matrices that are heads, or that may be."""
    matrices = {path: reading for path, reading in readings.items() if reading.role == "hidden"}
    free = [path for path in matrices if rules.get(path, NO_RULE).role is None]

    def head(path: str, reason: str) -> Reading:
        return matrices[path]._replace(role="head", reason=reason)

    def perhaps(paths: list[str], reason: str) -> dict[str, Reading]:
        reason += "; if it is no head, give it the role 'hidden'"
        return {path: head(path, reason)._replace(doubt="unknown_role") for path in paths}

    heads = {}
    for path in free:
        reading = matrices[path]
        if words.is_head(path):
            heads[path] = head(path, "named as a head")
        elif (
            shapes.widths(path, reading.in_axes)
            and not shapes.widths(path, reading.out_axes)
            and not words.is_inner(path)
        ):
            heads[path] = head(path, "maps a width to a fixed size")
    elsewhere = any(map(words.is_head, shapes.masked))
    if heads or elsewhere or shapes.other or any(r.role == "head" for r in rules.values()):
        return heads

    last = _could_be_last(shapes, matrices, free)
    by_fans = collections.defaultdict(list)
    for path in last:
        by_fans[matrices[path].fan_in, matrices[path].fan_out].append(path)
    for table, reading in token_tables(readings).items():
        vocabulary, width = reading.fan_in, reading.fan_out
        mirrors = by_fans[width, vocabulary]
        if len(mirrors) == 1 and vocabulary != width:
            heads[mirrors[0]] = head(mirrors[0], f"maps back to the vocabulary of {table}")
        else:
            heads |= perhaps(mirrors, f"it has the shape of a head for {table}")
    for table in shapes.masked:
        if shapes.kinds[table] == "embedding" and not words.is_position_table(table):
            return heads | perhaps(last, f"it may be the head for {table}")
    return heads


def _numbered(path: str) -> tuple[str, int]:
    """("Dense_", 3) for "Dense_3/kernel", and ("w", 2) for "w2"."""
    match = re.fullmatch(r"(.*?)(\d+)\D*", path)
    return (match[1], int(match[2])) if match else (words.layer_of(path), 0)


def _could_be_last(shapes: Shapes, matrices: Mapping[str, Reading], paths: list[str]) -> list[str]:
    """Those that are outside the model's blocks, and whose output no later layer could read."""
    inputs = {other.fan_in for other in matrices.values()}
    weights = [*matrices, *(p for p in shapes.masked if shapes.kinds[p] == "kernel")]
    # Haiku leaves the first of a series unnumbered, and so without the underscore.
    highest = {s.rstrip("_"): n for s, n in sorted(map(_numbered, weights), key=lambda x: x[1])}

    def could_be(path: str) -> bool:
        reading = matrices[path]
        enclosing = words.scope(words.layer_of(path))
        if reading.stack_axes or words.is_inner(path) or re.search(r"\d", enclosing):
            return False
        # Numbers give the order of construction, where `Dense(V)(Dense(D)(x))` has its head first.
        if not shapes.masked and reading.fan_out not in inputs:
            return True
        series, number = _numbered(path)
        return number == highest[series.rstrip("_")]

    return list(filter(could_be, paths))
