"""Loads the corpus that a config names, from text or from token files."""

import contextlib
import dataclasses

from optax_mup._lab.config import Config
from optax_mup._lab.data import text, token_files
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.errors import UserError

_CHECKED_SEQUENCES = 64


def _load(config: Config, formats: bool, resumes: bool) -> Corpus:
    if config.tokens is None:
        corpus = text.load(config.data, config.context, formats, resumes)
        return dataclasses.replace(corpus, vocabulary=config.vocabulary or corpus.vocabulary)
    corpus = token_files.load(config.tokens, config.vocabulary, config.context, formats)
    # Read a sample, so that a `vocabulary` that is too small is usually refused before anything is
    # written or compiled.
    corpus.validation(_CHECKED_SEQUENCES, config.context)
    corpus.batch(config.seed, 0, _CHECKED_SEQUENCES, config.context)
    return corpus


def load_corpus(config: Config, checksum: int | None = None) -> Corpus:
    """`checksum` is that of the run to be resumed, if there is one.

    A run may have started under a release that took a shard's header for tokens, read JSON lines
    as plain text, and skipped archives and links. It goes on with the corpus that it started on.
    """

    def as_started() -> Corpus | None:
        with contextlib.suppress(UserError):
            if checksum is not None and (plain := _load(config, False, True)).checksum == checksum:
                notice = "The files are read as when this run started, with no regard to format."
                return dataclasses.replace(plain, notices=(notice,))
        return None

    try:
        corpus = _load(config, True, checksum is not None)
    except UserError:
        if plain := as_started():
            return plain
        raise
    return corpus if checksum is None or checksum == corpus.checksum else as_started() or corpus
