"""Sorts token files into those for training and for validation, as a corpus."""

import os
import re
import zlib
from pathlib import Path

from optax_mup._lab import storage
from optax_mup._lab.config import MAX_VOCABULARY
from optax_mup._lab.data import files, shards
from optax_mup._lab.data.corpus import HELD_OUT_PARTS, Corpus
from optax_mup._lab.data.shards import Shards
from optax_mup._lab.errors import UserError

# The files may be far larger than memory. The checksum reads this many tokens of each part, and a
# few of each further file.
_SUMMED, _SUMMED_OF_EACH = 2**22, 2**8
_CHUNK = 2**22
_SPLITS = {"train": "train", "training": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val")


def _split_of(name: str) -> str:
    """The split that a path names last, as in `fineweb_val_000000.bin` or `val/0.npy`."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), "")


def _token_files(source: Path) -> list[Path]:
    found = files.find(source)
    # A broken link to a shard is kept, so that reading it says what is wrong.
    return [
        f for f in sorted(found.files + found.unreadable) if f.suffix.lower() in shards.SUFFIXES
    ]


def _beside(pattern: Path) -> list[Path]:
    """The validation files that go with a pattern such as `fineweb_train_*.bin`."""
    before, word, after = str(pattern).rpartition("train")
    # Drop the rest of the name, which may pick training shards by number.
    after = re.sub(r"^[^/\\]*", "*", after, count=1)
    found = (
        f for name in ("val", "eval", "dev") for f in _token_files(Path(before + name + after))
    )
    return [file for file in found if _split_of(str(file)) == "val"] if word else []


def _sorted_out(source: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The files for training, for validation, and for neither."""
    pattern = files.is_pattern(source)
    if not (pattern or os.path.isdir(source)):
        return [source], [], []
    found = _token_files(source)
    if not found:
        raise UserError(f"{source} has no .bin or .npy file. {shards.WANTED}")
    train, held = [source / "train.bin"], [source / "val.bin"]
    if not {*train, *held} <= {*found}:
        # Names count from the folder that the user gave, which may itself be called `test`.
        root = os.path.commonpath([file.parent for file in found]) if pattern else source
        splits = {file: _split_of(str(file.relative_to(root))) for file in found}
        name = "train" if "train" in splits.values() else ""
        train, held = ([f for f in found if splits[f] == own] for own in (name, "val"))
    if not train:
        raise UserError(f"{source} has only validation or test files. Add those for training.")
    used = {*train, *held}
    held = held or (_beside(source) if pattern else [])
    return train, held, [file for file in found if file not in used]


def _largest(tokens: Shards) -> int:
    return max(int(tokens[at : at + _CHUNK].max()) for at in range(0, len(tokens), _CHUNK))


def load(tokens: str, vocabulary: int | None, context: int) -> Corpus:
    source = storage.on_disk(tokens, "tokens")
    train, held, unused = _sorted_out(source)
    parts = [Shards([shards.describe(f) for f in own]) for own in (train, held) if own]
    least, salt = (context + 1) * (1 if held else HELD_OUT_PARTS), 0
    for part in parts:
        if len(part) < least:
            raise UserError(
                f"{source if part.shards[1:] else part.shards[0].file} is too short: it has "
                f"{len(part)} tokens, and this `context` needs {least}. Add tokens, or lower "
                "`context`."
            )
        for shard, start in zip(part.shards[1:], part.starts[1:], strict=False):
            if shard.size:
                salt = zlib.crc32(part[start : start + _SUMMED_OF_EACH].data, salt)
    filled = [shard for part in parts for shard in part.shards if shard.size]
    first = filled[0]
    if other := next((shard for shard in filled if shard.kind != first.kind), None):
        raise UserError(
            f"{first.file} holds {first.kind}, and {other.file} {other.kind}. "
            "Name only token files of one tokenizer, saved in one way."
        )
    vocabulary = vocabulary or max(1, *map(_largest, parts)) + 1
    if vocabulary > MAX_VOCABULARY:
        raise UserError(
            f"{source} holds {vocabulary - 1:,}, and the limit for a token is "
            f"{MAX_VOCABULARY - 1:,}. Check that it holds tokens, with no negative padding."
        )
    validation = f"{len(held)} for validation" if held else "whose last tenth is for validation"
    notices = (f"Files of {first.dtype.name} tokens: {len(train)} for training, {validation}",)
    notices += files.notice("Files left out as neither training nor validation", unused)
    return Corpus(parts[0], vocabulary, parts[1] if held else None, notices, _SUMMED, salt)
