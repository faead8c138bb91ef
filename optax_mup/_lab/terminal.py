"""What the commands show while they work."""

from rich import progress
from rich.console import Console


def console() -> Console:
    # Paths and names are the user's text, so nothing in them is read as markup.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def bars(console: Console) -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
    )
