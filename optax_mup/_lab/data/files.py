"""Finds the files that a path, a folder or a pattern stands for."""

import glob
import os
from pathlib import Path
from typing import NamedTuple

from optax_mup._lab.config import OWNER_FILE


class Found(NamedTuple):
    files: list[Path]
    # Broken links, and folders that may not be opened.
    unreadable: list[Path]


def is_pattern(source: Path) -> bool:
    """A file that exists is meant as it is, whatever its name."""
    return not os.path.exists(source) and any(sign in str(source) for sign in "*?[")


def absolute(source: Path) -> str:
    """A pattern stays one, but the working folder's name must not become part of it."""
    here = os.getcwd()
    return str(Path(glob.escape(here) if is_pattern(source) else here) / source)


def _is_run(folder: Path) -> bool:
    """Run folders are skipped. Otherwise a run's own files would change its corpus, and it could
    not resume."""
    return os.path.exists(folder / OWNER_FILE)


def _under(folder: Path, seen: set[Path], found: Found) -> None:
    """Adds the folder's files to `found`, and enters no folder twice.

    Links are followed last, so that a file that is reached both ways keeps its real path.
    """
    links = []
    for parent, folders, names in os.walk(
        folder, onerror=lambda error: found.unreadable.append(Path(error.filename))
    ):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [
            name for name in folders if name[0] != "." and not _is_run(Path(parent, name))
        ]
        links += [Path(parent, name) for name in folders if os.path.islink(Path(parent, name))]
        for path in (Path(parent, name) for name in names if name[0] != "."):
            (found.files if os.path.isfile(path) else found.unreadable).append(path)
    for link in sorted(links):
        _under(link, seen, found)


def find(source: Path) -> Found:
    """In order of path. Hidden files and run folders are left out."""
    named = [source]
    if is_pattern(source):
        matches = map(Path, glob.glob(str(source), recursive=True))
        named = sorted(path for path in matches if not any(map(_is_run, (path, *path.parents))))
    found, seen = Found([], []), set()
    for path in named:
        if os.path.isdir(path):
            _under(path, seen, found)
        else:
            found.files.append(path)
    return Found(sorted(set(found.files)), sorted(found.unreadable))


def notice(what: str, paths: list[Path]) -> tuple[str, ...]:
    return (f"{what}: {len(paths)}, such as {paths[0]}",) if paths else ()
