"""Runs a chain, and records what enters and leaves each of its constraints.

Constraints name these values in the jaxpr. A copy of that jaxpr gets a callback beside each name.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.extend.core import jaxpr_as_fun

from optax_mup._rules.constraint import LABEL
from optax_mup._trees import flatten

Arrays = dict[str, np.ndarray]
# Wrappers such as `apply_if_finite` put a chain inside these primitives.
_INNER_JAXPRS = {"cond": "branches", "jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr"}


class Passage(NamedTuple):
    """One parameter's way through the constraint of this name."""

    name: str
    rate: float | None
    before: np.ndarray
    after: np.ndarray


class Run(NamedTuple):
    passages: dict[str, list[Passage]]
    updates: Arrays
    state: Any

    def step(self, path: str) -> np.ndarray:
        """The update before any constraint has changed it."""
        return self.passages[path][0].before if path in self.passages else self.updates[path]


def wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def _with_callbacks(closed: Any, callback: Callable[[str], Any]) -> Any:
    """The jaxpr with `callback(label)` called on each labelled value, or itself if it has none."""
    equations, changed = [], False
    for equation in closed.eqns:
        given = equation.params
        if equation.primitive.name == "name" and given["name"].startswith(LABEL):
            call = functools.partial(jax.debug.callback, callback(given["name"]))
            (added,) = jax.make_jaxpr(call)(equation.invars[0].aval).eqns
            equations.append(added.replace(invars=equation.invars))
            changed = True
        elif key := _INNER_JAXPRS.get(equation.primitive.name):
            inner = jax.tree.map(lambda own: _with_callbacks(own, callback), given[key])
            changed |= inner != given[key]
            equation = equation.replace(params={**given, key: inner})
        equations.append(equation)
    if not changed:
        return closed
    # Traced again, so that the enclosing equations learn of the callbacks' effects.
    edited = type(closed)(closed.jaxpr.replace(eqns=equations), closed.consts)
    return jax.make_jaxpr(jaxpr_as_fun(edited))(*closed.in_avals)


class Prober:
    def __init__(self, tx: optax.GradientTransformation, params: Any) -> None:
        self._flat, self._tx = flatten(params), tx
        self._labels: list[str] = []
        self._seen: dict[int, np.ndarray] = {}
        self._update = jax.jit(self._recorded_update)
        self.start = tx.init(self._flat.tree)

    def _callback(self, label: str) -> Callable[[Any], None]:
        self._labels.append(label.removeprefix(LABEL))
        return functools.partial(self._seen.__setitem__, len(self._labels) - 1)

    def _recorded_update(self, *given: Any) -> tuple[Any, Any]:
        def update(grads: Arrays, state: Any, weights: Arrays) -> tuple[Any, Any]:
            steps, state = self._tx.update(
                self._flat.replace(grads), state, self._flat.replace(weights)
            )
            return flatten(steps).arrays, state

        closed, shapes = jax.make_jaxpr(update, return_shape=True)(*given)
        results = jaxpr_as_fun(_with_callbacks(closed, self._callback))(*jax.tree.leaves(given))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def run(self, probe: Arrays, times: float, state: Any) -> Run:
        self._seen.clear()
        grads = {path: times * x for path, x in probe.items()}
        updates, state = jax.block_until_ready(self._update(grads, state, self._flat.arrays))
        jax.effects_barrier()
        passages, latest = {}, {}
        for index, value in sorted(self._seen.items()):
            name, what, path = self._labels[index].split(":", 2)
            latest[name, what, path] = wide(value)
            if what == "after":
                rate = float(latest[name, "rate", ""]) if (name, "rate", "") in latest else None
                passage = Passage(name, rate, latest[name, "before", path], wide(value))
                passages.setdefault(path, []).append(passage)
        return Run(passages, {path: wide(x) for path, x in updates.items()}, state)
