"""Loads the corpus that a config names, from text or from token files."""

import dataclasses

from optax_mup._lab.config import Config
from optax_mup._lab.data import text, token_files
from optax_mup._lab.data.corpus import Corpus

_CHECKED_SEQUENCES = 64


def load_corpus(config: Config) -> Corpus:
    if config.tokens is None:
        corpus = text.load(config.data, config.context)
        return dataclasses.replace(corpus, vocabulary=config.vocabulary or corpus.vocabulary)
    corpus = token_files.load(config.tokens, config.vocabulary, config.context)
    # Reading checks each token against `vocabulary`. A sample usually finds one that is too small
    # before anything is written or compiled.
    corpus.validation(_CHECKED_SEQUENCES, config.context)
    corpus.batch(config.seed, 0, _CHECKED_SEQUENCES, config.context)
    return corpus
