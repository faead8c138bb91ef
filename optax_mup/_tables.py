"""Text for people: plain tables, and labels in plots."""

from collections.abc import Sequence


class Text(str):
    """A string that a notebook or the REPL shows as it would print."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def literal(text: str) -> str:
    """A user's text as Matplotlib shows it unchanged: `$` starts maths, and `_` hides a label."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")
