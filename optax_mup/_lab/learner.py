"""A model with its optimizer, and the compiled functions that train and measure it."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import optax_mup as mup
from optax_mup._lab import rules
from optax_mup._lab.config import Config
from optax_mup._lab.model import Transformer


def blank_model(config: Config, vocabulary: int) -> tuple[Any, Any]:
    """The model's graph, and parameters whose matrices are yet to be drawn."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Transformer(config, vocabulary, nnx.Rngs(0))))
    # `initialize` keeps the gains as they are, and these are the model's only other parameters.
    return graph, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)


@functools.partial(jax.jit, static_argnames="graph")
def loss(graph: Any, params: Any, tokens: Array) -> Array:
    logits = nnx.merge(graph, params)(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@functools.partial(
    jax.jit, static_argnames=("graph", "config"), donate_argnames=("params", "opt_state")
)
def _step(
    graph: Any, config: Config, peak: float, params: Any, opt_state: Any, tokens: Array
) -> tuple[Array, Any, Any]:
    value, grads = jax.value_and_grad(lambda p: loss(graph, rules.seen(config, p), tokens))(params)
    updates, opt_state = rules.optimizer(config, peak).update(grads, opt_state, params)
    return value, optax.apply_updates(params, updates), opt_state


class Learner:
    def __init__(self, config: Config, vocabulary: int) -> None:
        self.config = config
        # Runs that differ only in these share one compiled step.
        self._program = config.model_copy(
            update={"learning_rate": 1.0, "seed": 0, "out": None, "data": None}
        )
        self._graph, blank = blank_model(config, vocabulary)
        key, layout = jax.random.key(config.seed), rules.layout(config)
        self.params = jax.device_put(
            mup.initialize(key, blank, radius=config.radius, layout=layout)
        )
        self.opt_state = jax.jit(rules.optimizer(config, config.learning_rate).init)(self.params)

    def step(self, tokens: np.ndarray) -> Array:
        """Trains on one batch, and returns its loss without waiting for it."""
        peak = self.config.learning_rate
        value, self.params, self.opt_state = _step(
            self._graph, self._program, peak, self.params, self.opt_state, tokens
        )
        return value

    def evaluate(self, batches: np.ndarray) -> float:
        params = rules.seen(self.config, self.params)
        return float(np.mean([loss(self._graph, params, tokens) for tokens in batches]))

    def norms(self) -> Any:
        """The norm report. A rule with no bound of its own is set against the radius."""
        params, layout = rules.seen(self.config, self.params), rules.layout(self.config)
        return mup.norm_report(params, self.opt_state, radius=self.config.radius, layout=layout)
