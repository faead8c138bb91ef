"""Loads the corpus that a config names, from text or from token files."""

from optax_mup._lab.config import Config
from optax_mup._lab.data import text, token_files
from optax_mup._lab.data.corpus import Corpus


def load_corpus(config: Config) -> Corpus:
    if config.tokens is None:
        return text.load(config.data, config.context)
    corpus = token_files.load(config.tokens, config.vocabulary, config.context)
    # Draw the validation batches once, so that a `vocabulary` that is too small is usually refused
    # before anything is written or compiled.
    corpus.validation(config.batch_size, config.context)
    return corpus
