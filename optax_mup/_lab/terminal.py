"""What the commands show while they work."""

import logging
import os
import sys
import traceback
from typing import Any

from rich import progress
from rich.console import Console


def _report_unraisable(failure: Any) -> None:
    # When one array fails, Orbax 0.12 closes its event loop, and each read or write still under way
    # raises an error that only repeats the first. A Ctrl-C that lands here is not lost either:
    # `stopping.py` has noted it.
    frames = (frame for frame, _ in traceback.walk_tb(failure.exc_traceback))
    too_late = any(f.f_globals.get("__name__", "").startswith(("orbax", "asyncio")) for f in frames)
    if not (too_late or failure.exc_type is KeyboardInterrupt):
        sys.__unraisablehook__(failure)


def hide_repeated_errors() -> None:
    """Silences the tracebacks that Orbax prints, which would bury the command's own message."""
    # Orbax logs a failure before it raises it, and its event loop logs one for each other array.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable


def console() -> Console:
    # Open MPI fakes a terminal even when the output is a file, which a live bar would fill.
    shown = False if "OMPI_COMM_WORLD_RANK" in os.environ else None
    # Paths and names are the user's text, so nothing in them is read as markup.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_terminal=shown)


def bars(console: Console) -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
    )
