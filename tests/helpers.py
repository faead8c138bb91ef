"""Short ways to drive a transformation, and a small real training run."""

import functools

import chex
import jax
import jax.numpy as jnp
import optax

import optax_mup as mup
from optax_mup._lab.config import Config
from optax_mup._lab.data import text
from optax_mup._lab.train import learner
from optax_mup._linalg import products
from tests import references as ref

SMALL = Config(rule="sso", width=64, layers=1, head_size=16, batch_size=8, context=32)


def stepper(tx):
    """A compiled `(params, state, grads) -> (params, state)`."""

    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def history(tx, params, gradient, steps):
    """The params after each step, in float64. `init` runs under `jit` too."""

    def step(carry, _):
        params, state = stepper(tx)(*carry, gradient(carry[0]))
        return (params, state), params

    run = jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=steps)[1])
    return jax.tree.map(ref.f64, run(params))


def chained(constraint):
    """Makes an optimizer of Muon's step and `constraint(rate, **given)`."""
    return lambda rate, **given: optax.chain(
        mup.scale_by_msign(), optax.scale_by_learning_rate(rate), constraint(rate, **given)
    )


def update_once(tx, params, grads):
    """The update and the new state.

    Outside `jit`, each of the engine's programs is compiled once and shared by all tests. Under a
    `jit` of the test's own it would be compiled again, so that one is only traced.
    """

    def update(params, grads):
        return tx.update(grads, tx.init(params), params)

    found = update(params, grads)
    chex.assert_trees_all_equal_shapes(found, jax.eval_shape(update, params, grads))
    return found


def step_once(tx, params, grads):
    """The new parameters and state."""
    updates, state = update_once(tx, params, grads)
    return optax.apply_updates(params, updates), state


def step_each(tx, weights, grads):
    """`step_once` on each of a batch of bare matrices."""
    return jax.vmap(functools.partial(step_once, tx))(jnp.asarray(weights), jnp.asarray(grads))


class RealTask:
    """A transformer on the standard library's source."""

    def __init__(self, config=SMALL):
        self.config, self.corpus = config, text.load(None, config.context)
        graph, self.blank = learner.blank_model(config, self.corpus.vocabulary)
        # Compiled ahead of time, so that it outlives the cache clearing of the rounding fixture.
        both = jax.jit(jax.value_and_grad(functools.partial(learner.loss, graph)))
        self.loss_and_grads = both.lower(self.blank, self.batch(0)).compile()
        self._unit_params = mup.initialize(jax.random.key(0), self.blank, radius=1.0)

    def batch(self, step):
        return self.corpus.batch(0, step, self.config.batch_size, self.config.context)

    def params(self, radius=1.0):
        def sized(keys, x):
            path = jax.tree_util.keystr(keys)
            return x * radius if "blocks" in path and "kernel" in path else x

        return jax.tree.map_with_path(sized, self._unit_params)

    def run(self, tx, steps, radius=1.0):
        """Yields the loss, the gradients, and the new parameters and state of each step."""
        params, step = self.params(radius), stepper(tx)
        state = tx.init(params)
        for i in range(steps):
            loss, grads = self.loss_and_grads(params, self.batch(i))
            params, state = step(params, state, grads)
            yield float(loss), grads, params, state


def stateless(function):
    """A rule for `per_matrix`, from `function(step, weight, **extra)`."""

    def update(step, state, weight, **extra):
        return function(step, weight, **extra), state

    return optax.GradientTransformationExtraArgs(lambda _: (), update)


def preconditioned(decay=1 / 8):
    """A rule for `per_matrix` with a matrix, a vector and an integer in its state.

    It is no good optimizer, but its result changes if any input is transposed or mixed up.
    """

    def init(weight):
        left = jnp.zeros((len(weight),) * 2, weight.dtype)
        return {"left": left, "columns": jnp.sum(weight**2, 0), "count": jnp.int32(0)}

    def update(step, state, weight, *, unit, **_):
        left, count = state["left"] + products.exact(step, step.T), state["count"] + 1
        step = unit * products.exact(left, step) / (count * state["columns"]) + decay * weight
        return step, state | {"left": left, "count": count}

    return optax.GradientTransformationExtraArgs(init, update)
