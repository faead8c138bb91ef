"""A model with its optimizer, and the compiled functions that train and measure it."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optax_mup as mup
from optax_mup._lab import placement, rules
from optax_mup._lab.config import Config
from optax_mup._lab.model import Transformer


def blank_model(config: Config, vocabulary: int) -> tuple[Any, Any]:
    """The model's graph, and parameters whose matrices are yet to be drawn."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Transformer(config, vocabulary, nnx.Rngs(0))))
    # `initialize` keeps the gains as they are, and these are the model's only other parameters.
    return graph, jax.tree.map(lambda x: np.broadcast_to(np.ones((), x.dtype), x.shape), shapes)


@functools.partial(jax.jit, static_argnames="graph")
def loss(graph: Any, params: Any, tokens: Array) -> Array:
    logits = nnx.merge(graph, params)(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _step(
    graph: Any, config: Config, peak: float, params: Any, opt_state: Any, tokens: Array
) -> tuple[Array, Any, Any]:
    value, grads = jax.value_and_grad(lambda p: loss(graph, rules.seen(config, p), tokens))(params)
    updates, opt_state = rules.optimizer(config, peak).update(grads, opt_state, params)
    return value, optax.apply_updates(params, updates), opt_state


class Learner:
    def __init__(self, config: Config, vocabulary: int, mesh: Mesh) -> None:
        self.config, self._mesh = config, mesh
        # Runs that differ only in these share one compiled step.
        self._program = config.model_copy(
            update={"learning_rate": 1.0, "seed": 0, "out": None, "data": None}
        )
        self._graph, blank = blank_model(config, vocabulary)
        key, blank = jax.random.key(config.seed), placement.put_params(blank, mesh)
        self.params = mup.initialize(key, blank, radius=config.radius, layout=rules.layout(config))
        tx = rules.optimizer(config, config.learning_rate)
        placed = jax.tree.map(lambda x: x.sharding, blank), mup.state_shardings(tx, blank)
        self.opt_state = jax.jit(tx.init, out_shardings=placed[1])(self.params)
        self._step = jax.jit(
            _step,
            static_argnames=("graph", "config"),
            donate_argnames=("params", "opt_state"),
            out_shardings=(NamedSharding(mesh, PartitionSpec()), *placed),
        )

    def step(self, tokens: np.ndarray) -> Array:
        """Trains on one batch, and returns its loss without waiting for it."""
        peak, batch = self.config.learning_rate, placement.put_batch(tokens, self._mesh)
        value, self.params, self.opt_state = self._step(
            self._graph, self._program, peak, self.params, self.opt_state, batch
        )
        return value

    def evaluate(self, batches: np.ndarray) -> float:
        params = rules.seen(self.config, self.params)
        placed = (placement.put_batch(tokens, self._mesh) for tokens in batches)
        return float(np.mean([float(loss(self._graph, params, batch)) for batch in placed]))

    def norms(self) -> Any:
        """The norm report. A rule with no bound of its own is set against the radius."""
        params, layout = rules.seen(self.config, self.params), rules.layout(self.config)
        return mup.norm_report(params, self.opt_state, radius=self.config.radius, layout=layout)
