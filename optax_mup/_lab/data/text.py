"""Reads text as a corpus of bytes."""

import os
import sysconfig
from pathlib import Path

import numpy as np

from optax_mup._lab.config import OWNER_FILE
from optax_mup._lab.data.corpus import HELD_OUT_PARTS, Corpus
from optax_mup._lab.errors import UserError

MAX_BYTES = 2**31


def _visible_files(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        # Skip run folders. Otherwise a run's own files would change its text, and it could not
        # resume.
        folders[:] = [
            name
            for name in folders
            if name[0] != "." and not Path(parent, name, OWNER_FILE).exists()
        ]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(Path.is_file, files))


def _text(file: Path) -> str | None:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def _read(source: Path, files: list[Path]) -> dict[Path, str | None]:
    try:
        if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
            raise UserError(
                f"the data {source} is {size / 2**30:.1f} GiB, and the limit is "
                f"{MAX_BYTES // 2**30} GiB. Give `--data` a part of it."
            )
        return {file: _text(file) for file in files}
    except OSError as error:
        raise UserError(
            f"cannot read the data {error.filename}: {error.strerror}. Give `--data` a text file "
            "or a folder of them."
        ) from None


def load(data: str | None, context: int) -> Corpus:
    """A file, the files under a folder, or the top-level modules of the standard library."""
    if data is None:
        source = Path(sysconfig.get_path("stdlib"))
        files = sorted(source.glob("*.py"))
    else:
        source = Path(data).expanduser()
        files = _visible_files(source) if source.is_dir() else [source]
    texts = _read(source, files)
    skipped = tuple(file for file, text in texts.items() if text is None)
    tokens = np.frombuffer("".join(filter(None, texts.values())).encode(), np.uint8)
    if not tokens.size:
        cause = "holds no UTF-8 text. Save it as UTF-8" if skipped else "is empty. Add text to it"
        binary = any(file.suffix == ".bin" for file in skipped)
        other = "token files to `--tokens`" if binary else "`--data` another file"
        raise UserError(f"the data {source} {cause}, or give {other}.")
    if tokens.size < (least := HELD_OUT_PARTS * (context + 1)):
        raise UserError(
            f"the data {source} is too short: it has {tokens.size} bytes, and a `context` of "
            f"{context} needs {least}, since a tenth is held out. Add text, or lower `context`."
        )
    return Corpus(tokens, 256, skipped=skipped)
