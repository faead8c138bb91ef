"""Tokens with a held-out part, in batches that depend only on seed and step."""

import functools
import math
import zlib
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from optax_mup._lab.errors import UserError

HELD_OUT_PARTS = 10
_VALIDATION_TOKENS = 2**15
_CHUNK = 2**22


class Tokens(Protocol):
    """An array, or files that read like one."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class Part(NamedTuple):
    """The training or the held-out stretch of a corpus."""

    tokens: Tokens
    start: int
    size: int

    def read(self, start: int, count: int) -> np.ndarray:
        return self.tokens[self.start + start : self.start + min(start + count, self.size)]


@functools.lru_cache(maxsize=4)
def _shuffle(seed: int, epoch: int, count: int) -> tuple[int, int, int]:
    """An epoch's order of `count` sequences: a stride, a first index, and a random offset.

    A stride that is coprime to `count` visits each once, with no permutation to store. One near the
    golden section of `count` spreads the visits evenly, so that every batch mixes all the shards.
    """
    first, shift = np.random.default_rng([seed, epoch]).integers(2**62, size=2).tolist()
    stride = round(count * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride, first, shift


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens
    vocabulary: int
    # None holds out the last tenth of `tokens`.
    held_out: Tokens | None = None
    # What the user should know of how it was read.
    notices: tuple[str, ...] = ()
    # The checksum reads at most this many tokens of each part, and starts from `salt`.
    summed: int | None = None
    salt: int = 0

    @property
    def parts(self) -> tuple[Part, Part]:
        size = len(self.tokens)
        if self.held_out is not None:
            return Part(self.tokens, 0, size), Part(self.held_out, 0, len(self.held_out))
        cut = size - size // HELD_OUT_PARTS
        return Part(self.tokens, 0, cut), Part(self.tokens, cut, size - cut)

    @functools.cached_property
    def checksum(self) -> int:
        """Run folders hold it, so its value for a corpus must never change."""
        total = self.salt
        for part in self.parts:
            total = zlib.crc32(str(part.size).encode(), total)
            end = min(part.size, self.summed or part.size)
            for start in range(0, end, _CHUNK):
                total = zlib.crc32(part.read(start, min(_CHUNK, end - start)).data, total)
        return total

    def windows(self, part: Part, starts: np.ndarray, context: int) -> np.ndarray:
        """The sequences at `starts`, each with one more token as the last target."""
        rows = np.stack([part.read(start, context + 1) for start in starts.ravel().tolist()])
        if (smallest := rows.min()) < 0:
            raise UserError(f"`tokens` holds {smallest}, which is no token. Remove such padding.")
        if (largest := rows.max()) >= self.vocabulary:
            raise UserError(
                f"`tokens` holds the token {largest}, but `vocabulary` is {self.vocabulary}. "
                "Raise it, or leave it out."
            )
        return rows.astype(np.int32).reshape(*starts.shape, -1)

    def starts(
        self, seed: int, step: int, size: int, context: int, epochs: bool = False
    ) -> np.ndarray:
        """Where a step's training sequences start. With `epochs` none repeats until all have."""
        last = self.parts[0].size - context - 1
        if not epochs:
            return np.random.default_rng([seed, step]).integers(last + 1, size=size)
        count, spare = last // context + 1, last % context

        def start(number: int) -> int:
            stride, first, shift = _shuffle(seed, number // count, count)
            return (first + stride * number) % count * context + shift % (spare + 1)

        return np.array([start(step * size + row) for row in range(size)])

    def validation_starts(self, size: int, context: int) -> np.ndarray:
        """Where the validation sequences start, by batch: evenly spread, and alike in every run."""
        held = self.parts[1].size
        batches = max(min(_VALIDATION_TOKENS, held) // (size * context), 1)
        starts = np.linspace(0, held - context - 1, batches * size)
        return starts.astype(np.int64).reshape(batches, size)

    def batch(self, seed: int, step: int, size: int, context: int) -> np.ndarray:
        return self.windows(self.parts[0], self.starts(seed, step, size, context), context)

    def validation(self, size: int, context: int) -> np.ndarray:
        return self.windows(self.parts[1], self.validation_starts(size, context), context)
