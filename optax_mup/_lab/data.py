"""Text as bytes, with its last tenth held out, in batches that depend only on seed and step."""

import os
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from optax_mup._lab.errors import UserError

MAX_BYTES = 2**31
_HELD_OUT_PARTS = 10
_VALIDATION_TOKENS = 2**15


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    vocabulary: int
    # Files of a folder that hold no UTF-8 text.
    skipped: tuple[Path, ...] = ()

    @property
    def _cut(self) -> int:
        return len(self.tokens) - len(self.tokens) // _HELD_OUT_PARTS

    def _windows(self, starts: np.ndarray, context: int) -> np.ndarray:
        return self.tokens[starts[..., None] + np.arange(context + 1)].astype(np.int32)

    def batch(self, seed: int, step: int, size: int, context: int) -> np.ndarray:
        """Training sequences, each with one more token as the last target."""
        starts = np.random.default_rng([seed, step]).integers(self._cut - context, size=size)
        return self._windows(starts, context)

    def validation(self, size: int, context: int) -> np.ndarray:
        """Batches that are spread evenly over the held-out part, and the same in every run."""
        wanted = min(_VALIDATION_TOKENS, len(self.tokens) - self._cut)
        batches = max(wanted // (size * context), 1)
        starts = np.linspace(self._cut, len(self.tokens) - context - 1, batches * size)
        return self._windows(starts.astype(np.int64).reshape(batches, size), context)


def _visible_files(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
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
        raise UserError(f"the data {source} {cause}, or give `--data` another file.")
    if tokens.size < (least := _HELD_OUT_PARTS * (context + 1)):
        raise UserError(
            f"the data {source} is too short: it has {tokens.size} bytes, and a `context` of "
            f"{context} needs {least}, since a tenth is held out. Add text, or lower `context`."
        )
    return Corpus(tokens, 256, skipped)
