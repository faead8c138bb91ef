"""Finds the output head among a model's matrices. It takes the whole model to tell."""

import collections
import re
from collections.abc import Mapping

from optax_mup._spec.names import words
from optax_mup._spec.names.evidence import Reading, Shapes, Unclear, fan
from optax_mup._spec.rules import Rule


def token_tables(readings: Mapping[str, Reading | Unclear]) -> dict[str, Reading]:
    return {
        path: reading
        for path, reading in readings.items()
        if isinstance(reading, Reading)
        and reading.role == "embedding"
        and not words.is_position_table(path)
    }


def read_heads(
    shapes: Shapes, readings: Mapping[str, Reading | Unclear], settled: Mapping[str, Rule]
) -> dict[str, Reading | Unclear]:
    """New readings for the heads. `settled` holds the user's rules."""
    matrices = {
        path: reading
        for path, reading in readings.items()
        if isinstance(reading, Reading) and reading.role == "hidden"
    }
    free = [path for path in matrices if settled.get(path, Rule()).role is None]

    def head(path: str, reason: str) -> Reading:
        return matrices[path]._replace(role="head", reason=reason)

    heads: dict[str, Reading | Unclear] = {}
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
    if heads or elsewhere or shapes.other or any(r.role == "head" for r in settled.values()):
        return heads

    last = _could_be_last(shapes, matrices, free)
    by_fans = collections.defaultdict(list)
    for path in last:
        by_fans[_fans(shapes, matrices, path)].append(path)
    for table, reading in token_tables(readings).items():
        shape = shapes.of[table]
        vocabulary, width = fan(shape, reading.in_axes), fan(shape, reading.out_axes)
        mirrors = by_fans[width, vocabulary]
        if len(mirrors) == 1 and vocabulary != width:
            heads[mirrors[0]] = head(mirrors[0], f"maps back to the vocabulary of {table}")
        else:
            doubt = f"it has the shape of a head for {table}, but so would a hidden layer"
            heads |= dict.fromkeys(mirrors, _head_or_hidden(doubt))
    for table in shapes.masked:
        if shapes.kinds[table] == "embedding" and not words.is_position_table(table):
            heads |= dict.fromkeys(last, _head_or_hidden(f"it may be the head for {table}"))
            break
    return heads


def _head_or_hidden(doubt: str) -> Unclear:
    return Unclear(f"{doubt}; if it is no head, give it the role 'hidden'", Rule("head"))


def _fans(shapes: Shapes, matrices: Mapping[str, Reading], path: str) -> tuple[int, int]:
    shape, reading = shapes.of[path], matrices[path]
    return fan(shape, reading.in_axes), fan(shape, reading.out_axes)


def _numbered(path: str) -> tuple[str, int]:
    """("Dense_", 3) for "Dense_3/kernel", and ("w", 2) for "w2"."""
    match = re.fullmatch(r"(.*?)(\d+)\D*", path)
    return (match[1], int(match[2])) if match else (words.layer_of(path), 0)


def _could_be_last(shapes: Shapes, matrices: Mapping[str, Reading], paths: list[str]) -> list[str]:
    """Those that are outside the model's blocks, and whose output no later layer could read."""
    inputs = {_fans(shapes, matrices, other)[0] for other in matrices}
    weights = [*matrices, *(p for p in shapes.masked if shapes.kinds[p] == "kernel")]
    # Haiku leaves the first of a series unnumbered, and so without the underscore.
    highest = {s.rstrip("_"): n for s, n in sorted(map(_numbered, weights), key=lambda x: x[1])}

    def could_be(path: str) -> bool:
        reading = matrices[path]
        stacked = len(reading.in_axes + reading.out_axes) < len(shapes.of[path])
        enclosing = words.scope(words.layer_of(path))
        if stacked or words.is_inner(path) or re.search(r"\d", enclosing):
            return False
        # Numbers give the order of construction, where `Dense(V)(Dense(D)(x))` has its head first.
        if not shapes.masked and _fans(shapes, matrices, path)[1] not in inputs:
            return True
        series, number = _numbered(path)
        return number == highest[series.rstrip("_")]

    return list(filter(could_be, paths))
