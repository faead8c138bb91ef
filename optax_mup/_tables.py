"""Text for people: plain tables, and labels in plots."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

Row = TypeVar("Row")


class Text(str):
    """A string that a notebook or the REPL shows as it would print."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Rows(Mapping[str, Row]):
    """A report's rows by name, which cannot be changed."""

    def __init__(self, rows: dict[str, Row]) -> None:
        self._rows = rows

    def __getitem__(self, name: str) -> Row:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def some(names: Sequence[str], most: int = 6) -> str:
    """A list for a message. A long one shows names that differ in more than their numbers."""
    if len(names) <= most:
        return ", ".join(names)
    families: dict[str, str] = {}
    for name in names:
        families.setdefault(re.sub(r"\d+", "", name), name)
    shown = list(dict.fromkeys([*families.values(), *names[:3]]))[:most]
    return f"{', '.join(shown)} and {len(names) - len(shown)} more"


def literal(text: str) -> str:
    """A user's text as Matplotlib shows it unchanged: `$` starts maths, and `_` hides a label."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")
