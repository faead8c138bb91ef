"""The models and data on which optimizers are compared."""

import collections
import functools
import gzip
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import optax
from jax import Array

from benchmarks.steps import convnet, decoder, gpt, llama
from optax_mup._lab.data import text
from optax_mup._lab.data.corpus import Corpus

CONTEXT, _SYMBOLS, _WORDS = 64, 64, 512
# The inputs and their labels.
Batch = tuple[np.ndarray, np.ndarray]


class Task(NamedTuple):
    data: Literal["shakespeare", "python", "library", "words", "headers", "copy", "fashion"]
    width: int
    layers: int
    batch: int
    steps: int


class Problem(NamedTuple):
    init: Callable[[Array], Any]
    forward: Callable[[Any, Any], Array]
    # From a seed and a step.
    batch: Callable[[int, int], Batch]
    held_out: list[Batch]

    def loss(self, params: Any, batch: Batch) -> Array:
        logits = self.forward(optax.tree.cast(params, np.float32), batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def data_path(variable: str, what: str) -> Path:
    if not (path := Path(os.environ.get(variable) or "unset")).exists():
        sys.exit(f"Set the environment variable {variable} to the path of {what}.")
    return path


def shakespeare() -> str:
    return str(data_path("SHAKESPEARE", "tinyshakespeare/input.txt, from karpathy/char-rnn"))


def _library(folder: str = "stdlib", pattern: str = "*.py") -> np.ndarray:
    """The ASCII of Python's own files, shuffled in blocks so that any tenth is typical."""
    files = sorted(Path(sysconfig.get_path(folder)).rglob(pattern))
    if not files:
        sys.exit(f"This Python has no {pattern} files. Install its development package.")
    source = b"".join(file.read_bytes() for file in files if "site-packages" not in file.parts)
    tokens = np.frombuffer(source.decode("ascii", "ignore").encode(), np.uint8)
    blocks = tokens[: len(tokens) - len(tokens) % 4096].reshape(-1, 4096)
    return np.random.default_rng(0).permutation(blocks).ravel()


def _words() -> np.ndarray:
    """The library's words, signs and runs of space. All but the commonest share one token."""
    words = re.findall(rb"[A-Za-z]+|\s+|.", _library()[: 2**23].tobytes())
    common = collections.Counter(words).most_common(_WORDS - 1)
    numbers = {word: i + 1 for i, (word, _) in enumerate(common)}
    return np.array([numbers.get(word, 0) for word in words])


def _language(task: Task) -> Problem:
    # On these data no sequence comes twice until all have come.
    headers = functools.partial(_library, "include", "*.h")
    epochs = {"library": _library, "words": _words, "headers": headers}.get(task.data)
    path = shakespeare() if task.data == "shakespeare" else None
    found = epochs() if epochs else text.load(path, CONTEXT).tokens[:]
    alphabet, tokens = np.unique(found, return_inverse=True)
    corpus = Corpus(tokens, len(alphabet))

    def batch(seed: int, step: int) -> Batch:
        starts = corpus.starts(seed, step, task.batch, CONTEXT, bool(epochs))
        return shifted(corpus.windows(corpus.parts[0], starts, CONTEXT))

    def shifted(windows: np.ndarray) -> Batch:
        return windows[:, :-1], windows[:, 1:]

    # 1,728 windows, which is all of Shakespeare's held-out tenth.
    first = len(tokens) - len(tokens) // 10
    starts = np.linspace(first, len(tokens) - CONTEXT - 1, 1728).astype(int)
    windows = tokens[starts[:, None] + np.arange(CONTEXT + 1)].astype(np.int32)
    held_out, sizes = [shifted(part) for part in np.split(windows, 144)], (task.width, task.layers)
    if task.data == "words":
        return Problem(lambda key: llama.init(key, _WORDS, *sizes), llama.forward, batch, held_out)
    if task.data == "headers":
        model: Any = decoder.Decoder(len(alphabet), *sizes)
        return Problem(lambda key: model.init(key, held_out[0][0]), model.apply, batch, held_out)
    return Problem(
        lambda key: gpt.init(key, len(alphabet), CONTEXT, *sizes), gpt.forward, batch, held_out
    )


def _copying(task: Task) -> Problem:
    """Each sequence is random for its first half, and then repeats that."""

    def batch(seed: int, step: int, size: int = task.batch) -> Batch:
        half = np.random.default_rng([seed, step]).integers(_SYMBOLS, size=(size, CONTEXT // 2))
        tokens = np.tile(half, 3).astype(np.int32)
        return tokens[:, :CONTEXT], tokens[:, 1 : CONTEXT + 1]

    def init(key: Array) -> Any:
        return gpt.init(key, _SYMBOLS, CONTEXT, task.width, task.layers)

    return Problem(init, gpt.forward, batch, [batch(2**31, i, 12) for i in range(144)])


def fashion(split: str) -> Batch:
    """Fashion-MNIST's "train" or "t10k", with standardised pixels."""
    folder = data_path("FASHION_MNIST", "the folder with Fashion-MNIST's four .gz files")

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    pixels = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1).astype(np.float32)
    labels = read(f"{split}-labels-idx1-ubyte.gz", 8).astype(np.int32)
    return (pixels - pixels.mean()) / pixels.std(), labels


def _images(task: Task) -> Problem:
    (images, labels), test = fashion("train"), fashion("t10k")

    def batch(seed: int, step: int) -> Batch:
        chosen = np.random.default_rng([seed, step]).integers(len(labels), size=task.batch)
        return images[chosen], labels[chosen]

    model: Any = convnet.ConvNet(task.width, task.layers)
    held_out = list(zip(np.split(test[0], 100), np.split(test[1], 100), strict=True))
    return Problem(lambda key: model.init(key, images[:1]), model.apply, batch, held_out)


@functools.cache
def problem(task: Task) -> Problem:
    return {"fashion": _images, "copy": _copying}.get(task.data, _language)(task)
