"""Maps files of raw uint16 tokens, as nanoGPT writes them, as a corpus."""

from pathlib import Path

import numpy as np

from optax_mup._lab.data.corpus import HELD_OUT_PARTS, Corpus
from optax_mup._lab.errors import UserError

_WANTED = "Give `--tokens` a .bin file of uint16 tokens, or a folder with train.bin and val.bin."
_SAMPLE = 2**16


def _map(file: Path, least: int) -> np.ndarray:
    try:
        size = file.stat().st_size
        if file.suffix.lower() != ".bin" or size % 2:
            raise UserError(f"{file} is no token file. {_WANTED} Text goes to `--data`.")
        if size // 2 < least:
            raise UserError(
                f"{file} is too short: it has {size // 2} tokens, and this `context` needs "
                f"{least}. Add tokens, or lower `context`."
            )
        tokens = np.memmap(file, "<u2", mode="r")
    except OSError as error:
        raise UserError(f"cannot read the tokens {file}: {error.strerror}. {_WANTED}") from None
    # Wider tokens read as pairs, whose upper half is 0, or at most 3 in the largest vocabularies.
    lower, upper = (int(tokens[start:_SAMPLE:2].max()) for start in (0, 1))
    if upper * 2**14 < lower:
        raise UserError(
            f"{file} seems to hold tokens of 32 or 64 bits. Save them as uint16, which holds a "
            "vocabulary of up to 65,536."
        )
    return tokens


def load(tokens: str, vocabulary: int | None, context: int) -> Corpus:
    source = Path(tokens).expanduser()
    if source.is_dir():
        parts = [_map(source / name, context + 1) for name in ("train.bin", "val.bin")]
    else:
        parts = [_map(source, HELD_OUT_PARTS * (context + 1))]
    vocabulary = vocabulary or max(1, *(int(part.max()) for part in parts)) + 1
    return Corpus(parts[0], vocabulary, parts[1] if len(parts) > 1 else None)
