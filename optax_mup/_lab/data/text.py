"""Reads text as a corpus of bytes."""

import bz2
import functools
import gzip
import itertools
import json
import lzma
import sysconfig
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from optax_mup._lab import storage
from optax_mup._lab.config import BYTES
from optax_mup._lab.data import files, shards
from optax_mup._lab.data.corpus import HELD_OUT_PARTS, Corpus
from optax_mup._lab.errors import UserError

MAX_BYTES = 2**31
_IN_MEMORY, _CHUNK = 2**25, 2**20
_COMPRESSED = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TEXT = (".txt", ".md", *_JSON_LINES)
# What to do with files that are not text, by suffix.
_REMEDIES = {
    **dict.fromkeys(shards.SUFFIXES, "Give token files to `--tokens`"),
    **dict.fromkeys((".zst", ".zip", ".tar", ".tgz", ".7z"), "Unpack the {} file first"),
    **dict.fromkeys((".parquet", ".arrow"), 'Export the {} file as .jsonl with a "text" field'),
}


class _HasNul(UnicodeError):
    """A NUL byte, which marks binary files and UTF-16. Its argument is the line number."""


class _Spool:
    """The corpus's bytes, which move to a nameless temporary file once they are many."""

    def __init__(self, source: Path) -> None:
        self._source, self._size, self._lock = source, 0, threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._size)
        with self._lock:
            self._file.seek(start)
            return np.frombuffer(self._file.read(stop - start), np.uint8)

    def add(self, texts: Iterator[str]) -> None:
        """Adds nothing if `texts` raises."""
        self._file.seek(self._size)
        remedy = "Make room there, or set TMPDIR."
        for text in texts:
            with storage.explained("copy the text to", Path(tempfile.gettempdir()), remedy):
                # JSON can spell half of a surrogate pair, which UTF-8 cannot.
                self._file.write(text.encode(errors="replace"))
                self._file.flush()
            _require_small(self._source, self._file.tell())
        self._size = self._file.tell()


def _require_small(source: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(
            f"the data {source} is {size / 2**30:.1f} GiB or more, and the limit is "
            f"{MAX_BYTES // 2**30} GiB. Give `--data` a part of it, or its tokens to `--tokens`."
        )


def _document(line: str) -> str | None:
    try:
        text = json.loads(line)["text"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return text if isinstance(text, str) else None


def _documents(file: Path, lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if (text := _document(line)) is not None:
            yield f"{text}\n"
        elif line.strip():
            raise UserError(
                f'line {number} of {file} is not a JSON object with a "text" string, as the first '
                "is. Mend or remove it."
            )


def _plain(stream: IO[str]) -> Iterator[str]:
    line = 1
    for text in iter(functools.partial(stream.read, _CHUNK), ""):
        before, nul, _ = text.partition("\0")
        line += before.count("\n")
        if nul:
            raise _HasNul(line)
        yield text


def _suffix(file: Path) -> str:
    """The suffix without that of compression: `.jsonl` for `a.jsonl.gz`."""
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSED else file).suffix.lower()


def _texts(file: Path, without_field: list[Path]) -> Iterator[str]:
    """A file's text in pieces. It raises `UnicodeError` if the file is not UTF-8 text."""
    opener: Any = _COMPRESSED.get(file.suffix.lower(), open)
    with opener(file, "rt", encoding="utf-8-sig") as stream:
        if _suffix(file) in _JSON_LINES:
            first = next(itertools.dropwhile(str.isspace, stream), "")
            stream.seek(0)
            if _document(first) is not None:
                yield from _documents(file, stream)
                return
            without_field.append(file)
        yield from _plain(stream)


def _not_text(file: Path, error: UnicodeError) -> UserError:
    if isinstance(error, _HasNul):
        return UserError(
            f"line {error} of {file} has a NUL byte, as binary files and UTF-16 do. Remove the "
            "NULs or the file, or save it as UTF-8 if it is UTF-16."
        )
    return UserError(f"{file} is not UTF-8 text. Save it as UTF-8, or remove it.")


def _nothing_in(source: Path, skipped: dict[Path, UserError]) -> UserError:
    if files.is_pattern(source) and not skipped:
        return UserError(f"the data {source} matches no text. Check the pattern.")
    if not skipped:
        return UserError(f"the data {source} is empty. Add text to it, or give `--data` another.")
    suffixes = (suffix.lower() for file in skipped for suffix in reversed(file.suffixes))
    if way := next((_REMEDIES[s].format(s) for s in suffixes if s in _REMEDIES), None):
        return UserError(f"the data {source} holds no UTF-8 text. {way}.")
    return next(iter(skipped.values()))


def _require_all_text(found: list[Path], skipped: dict[Path, UserError]) -> None:
    """Refuses a skipped file whose suffix says that it is text. Pictures and the like pass."""
    meant = {*_TEXT, *(_suffix(file) for file in found if file not in skipped)} - {""}
    for file, error in skipped.items():
        if _suffix(file) in meant:
            raise error


def load(data: str | None, context: int) -> Corpus:
    """A file, the files of a folder or pattern, or the standard library's top-level modules."""
    if data is None:
        source = Path(sysconfig.get_path("stdlib"))
        found = files.Found(sorted(source.glob("*.py")), [])
    else:
        source = storage.on_disk(data, "data")
        found = files.find(source)
    tokens, skipped, without_field, file = _Spool(source), {}, [], source
    try:
        _require_small(source, sum(file.stat().st_size for file in found.files))
        for file in found.files:
            try:
                tokens.add(_texts(file, without_field))
            except UnicodeError as error:
                skipped[file] = _not_text(file, error)
    # The last three come from an archive that is damaged.
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"cannot read the data {getattr(error, 'filename', None) or file}: "
            f"{storage.reason(error)}. Give `--data` a whole text file, or a folder of them."
        ) from None
    if not len(tokens):
        raise _nothing_in(source, skipped)
    if data is not None:
        _require_all_text(found.files, skipped)
    if len(tokens) < (least := HELD_OUT_PARTS * (context + 1)):
        raise UserError(
            f"the data {source} is too short: it has {len(tokens)} bytes, and a `context` of "
            f"{context} needs {least}, since a tenth is held out. Add text, or lower `context`."
        )
    notices = (
        *files.notice("Files skipped as not text", [*skipped]),
        *files.notice("Links and folders skipped as unreadable", found.unreadable),
        *files.notice('JSON files read as plain text, with no "text" field', without_field),
    )
    return Corpus(tokens, BYTES, notices=notices)
