"""Trains one model at any rate and seed, with one compilation for all of them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_mup._recipe import recipe
from optax_mup._tools.built import Parts, variables_of
from optax_mup._tools.prepare import prepare
from optax_mup._tools.state_shardings import state_shardings
from optax_mup._tools.sweep.data import Data
from optax_mup._tools.sweep.saved import checksum
from optax_mup._trees import nnx_of

# With no held-out batches, a run is judged by its training loss over this last share of its steps.
_TAIL = 0.1


def recipe_options(options: dict[str, Any]) -> dict[str, Any]:
    """Without those that are `prepare`'s own."""
    return {k: x for k, x in options.items() if k not in inspect.signature(prepare).parameters}


class Trainer:
    def __init__(
        self, parts: Parts, loss: Callable[..., Any], data: Data, options: dict[str, Any]
    ) -> None:
        self._parts, self._user_loss, self._data, self._options = parts, loss, data, options
        self._seed: int | None = None
        self._evaluate = jax.jit(functools.partial(self._loss, training=False))

    def _loss(self, params: Any, variables: Any, batch: Any, training: bool = True) -> Any:
        model, *others = self._parts.assemble(params, variables)
        if nnx_of(model) and not training:
            model.eval()
        return self._user_loss(model, *others, batch), variables_of(model)

    def _first_loss(self, params: Any, batch: Any) -> Any:
        return self._loss(params, self._parts.variables, batch)[0]

    def _sweep_step(self, carried: tuple[Any, Any, Any], batch: Any, rate: Array) -> Any:
        params, variables, state = carried
        differentiated = jax.value_and_grad(self._loss, has_aux=True)
        (loss, variables), grads = differentiated(params, variables, batch)
        # This is the optimizer of `prepare`, made again so that its rate is traced.
        options = recipe_options(self._options)
        tx = recipe(self._data.steps, learning_rate=rate, layout=self._layout, **options)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), variables, state), loss

    def checksum(self) -> str:
        """Of the model's first values and the program of its loss, so that any edit changes it."""
        params, variables = self._parts.params, self._parts.variables
        programs = [jax.jit(self._loss).lower(params, variables, self._data.batch(0))]
        programs += [self._evaluate.lower(params, variables, x) for x in self._data.held_out[:1]]
        return checksum([params, variables, *(x.as_text().encode() for x in programs)])

    def _begin(self, seed: int) -> Any:
        """The parameters, variables and optimizer state from which every run of a seed starts."""
        steps, batch, _ = self._data
        given = (jax.random.key(seed), self._first_loss, self._parts.params, batch(0))
        params, tx, self._layout = prepare(*given, steps=steps, **self._options)
        start = (params, self._parts.variables, jax.jit(tx.init)(params))
        # The step would compile again if its results differed from its arguments in their sharding,
        # or in a weak type such as that of `jnp.array(1.0)`.
        start = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), start)
        placed, own = None, jax.tree.map(lambda x: x.sharding, start[0])
        if all(isinstance(x, jax.NamedSharding) for x in jax.tree.leaves(own)):
            replicated = jax.NamedSharding(jax.tree.leaves(own)[0].mesh, jax.P())
            placed = (own, replicated, state_shardings(tx, params))
            start = jax.device_put(start, placed)
        if self._seed is None:
            self._step = jax.jit(self._sweep_step, out_shardings=(placed, None))
        return start

    def run(self, rate: float, seed: int, advance: Callable[[], Any]) -> float:
        """The final loss. `advance` is called after each step."""
        if seed != self._seed:
            self._start, self._seed = self._begin(seed), seed
        (steps, batch, held_out), carried, losses = self._data, self._start, []
        for step in range(steps):
            carried, loss = self._step(carried, batch(step), rate)
            losses.append(loss)
            # Waiting for the step before keeps the device busy, and the progress bar true.
            jax.block_until_ready(losses[-2:-1])
            advance()
        if held_out:
            losses = [self._evaluate(*carried[:2], x)[0] for x in held_out]
            sizes = [_examples(x) for x in held_out]
            return float(np.average(np.array(losses, float), weights=sizes))
        return float(np.mean(np.array(losses[-max(round(_TAIL * steps), 1) :], float)))


def _examples(batch: Any) -> int:
    """A batch's weight in a mean, since the last of a set is often smaller."""
    return max((np.size(x) for x in jax.tree.leaves(batch)), default=1)
