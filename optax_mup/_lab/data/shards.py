"""The formats of token files, and a list of such files read as one array."""

import bisect
import itertools
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optax_mup._lab import storage
from optax_mup._lab.errors import UserError

SUFFIXES = (".bin", ".npy")
WANTED = "Give `--tokens` a .bin or .npy file of tokens, or a folder or quoted pattern of them."
# llm.c's header is 256 int32. The first three are a magic number, a version and the token count.
_HEADER_BYTES = 1024
_LLMC_SHARDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_LLMC_QUESTIONS = 20240522
_SAMPLE_BYTES = 2**17


class Shard(NamedTuple):
    file: Path
    dtype: np.dtype
    # In bytes.
    offset: int
    size: int

    @property
    def kind(self) -> str:
        return f"{self.dtype.name} with {'a' if self.offset else 'no'} header"


def _npy(file: Path) -> Shard:
    try:
        array = np.load(file, mmap_mode="r")
    except (ValueError, tokenize.TokenError) as error:
        raise UserError(
            f"{file} is damaged or holds Python objects ({storage.reason(error)}). Save it again "
            "as one array of integers."
        ) from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else " in Fortran order"
        raise UserError(f"{file} holds {array.dtype}{order}. Save it as integers, in C order.")
    return Shard(file, array.dtype, array.offset, array.size)


def _llmc(file: Path, size: int, magic: int, version: int, count: int) -> Shard:
    if magic == _LLMC_QUESTIONS:
        raise UserError(f"{file} holds llm.c's evaluation questions. Name only the token shards.")
    known, dtype = _LLMC_SHARDS[magic]
    if version != known:
        raise UserError(
            f"{file} is an llm.c shard of version {version}, and only {known} is known. Save its "
            "tokens as .npy."
        )
    if size != (whole := _HEADER_BYTES + count * np.dtype(dtype).itemsize):
        raise UserError(
            f"{file} has {size:,} bytes, but its header promises {whole:,}. Copy it again whole."
        )
    return Shard(file, np.dtype(dtype), _HEADER_BYTES, count)


def _bare_type(sample: bytes) -> np.dtype:
    """Guesses the type of tokens with no header: int64, int32 or else uint16.

    It reads the bytes as pairs of a lower and an upper half. If they are wide tokens, the upper
    halves are zero or nearly so. If they are narrow ones, both halves are alike.
    """
    for half in ("<u4", "<u2"):
        width = 2 * np.dtype(half).itemsize
        pairs = np.frombuffer(sample[: len(sample) // width * width], half).reshape(-1, 2)
        # An upper half of all ones is that of negative padding, which is refused later by name.
        lower, upper = pairs[pairs[:, 1] < np.iinfo(half).max].max(axis=0, initial=0).tolist()
        # The upper half of a 32-bit token is at most 31 in the largest `vocabulary`.
        if upper * 2**11 < lower and (half == "<u2" or not upper):
            return np.dtype(f"<i{width}")
    return np.dtype("<u2")


def describe(file: Path) -> Shard:
    """Where a file's tokens lie, by its first bytes."""
    with storage.explained("read the tokens", file, WANTED), file.open("rb") as stream:
        if file.suffix.lower() not in SUFFIXES:
            raise UserError(
                f"{file} is no token file, by its suffix {file.suffix!r}. {WANTED} Text, also as "
                ".gz or .jsonl, goes to `--data`."
            )
        sample, size = stream.read(_SAMPLE_BYTES), file.stat().st_size
    if not size:
        raise UserError(f"{file} is empty. Copy it again whole, or remove it.")
    if sample.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(file)
    if sample.startswith(b"PK\x03\x04"):
        raise UserError(f"{file} is a zip archive, as of torch.save. Save its tokens as .npy.")
    magic, version, count = np.frombuffer(sample[:12].ljust(12, b"\0"), "<i4").tolist()
    if magic in (*_LLMC_SHARDS, _LLMC_QUESTIONS):
        return _llmc(file, size, magic, version, count)
    dtype = _bare_type(sample)
    if size % dtype.itemsize:
        raise UserError(
            f"{file} is no token file, or is cut short: {size:,} bytes are no whole number of "
            f"{dtype.name}. Copy it again whole."
        )
    return Shard(file, dtype, 0, size // dtype.itemsize)


class Shards:
    """Token files, sliced as one array.

    Each read opens its file again, because a corpus may have more files than a process can hold
    open. Nothing is memory-mapped, so memory does not grow with what has been read.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.starts = [0, *itertools.accumulate(shard.size for shard in shards)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        (at, stop, _), pieces = span.indices(len(self)), []
        while at < stop:
            number = bisect.bisect_right(self.starts, at) - 1
            file, dtype, offset, _ = self.shards[number]
            count = min(stop, self.starts[number + 1]) - at
            offset += (at - self.starts[number]) * dtype.itemsize
            with storage.explained("read the tokens", file, "Restore it, and then resume."):
                pieces.append(np.fromfile(file, dtype, count, offset=offset))
            if len(pieces[-1]) < count:
                raise UserError(f"{file} has become shorter. Restore it, and then resume.")
            at += count
        return np.concatenate(pieces)
