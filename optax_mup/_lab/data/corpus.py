"""Tokens with a held-out part, in batches that depend only on seed and step."""

import functools
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from optax_mup._lab.errors import UserError

HELD_OUT_PARTS = 10
_VALIDATION_TOKENS = 2**15
# A mapped file may be far larger than memory, so its checksum reads only this many tokens.
_SUMMED_TOKENS = 2**22


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    vocabulary: int
    # None holds out the last tenth of `tokens`.
    held_out: np.ndarray | None = None
    # Files of a folder that hold no UTF-8 text.
    skipped: tuple[Path, ...] = ()

    @property
    def _parts(self) -> tuple[np.ndarray, np.ndarray]:
        if self.held_out is not None:
            return self.tokens, self.held_out
        cut = len(self.tokens) - len(self.tokens) // HELD_OUT_PARTS
        return self.tokens[:cut], self.tokens[cut:]

    @functools.cached_property
    def checksum(self) -> int:
        total = 0
        for part in self._parts:
            read = part[:_SUMMED_TOKENS] if isinstance(part, np.memmap) else part
            total = zlib.crc32(read.data, zlib.crc32(str(len(part)).encode(), total))
        return total

    def _windows(self, part: np.ndarray, starts: np.ndarray, context: int) -> np.ndarray:
        windows = np.asarray(part[starts[..., None] + np.arange(context + 1)], np.int32)
        if (largest := windows.max()) >= self.vocabulary:
            raise UserError(
                f"`tokens` holds the token {largest}, but `vocabulary` is {self.vocabulary}. "
                "Raise it, or leave it out."
            )
        return windows

    def batch(self, seed: int, step: int, size: int, context: int) -> np.ndarray:
        """Training sequences, each with one more token as the last target."""
        part = self._parts[0]
        starts = np.random.default_rng([seed, step]).integers(len(part) - context, size=size)
        return self._windows(part, starts, context)

    def validation(self, size: int, context: int) -> np.ndarray:
        """Batches that are spread evenly over the held-out part, and the same in every run."""
        part = self._parts[1]
        batches = max(min(_VALIDATION_TOKENS, len(part)) // (size * context), 1)
        starts = np.linspace(0, len(part) - context - 1, batches * size)
        return self._windows(part, starts.astype(np.int64).reshape(batches, size), context)
