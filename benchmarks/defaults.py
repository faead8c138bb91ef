"""The runs behind the library's defaults: `python benchmarks/defaults.py [bytes|words] [a=b,...]`.

Each argument after the first is one run, given as its changes from the defaults, such as
`radius=4,rate=0.1` or `optimizer=adamw`. It prints the validation loss of each.
"""

import collections
import functools
import re
import sys
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_mup as mup
from optax_mup._lab.config import Config
from optax_mup._lab.data import text
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.train import learner
from optax_mup._lab.train.optimizer import schedule

CONFIG = Config(rule="sso", steps=400)
WORDS = 8192


class Run(NamedTuple):
    optimizer: str = "sso"
    others: str = CONFIG.others
    # 0 stands for the library's own.
    head_scale: float = 0.0
    rate: float = CONFIG.learning_rate
    radius: float = CONFIG.radius
    momentum: float = CONFIG.momentum
    # Multiplies the embedding that `initialize` draws.
    embedding: float = 1.0
    seed: int = 0

    @property
    def layout(self) -> dict[str, mup.Rule]:
        return {"head/kernel": mup.Rule(scale=self.head_scale or None)}


def as_words(corpus: Corpus) -> Corpus:
    """The same text over a large vocabulary, most of whose rows are rarely seen."""
    words = re.findall(rb"\w+|\s+|.", corpus.tokens[:].tobytes())
    common = collections.Counter(words).most_common(WORDS - 1)
    index = {word: i + 1 for i, (word, _) in enumerate(common)}
    return Corpus(np.array([index.get(word, 0) for word in words]), WORDS)


def optimizer(run: Run) -> optax.GradientTransformation:
    rate = schedule(CONFIG.model_copy(update={"learning_rate": run.rate}))
    if run.optimizer == "adamw":
        return mup.adamw(rate, b1=run.momentum, layout=run.layout)
    given: dict[str, Any] = {"momentum": run.momentum, "others": run.others, "layout": run.layout}
    if run.optimizer in ("post_clip", "pre_decay"):
        return mup.muon(rate, constraint=run.optimizer, radius=run.radius, **given)
    if run.optimizer in ("sso", "muon_sphere"):
        given["radius"] = run.radius
    return getattr(mup, run.optimizer)(rate, **given)


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(graph: Any, kind: tuple, numbers: tuple, params: Any, state: Any, tokens: Any) -> Any:
    grads = jax.grad(learner.loss, argnums=1)(graph, params, tokens)
    updates, state = optimizer(Run(*kind, *numbers)).update(grads, state, params)
    return optax.apply_updates(params, updates), state


def validation_loss(corpus: Corpus, run: Run) -> float:
    graph, params = learner.blank_model(CONFIG, corpus.vocabulary)
    params = mup.initialize(jax.random.key(run.seed), params, radius=run.radius, layout=run.layout)
    params["embed"] = jax.tree.map(lambda x: run.embedding * x, params["embed"])
    state, shape = jax.jit(optimizer(run).init)(params), (CONFIG.batch_size, CONFIG.context)
    for i in range(CONFIG.steps):
        params, state = step(
            graph, run[:3], run[3:], params, state, corpus.batch(run.seed, i, *shape)
        )
    return float(np.mean([learner.loss(graph, params, x) for x in corpus.validation(*shape)]))


def main(tokens: str = "bytes", *runs: str) -> None:
    corpus = text.load(None, CONFIG.context)
    corpus = as_words(corpus) if tokens == "words" else corpus
    for changes in runs or ["seed=0"]:
        pairs = (change.split("=") for change in changes.split(","))
        run, start = Run(**{k: type(getattr(Run(), k))(v) for k, v in pairs}), time.monotonic()
        loss = validation_loss(corpus, run)
        print(f"{tokens} {changes:44} {loss:.4f} ({time.monotonic() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
