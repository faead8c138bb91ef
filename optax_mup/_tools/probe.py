"""Runs a chain, and records what enters and leaves each of its constraints.

Constraints name these values in the jaxpr. A copy of that jaxpr gets a callback beside each name.
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import jaxpr_as_fun

from optax_mup._rules.constraint import LABEL
from optax_mup._tools import wrappers
from optax_mup._tools.wrappers import Moment
from optax_mup._trees import flatten

Arrays = dict[str, np.ndarray]
# Wrappers such as `apply_if_finite` put a chain inside these primitives.
_INNER_JAXPRS = {"cond": "branches", "jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr"}
_FAR, _MOST_MICRO_STEPS = 16, 4096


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
    micro_steps: int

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
    """Runs `tx` at fixed weights, and through as many updates as it takes to make one step."""

    def __init__(self, tx: Any, params: Any, extra_args: Mapping[str, Any]) -> None:
        self._flat, self._extra = flatten(params), extra_args
        self._tx: Any = optax.with_extra_args_support(tx)
        self._labels: list[str] = []
        self._seen: dict[int, np.ndarray] = {}
        self._update = jax.jit(self._recorded_update)
        self.start = tx.init(self._flat.tree)
        self._lookahead = bool(wrappers.find(self.start, "LookaheadState"))

    def _callback(self, label: str) -> Callable[[Any], None]:
        self._labels.append(label.removeprefix(LABEL))
        return functools.partial(self._seen.__setitem__, len(self._labels) - 1)

    def _plain_update(
        self, offer: bool, grads: Arrays, state: Any, weights: Arrays
    ) -> tuple[Arrays, Any]:
        tree, params = self._flat.replace(grads), self._flat.replace(weights)

        # Optax's line searches refuse any keyword that `value_fn` does not take.
        def value_fn(moved: Any, obj_fn: Any = None, grad_fn: Any = None, **_: Any) -> Any:
            """A bowl that has this gradient, and its bottom one plain gradient step away."""
            steps = {path: x - weights[path] for path, x in flatten(moved).arrays.items()}
            return sum(jnp.sum((grads[path] + x) ** 2) for path, x in steps.items()) / 2

        def grad_fn(moved: Any, _: Any) -> Any:
            return jax.grad(value_fn)(moved)

        offered = {"value": value_fn(params), "grad": tree, "value_fn": value_fn}
        offered |= {"obj_fn": value_fn, "grad_fn": grad_fn}
        extra = (offered if offer else {}) | dict(self._extra)
        given = optax.LookaheadParams.init_synced(params) if self._lookahead else params
        steps, state = self._tx.update(tree, state, given, **extra)
        return flatten(steps.fast if self._lookahead else steps).arrays, state

    def _traced(self, *given: Any) -> tuple[Any, Any]:
        """With every keyword that Optax's own transformations take, or else with none of them."""
        errors = []
        for offer in (True, False):
            update = functools.partial(self._plain_update, offer)
            try:
                return jax.make_jaxpr(update, return_shape=True)(*given)
            except TypeError as error:
                errors.append(error)
        raise TypeError(
            f"The chain's `update` failed: {'; '.join(dict.fromkeys(map(str, errors)))}. If it "
            "needs keyword arguments, pass them to `check_chain` in `extra_args`."
        ) from errors[0]

    def _recorded_update(self, *given: Any) -> tuple[Any, Any]:
        closed, shapes = self._traced(*given)
        results = jaxpr_as_fun(_with_callbacks(closed, self._callback))(*jax.tree.leaves(given))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def run(
        self, probe: Arrays, times: float, moment: Moment, state: Any = None, far: bool = False
    ) -> Run:
        """With the gradient `times * probe`. `far` moves the weights well outside their bounds."""
        grads, weights = {path: times * x for path, x in probe.items()}, self._flat.arrays
        if far:
            weights = {
                p: (x + _FAR * np.sign(probe[p])).astype(x.dtype) for p, x in weights.items()
            }
        state = self.start if state is None else state
        for count in range(1, _MOST_MICRO_STEPS + 1):
            self._seen.clear()
            updates, state = self._update(grads, wrappers.at(state, moment), weights)
            jax.block_until_ready((updates, state))
            jax.effects_barrier()
            if not wrappers.is_holding_back(state):
                return Run(self._passages(updates), jax.tree.map(wide, updates), state, count)
        raise ValueError(
            f"The chain made no step in {_MOST_MICRO_STEPS} updates. Check it with fewer."
        )

    def _passages(self, updates: Arrays) -> dict[str, list[Passage]]:
        passages, latest = {}, {}
        for index, value in sorted(self._seen.items()):
            name, what, path = self._labels[index].split(":", 2)
            latest[name, what, path] = wide(value)
            if what == "after" and path in updates:
                rate = float(latest[name, "rate", ""]) if (name, "rate", "") in latest else None
                passage = Passage(name, rate, latest[name, "before", path], wide(value))
                passages.setdefault(path, []).append(passage)
            elif what == "stack":
                paths = json.loads(path)
                own = passages[paths[0]]
                passages[paths[0]] = [x for x in own if x.after.shape != value.shape]
                for whole in (x for x in own if x.after.shape == value.shape):
                    for path, before, after in zip(paths, whole.before, whole.after, strict=True):
                        one = whole._replace(before=before, after=after)
                        passages.setdefault(path, []).append(one)
        return passages
